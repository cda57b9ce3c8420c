"""Reads Kokoro's layers out of its ONNX file.

Many weights lost their names in the export, so a layer is found by its node, whose name is the module's path.
"""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from ray_omni.common.errors import ConfigError
from ray_omni.engines.torch.convolution import Upsample
from ray_omni.kernels import Kernels
from ray_omni.kernels.operands import Convolution, Linear

MODEL_FILE = "onnx/model.onnx"
#: ONNX stores an LSTM's gates as input, output, forget and cell. These are their places in torch's order.
_TORCH_GATES = [0, 2, 3, 1]


class StoredConvolution(NamedTuple):
    #: It is shaped as torch has it.
    weight: torch.Tensor
    bias: torch.Tensor | None
    stride: int
    padding: int
    dilation: int


class OnnxWeights:
    def __init__(self, path: Path, kernels: Kernels) -> None:
        try:
            # The import is late because only the stages need this optional package.
            import onnx
        except ImportError as error:
            raise ConfigError('stages.talker: Kokoro needs onnx. Install the "voice" extra of ray-omni.') from error
        self.kernels = kernels
        self._path = path
        self._to_array = onnx.numpy_helper.to_array
        try:
            graph = onnx.load(path).graph
        except Exception as error:  # The errors of protobuf, which onnx reads with, have no base class but this.
            raise self._damaged("cannot be read") from error
        self._tensors = {tensor.name: tensor for tensor in graph.initializer}
        self._nodes = {node.name: node for node in graph.node}

    def has_node(self, name: str) -> bool:
        return name in self._nodes

    def tensor(self, name: str) -> torch.Tensor:
        if name not in self._tensors:
            raise self._damaged(f"has no tensor {name}")
        return torch.tensor(self._to_array(self._tensors[name]), dtype=torch.float32, device=self.kernels.device)

    def linear(self, *layers: tuple[str, str]) -> Linear:
        """One product for these layers side by side. Each is given by its node's path and its torch name."""
        weight = torch.cat([self.tensor(self._node(f"{path}/MatMul").input[1]).T for path, _ in layers])
        return self.kernels.pack(weight, torch.cat([self.tensor(f"{name}.bias") for _, name in layers]))

    def named_linear(self, name: str) -> Linear:
        return self.kernels.pack(self.tensor(f"{name}.weight"), self.tensor(f"{name}.bias"))

    def stored_convolution(self, node_name: str) -> StoredConvolution:
        node = self._node(node_name)
        _, weight, *bias = node.input
        options = {option.name: option.ints[0] for option in node.attribute if option.ints}
        return StoredConvolution(
            self.tensor(weight),
            self.tensor(bias[0]) if bias else None,
            options.get("strides", 1),
            options.get("pads", 0),
            options.get("dilations", 1),
        )

    def convolution(self, path: str, *, takes_long_signals: bool = False) -> Convolution:
        """A convolution with a stride of one, without its padding."""
        stored = self.stored_convolution(f"{path}/Conv")
        weight = stored.weight.transpose(1, 2)
        return self.kernels.pack_convolution(
            weight, stored.bias, stored.dilation, takes_long_signals=takes_long_signals
        )

    def upsample(self, path: str) -> Upsample:
        stored = self.stored_convolution(f"{path}/ConvTranspose")
        inputs, outputs, taps = stored.weight.shape
        module = nn.ConvTranspose1d(inputs, outputs, taps, stored.stride, device="meta").requires_grad_(False)
        module.load_state_dict({"weight": stored.weight, "bias": stored.bias}, assign=True)
        return Upsample(self.kernels, module, stored.padding)

    def lstm(self, path: str) -> nn.LSTM:
        """A one-layer LSTM that runs in both directions."""
        of_input, of_state, biases = map(self.tensor, self._node(f"{path}/LSTM").input[1:4])
        state = {}
        for direction, suffix in enumerate(["l0", "l0_reverse"]):
            input_bias, state_bias = biases[direction].chunk(2)
            stored = {
                "weight_ih": of_input[direction],
                "weight_hh": of_state[direction],
                "bias_ih": input_bias,
                "bias_hh": state_bias,
            }
            for name, gates in stored.items():
                state[f"{name}_{suffix}"] = gates.unflatten(0, (4, -1))[_TORCH_GATES].flatten(0, 1)
        with torch.inference_mode(False):
            lstm = nn.LSTM(of_input.shape[2], of_state.shape[2], bidirectional=True, device=self.kernels.device)
            lstm.load_state_dict(state)
        return lstm.requires_grad_(False).eval()

    def _node(self, name: str) -> Any:
        if name not in self._nodes:
            raise self._damaged(f"has no node {name}")
        return self._nodes[name]

    def _damaged(self, fault: str) -> ConfigError:
        cure = (
            f"It must be the float32 export of Kokoro v1.0. If it is, delete {self._path.resolve()} and fetch it again"
        )
        return ConfigError(f"model: {MODEL_FILE} {fault}. {cure}.")
