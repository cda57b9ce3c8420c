"""Cuts a voice's ONNX graph in two. The talker makes latents from phonemes, and the vocoder makes sound from those.

The `onnx` package is imported late, since only a start that finds no cut graph in the cache needs it.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ray_omni.loading.onnx import load_onnxruntime
from ray_omni.models.piper.optimised import optimised

_NOISE_INPUTS = ("duration_noise", "latent_noise")
_SPEAKER_INPUT = "sid"
#: The weight of the vocoder's first convolution, whose input is the latents.
_FIRST_VOCODER_WEIGHT = "dec.conv_pre.weight"


class Half:
    """One half of a graph, ready to run."""

    def __init__(self, source: Path, part: str, cut: Callable[[], bytes], threads: int) -> None:
        runtime = load_onnxruntime()
        options = runtime.SessionOptions()
        options.intra_op_num_threads = threads
        # The other stages need the cores between calls.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        with optimised(runtime, source, part, cut) as path:
            self._session = runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        names = [given.name for given in self._session.get_inputs()]
        self._inputs = [name for name in names if name != _SPEAKER_INPUT]
        self._takes_speaker = _SPEAKER_INPUT in names
        self.output_shape = self._session.get_outputs()[0].shape

    def __call__(self, *inputs: np.ndarray, speaker: int) -> list[np.ndarray]:
        named = dict(zip(self._inputs, inputs, strict=True))
        if self._takes_speaker:
            named[_SPEAKER_INPUT] = np.full(len(inputs[0]), speaker, np.int64)
        return self._session.run(None, named)


def talker_half(source: Path, threads: int) -> Half:
    """It takes `input`, `input_lengths`, `scales` and the two noises.

    It gives latents as (1, channels, frames), and how many of those frames each phoneme id takes.
    """

    def cut() -> bytes:
        model, latents = _load_graph(source)
        _expose_noise(model.graph)
        durations = _expose_durations(model.graph)
        return _extract(model, ["input", "input_lengths", "scales", *_NOISE_INPUTS], [latents, durations])

    return Half(source, "talker", cut, threads)


def vocoder_half(source: Path, threads: int) -> Half:
    """It takes latents as (batch, channels, frames), and gives samples."""

    def cut() -> bytes:
        model, latents = _load_graph(source)
        return _extract(model, [latents], ["output"])

    return Half(source, "vocoder", cut, threads)


def _load_graph(source: Path) -> tuple[Any, str]:
    """The model and the name of its latents. Their shape is declared, so that the graph can be cut there."""
    import onnx

    model = onnx.load(source)
    (convolution,) = (node for node in model.graph.node if _FIRST_VOCODER_WEIGHT in node.input)
    (weight,) = (tensor for tensor in model.graph.initializer if tensor.name == _FIRST_VOCODER_WEIGHT)
    latents = convolution.input[0]
    shape = ["batch_size", weight.dims[1], "frames"]
    model.graph.value_info.append(onnx.helper.make_tensor_value_info(latents, onnx.TensorProto.FLOAT, shape))
    return model, latents


def _extract(model: Any, inputs: list[str], outputs: list[str]) -> bytes:
    from onnx.utils import Extractor

    speaker = [given.name for given in model.graph.input if given.name == _SPEAKER_INPUT]
    return Extractor(model).extract_model([*inputs, *speaker], outputs).SerializeToString()


def _expose_durations(graph: Any) -> str:
    """The name of the durations, which are all that the graph rounds up."""
    from onnx import TensorProto, helper

    (rounding,) = (node for node in graph.node if node.op_type == "Ceil")
    graph.value_info.append(helper.make_tensor_value_info(rounding.output[0], TensorProto.FLOAT, [1, 1, None]))
    return rounding.output[0]


def _expose_noise(graph: Any) -> None:
    """Turn the graph's two random draws into inputs, so that a seed can fix them."""
    from onnx import TensorProto, helper

    names = iter(_NOISE_INPUTS)
    nodes = []
    for node in graph.node:
        if node.op_type == "RandomNormalLike":
            name = next(names)
            graph.input.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, None, None]))
            nodes += _repeated_to_fit(name, node)
        else:
            nodes.append(node)
    del graph.node[:]
    graph.node.extend(nodes)


def _repeated_to_fit(name: str, draw: Any) -> list[Any]:
    """The nodes that replace a random draw by the input `name`.

    The caller cannot know how many frames there will be. So the input may have any length, and is repeated to fit.
    """
    from onnx.helper import make_node

    constants = [make_node("Constant", [], [f"{name}/{number}"], value_int=number) for number in range(3)]
    return [
        *constants,
        make_node("Shape", [draw.input[0]], [f"{name}/shape"]),
        make_node("Gather", [f"{name}/shape", f"{name}/2"], [f"{name}/wanted"]),
        make_node("Shape", [name], [f"{name}/given_shape"]),
        make_node("Gather", [f"{name}/given_shape", f"{name}/2"], [f"{name}/given"]),
        make_node("Range", [f"{name}/0", f"{name}/wanted", f"{name}/1"], [f"{name}/range"]),
        make_node("Mod", [f"{name}/range", f"{name}/given"], [f"{name}/columns"]),
        make_node("Gather", [name, f"{name}/columns"], list(draw.output), axis=2),
    ]
