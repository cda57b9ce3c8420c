"""A Piper voice, with its ONNX graph cut in two: phonemes to latents, and latents to samples."""

import json
import os
import re
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ray_omni.models.checkpoint import Checkpoint
from ray_omni.models.piper.optimised import optimised
from ray_omni.pipeline.errors import ConfigError
from ray_omni.text.scripts import Script

FRAME_SAMPLES = 256
HUB = "rhasspy/piper-voices"
_NOISES = ("duration_noise", "latent_noise")


def names_voices(model: str) -> bool:
    """Whether `model` is a voice's name, such as en_US-john-medium, or its file, or the hub's collection."""
    is_voice = model.endswith(".onnx") or re.fullmatch(r"[a-z]{2,3}_[A-Z]{2}-\w+-(x_low|low|medium|high)", model)
    return bool(is_voice or model == HUB) and not Path(model).is_dir()


def load_onnxruntime() -> Any:
    # It reports usage to its maker unless told not to before it loads.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    return onnxruntime


class Voice:
    def __init__(self, name_or_path: str, key: str = "stages.talker.voices", revision: str | None = None) -> None:
        self._source, self.key, self._hub = name_or_path, key, Checkpoint(HUB, revision)
        self.name = Path(name_or_path).name.removesuffix(".onnx")
        self.config = json.loads(self.file(".onnx.json").read_text(encoding="utf-8"))
        self.sample_rate: int = self.config["audio"]["sample_rate"]
        espeak_voice = self.config.get("espeak", {}).get("voice", "")
        self.language: str = self.config.get("language", {}).get("code") or espeak_voice
        # Some voices were saved with the name of the enum's member, "PhonemeType.ESPEAK".
        self.phoneme_type = str(self.config.get("phoneme_type") or "espeak").rpartition(".")[2].lower()
        if self.phoneme_type not in ("espeak", "text"):
            raise ConfigError(
                f'{key}: {self.name} has phoneme_type "{self.phoneme_type}". Only "espeak" and "text" are supported.'
            )

    @property
    def speakers(self) -> dict[str, int]:
        """The id of each speaker, by name. It is empty for a voice that has only one."""
        count = self.config.get("num_speakers", 1)
        if count <= 1:
            return {}
        return self.config.get("speaker_id_map") or {str(number): number for number in range(count)}

    @property
    def default_speaker(self) -> int:
        return self.config.get("default_speaker_id", 0)

    @cached_property
    def script(self) -> Script:
        return Script(self.language, self.config["phoneme_id_map"] if self.phoneme_type == "text" else None)

    def talker_half(self, threads: int) -> "Half":
        """Takes `input`, `input_lengths`, `scales`, `duration_noise` and `latent_noise`. Gives (1, channels, time)."""

        def cut() -> bytes:
            model, latents = self._graph()
            _expose_noise(model.graph)
            return _extract(model, ["input", "input_lengths", "scales", *_NOISES], latents)

        return Half(self.file(".onnx"), "talker", cut, threads)

    def vocoder_half(self, threads: int) -> "Half":
        def cut() -> bytes:
            model, latents = self._graph()
            return _extract(model, [latents], "output")

        return Half(self.file(".onnx"), "vocoder", cut, threads)

    def _graph(self) -> tuple[Any, str]:
        import onnx

        model = onnx.load(self.file(".onnx"))
        (first,) = (node for node in model.graph.node if "dec.conv_pre.weight" in node.input)
        (weight,) = (tensor for tensor in model.graph.initializer if tensor.name == "dec.conv_pre.weight")
        shape = ["batch_size", weight.dims[1], "frames"]
        model.graph.value_info.append(onnx.helper.make_tensor_value_info(first.input[0], onnx.TensorProto.FLOAT, shape))
        return model, first.input[0]

    def file(self, suffix: str) -> Path:
        try:
            if self._source.endswith(".onnx"):
                return Path(self._source).expanduser().with_suffix(suffix).resolve(strict=True)
            return self._hub.path(self._hub_filename(suffix))
        except (ValueError, OSError) as error:
            if type(error) is ConfigError:
                raise  # The voice may well exist, and the error says why it cannot be had.
            raise ConfigError(
                f"{self.key}: {self._source} is neither a voice of {HUB} nor an .onnx file with its .json"
            ) from error

    def commit(self) -> dict[str, str]:
        return {} if self._source.endswith(".onnx") else self._hub.commit(self._hub_filename(".onnx.json"))

    def _hub_filename(self, suffix: str) -> str:
        locale, speaker, quality = self.name.split("-")
        return f"{locale.partition('_')[0]}/{locale}/{speaker}/{quality}/{self.name}{suffix}"


