"""Kokoro's own ONNX graph on onnxruntime, as the reference for `ray-omni verify` and for the tests."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch

from ray_omni.loading.checkpoint import Checkpoint
from ray_omni.loading.onnx import load_onnxruntime
from ray_omni.media.items import Audio
from ray_omni.models.kokoro.frames import SAMPLE_RATE, heard_frames, heard_sound
from ray_omni.models.kokoro.phonemes import KokoroPhonemiser
from ray_omni.models.kokoro.styles import Styles
from ray_omni.models.kokoro.weights import MODEL_FILE
from ray_omni.parts.verification import ReferenceRun, Verification
from ray_omni.pipeline.protocol.events import Reply
from ray_omni.pipeline.protocol.request import Request
from ray_omni.text.sentences import Ending

#: How far below the reference's spectrogram the error of ours must be, in decibels.
SPECTRAL_DECIBELS = 15
#: The node whose output is each phoneme's duration, before a duration of zero is raised to one.
_DURATIONS = "/encoder/Round_output_0"
#: Each of these is spoken as one clause.
_TEXTS = {"text": "The sea is calm tonight.", "ask": "Would you like some?"}


class OnnxKokoro:
    def __init__(self, path: Path) -> None:
        # The import is late because only this check needs the optional package here.
        import onnx

        model = onnx.load(path)
        model.graph.output.add().name = _DURATIONS
        runtime = load_onnxruntime()
        options = runtime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        self._session = runtime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
        self.style_width: int = self._session.get_inputs()[1].shape[1]

    def __call__(self, phoneme_ids: list[int], style: torch.Tensor) -> tuple[torch.Tensor, list[int]]:
        """An utterance's whole sound, and the duration of each id in frames."""
        inputs = {"input_ids": np.array([phoneme_ids]), "style": style.numpy(), "speed": np.ones(1, np.float32)}
        sound, durations = self._session.run(None, inputs)
        return torch.from_numpy(sound).flatten(), durations.clip(min=1).astype(int).ravel().tolist()


class KokoroVerification(Verification):
    def __init__(self, checkpoint: Checkpoint, styles: Styles) -> None:
        self._checkpoint = checkpoint
        self._styles = styles
        self._voice = next(iter(styles.files))

    def requests(self) -> dict[str, Request]:
        return {name: Request(say=text, speak=True, voice=self._voice) for name, text in _TEXTS.items()}

    def follow(
        self, cases: Sequence[tuple[Request, Reply]], device: torch.device, dtype: torch.dtype
    ) -> Iterable[ReferenceRun]:
        """Kokoro chooses nothing, so the reference runs freely. Other durations would change the sound's length."""
        reference = OnnxKokoro(self._checkpoint.path(MODEL_FILE))
        tables = self._styles.load(reference.style_width)
        locale = self._styles.locale(self._voice)
        phonemiser = KokoroPhonemiser(self._checkpoint, [locale])
        for request, _ in cases:
            phonemes = phonemiser.phonemes(request.say or "", locale)
            sound, durations = reference(
                phonemiser.ids(phonemes), self._styles.style(tables, self._voice, len(phonemes))
            )
            heard = heard_sound(sound, heard_frames(phonemes, durations, Ending.SENTENCE))
            yield ReferenceRun([], Audio(heard.numpy(), SAMPLE_RATE), SPECTRAL_DECIBELS)
