"""The stage that turns a clip into a voice: a speaker embedding, and the clip's own codes."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from transformers import MimiConfig
from transformers.audio_utils import mel_filter_bank
from transformers.models.mimi.modeling_mimi import MimiEncoderModel, MimiSplitResidualVectorQuantizer
from transformers.models.qwen2_5_omni.modeling_qwen2_5_omni import ECAPA_TimeDelayNet

from ray_omni.loading.checkpoint import Checkpoint
from ray_omni.models.qwen3_tts.codec import bundle
from ray_omni.models.qwen3_tts.config import CLIP_SAMPLE_RATE, codec_config, codec_of, model_config
from ray_omni.parts.replica import Replica
from ray_omni.pipeline.worker.stage import Stage, Task

#: A stream whose one item is an `EncodedClip`, as a list.
VOICE = "voice"
#: The sizes of the speaker encoder's mel spectrogram.
_WINDOW = 1024
_HOP = 256
_MELS = 128


class EncodedClip(NamedTuple):
    embedding: list[float]
    frames: list[list[int]]


@dataclass(eq=False)
class EncoderParams:
    samples: torch.Tensor
    digest: bytes


def speaker_modules(checkpoint: Checkpoint) -> Any:
    return ECAPA_TimeDelayNet(SimpleNamespace(**model_config(checkpoint)["speaker_encoder_config"]))


def mimi_modules(checkpoint: Checkpoint) -> Any:
    """Under the checkpoint's names."""
    codec = codec_config(checkpoint)
    # The makers' package runs it with a transformers that applies no window.
    changes = {"num_quantizers": codec["encoder_valid_num_quantizers"], "sliding_window": 1 << 20}
    config = MimiConfig(**codec["encoder_config"] | changes, attn_implementation="sdpa")
    seanet, transformer, downsample = MimiEncoderModel(config.encoder_config).children()
    quantizer = MimiSplitResidualVectorQuantizer(config)
    return bundle(encoder=seanet, encoder_transformer=transformer, downsample=downsample, quantizer=quantizer)


class ClipEncoder(Stage[EncoderParams, None]):
    """In float32 on any device, since rounding would change which code is nearest."""

    params_type = EncoderParams

    def __init__(self, checkpoint: Checkpoint, replica: Replica) -> None:
        super().__init__(replica.pool)
        codec = codec_of(checkpoint)
        where = (replica.device, torch.float32)
        self._speaker = checkpoint.load(lambda: speaker_modules(checkpoint), "speaker_encoder.", *where)
        self._mimi = codec.load(lambda: mimi_modules(checkpoint), "encoder.", *where)
        for name, codebook in self._mimi.quantizer.named_buffers("encoder.quantizer"):
            codec.read(name, codebook)
        rate = CLIP_SAMPLE_RATE
        filters = mel_filter_bank(_WINDOW // 2 + 1, _MELS, 0, rate / 2, rate, "slaney", "slaney")
        self._filters = torch.from_numpy(filters).to(*where)
        self._window = torch.hann_window(_WINDOW).to(*where)
        #: The last clip's digest and result. The requests for a text's sentences come together, with the same clip.
        self._last: tuple[bytes, list[Any]] = (b"", [])

    def _open(self, task: Task[EncoderParams, None]) -> None:
        task.state = None

    def _ready(self, task: Task[EncoderParams, None]) -> bool:
        return True

    def _advance(self, tasks: list[Task[EncoderParams, None]]) -> list[Task[EncoderParams, None]]:
        self.guard(tasks[0], self._answer)
        return tasks[:1]

    def _answer(self, task: Task[EncoderParams, None]) -> None:
        if self._last[0] != task.params.digest:
            self._last = task.params.digest, self._encode(task.params.samples)
        self.emit(task, VOICE, [self._last[1]], "stop")
        self.finish(task)

    def _encode(self, clip: torch.Tensor) -> list[Any]:
        samples = clip.to(self._window, copy=True)[None, None]
        mimi = self._mimi
        padded = F.pad(samples, [(_WINDOW - _HOP) // 2] * 2, "reflect")[0]
        spectrum = torch.stft(padded, _WINDOW, _HOP, window=self._window, center=False, return_complex=True)
        magnitudes = (spectrum.abs().square() + 1e-9).sqrt()
        mels = (magnitudes.mT @ self._filters).clamp(min=1e-5).log()

        features = mimi.encoder(samples)
        states = mimi.encoder_transformer(features.mT).last_hidden_state
        latents = mimi.downsample(states.mT)
        frames = mimi.quantizer.encode(latents)[:, 0].T
        return [self._speaker(mels)[0].tolist(), frames.tolist()]