class VoiceChoice(NamedTuple):
    """What a caller chooses by name: a voice, and one of its speakers."""

    voice: Voice
    speaker: int


def choices(voices: Sequence[Voice]) -> dict[str, VoiceChoice]:
    """Each voice under its own name, with its default speaker, and each of several speakers as VOICE/SPEAKER."""
    named = {voice.name: VoiceChoice(voice, voice.default_speaker) for voice in voices}
    for voice in voices:
        for speaker, number in voice.speakers.items():
            named[f"{voice.name}/{speaker}"] = VoiceChoice(voice, number)
    return named


class Half:
    def __init__(self, source: Path, part: str, cut: Callable[[], bytes], threads: int) -> None:
        runtime = load_onnxruntime()
        options = runtime.SessionOptions()
        options.intra_op_num_threads = threads
        # The other stages need the cores between calls.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        with optimised(runtime, source, part, cut) as path:
            self._session = runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        names = [given.name for given in self._session.get_inputs()]
        self._inputs = [name for name in names if name != "sid"]
        self._takes_speaker = "sid" in names
        self.output_shape = self._session.get_outputs()[0].shape

    def __call__(self, *inputs: np.ndarray, speaker: int) -> np.ndarray:
        named = dict(zip(self._inputs, inputs, strict=True))
        if self._takes_speaker:
            named["sid"] = np.full(len(inputs[0]), speaker, np.int64)
        return self._session.run(None, named)[0]


def _extract(model: Any, inputs: list[str], output: str) -> bytes:
    from onnx.utils import Extractor

    speaker = [given.name for given in model.graph.input if given.name == "sid"]
    return Extractor(model).extract_model([*inputs, *speaker], [output]).SerializeToString()


def _expose_noise(graph: Any) -> None:
    """Make the graph's two random draws inputs, so that a seed can fix them.

    How many frames there will be is not known beforehand, so an input of any length is repeated to fit.
    """
    from onnx import TensorProto, helper

    unnamed, nodes = iter(_NOISES), []
    for node in graph.node:
        if node.op_type != "RandomNormalLike":
            nodes.append(node)
            continue
        name = next(unnamed)
        graph.input.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, None, None]))
        nodes += [
            *(helper.make_node("Constant", [], [f"{name}/{n}"], value_int=n) for n in range(3)),
            helper.make_node("Shape", [node.input[0]], [f"{name}/shape"]),
            helper.make_node("Gather", [f"{name}/shape", f"{name}/2"], [f"{name}/wanted"]),
            helper.make_node("Shape", [name], [f"{name}/given_shape"]),
            helper.make_node("Gather", [f"{name}/given_shape", f"{name}/2"], [f"{name}/given"]),
            helper.make_node("Range", [f"{name}/0", f"{name}/wanted", f"{name}/1"], [f"{name}/range"]),
            helper.make_node("Mod", [f"{name}/range", f"{name}/given"], [f"{name}/columns"]),
            helper.make_node("Gather", [name, f"{name}/columns"], list(node.output), axis=2),
        ]
    del graph.node[:]
    graph.node.extend(nodes)
