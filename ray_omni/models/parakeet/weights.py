"""Reads Parakeet's layers from its checkpoint one by one, so that no weight is held twice."""

from dataclasses import dataclass, replace

import torch

from ray_omni.engines.torch.heap import before_copying
from ray_omni.kernels import Kernels
from ray_omni.kernels.operands import Linear, Norm
from ray_omni.loading.checkpoint import Checkpoint

#: The config has no key for this, since every norm has torch's default.
NORM_EPS = 1e-5


@dataclass(frozen=True)
class LayerReader:
    checkpoint: Checkpoint
    kernels: Kernels
    quantization: str | None = None
    #: What the names of the tensors begin with.
    prefix: str = ""

    def under(self, name: str) -> "LayerReader":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def tensor(self, name: str) -> torch.Tensor:
        """A tensor in float32, on the host. Only its final form goes to a GPU, so that it leaves no hole there."""
        return self.checkpoint.tensor(self.prefix + name).float()

    def place(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor on the kernels' device, in their type."""
        return tensor.to(self.kernels.dtype).contiguous().to(self.kernels.device)

    def bias(self, layer: str) -> torch.Tensor | None:
        has_bias = self.checkpoint.has_tensor(f"{self.prefix}{layer}.bias")
        return self.tensor(f"{layer}.bias") if has_bias else None

    def norm(self, layer: str) -> Norm:
        gain, bias = (self.tensor(f"{layer}.{name}").to(self.kernels.device) for name in ("weight", "bias"))
        return Norm(gain, NORM_EPS, bias)

    def linear(self, *layers: str, gain: float = 1) -> Linear:
        """One product that gives the outputs of all these layers side by side. A layer may be a 1-tap convolution."""
        weight = torch.cat([self.tensor(f"{layer}.weight").flatten(1) for layer in layers])
        biases = [bias for layer in layers if (bias := self.bias(layer)) is not None]
        return self.pack(weight, torch.cat(biases) if biases else None, gain)

    def pack(self, weight: torch.Tensor, bias: torch.Tensor | None, gain: float = 1) -> Linear:
        before_copying(weight, self.kernels.device)
        gains = None if gain == 1 else weight.new_full((len(weight),), gain)
        return self.kernels.pack(weight, bias, gain=gains, quantization=self.quantization)
