"""The layers that Kokoro's talker and vocoder share. A signal is (time, channels), and a style is (1, width)."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F

from ray_omni.kernels import Kernels
from ray_omni.kernels.operands import Convolution, Norm
from ray_omni.models.kokoro.weights import OnnxWeights

NORM_EPS = 1e-5
LEAKY_SLOPE = 0.2


def convolve(kernels: Kernels, x: torch.Tensor, conv: Convolution) -> torch.Tensor:
    """A convolution that keeps the signal's length."""
    padding = conv.reach // 2
    return kernels.convolution(F.pad(x, (0, 0, padding, padding))[None].contiguous(), conv)[0]


class AdaptiveNorms:
    """Gives every instance norm of a network the gain and the shift that a style asks for, in one product."""

    def __init__(self, weights: OnnxWeights, names: Sequence[str]) -> None:
        self._kernels = weights.kernels
        self._names = names
        biases = [weights.tensor(f"{name}.fc.bias") for name in names]
        #: Each norm has its gains, and then as many shifts.
        self._widths = [len(bias) // 2 for bias in biases for _ in range(2)]
        for bias in biases:
            # The layers give how far a gain is from one.
            bias[: len(bias) // 2] += 1
        weight = torch.cat([weights.tensor(f"{name}.fc.weight") for name in names])
        self._from_style = self._kernels.pack(weight, torch.cat(biases))

    def __call__(self, style: torch.Tensor) -> dict[str, Norm]:
        parts = self._kernels.linear(style, self._from_style)[0].float().split(self._widths)
        by_name = zip(self._names, parts[::2], parts[1::2], strict=True)
        return {name: Norm(gain, NORM_EPS, shift) for name, gain, shift in by_name}


class StyledBlock:
    """A residual block of two convolutions under a style. Some of these blocks double the signal's rate."""

    def __init__(self, weights: OnnxWeights, path: str, name: str) -> None:
        """`path` is that of the block's nodes, and `name` that of its tensors."""
        self._kernels = weights.kernels
        self.norm_names = [f"{name}.norm{number}" for number in (1, 2)]
        self._convolutions = [weights.convolution(f"{path}/conv{number}") for number in (1, 2)]
        has_shortcut = weights.has_node(f"{path}/conv1x1/Conv")
        self._shortcut = weights.convolution(f"{path}/conv1x1") if has_shortcut else None
        pool = f"{path}/pool/ConvTranspose"
        self._doubling = weights.stored_convolution(pool) if weights.has_node(pool) else None

    def __call__(self, x: torch.Tensor, norms: dict[str, Norm]) -> torch.Tensor:
        first, second = self._convolutions
        first_norm, second_norm = (norms[name] for name in self.norm_names)
        if self._doubling:
            weight, bias, stride, padding, _ = self._doubling
            y = self._activated(x, first_norm, 0)
            y = F.conv_transpose1d(y.T, weight, bias, stride, padding, output_padding=1, groups=len(weight)).T
            y = convolve(self._kernels, y, first)
        else:
            y = self._kernels.convolution(self._activated(x, first_norm, first.reach // 2)[None], first)[0]
        y = self._kernels.convolution(self._activated(y, second_norm, second.reach // 2)[None], second)[0]

        if self._shortcut:
            x = convolve(self._kernels, x, self._shortcut)
        if self._doubling:
            x = x.repeat_interleave(self._doubling.stride, 0)
        return y.add_(x).div_(math.sqrt(2))

    def _activated(self, x: torch.Tensor, norm: Norm, padding: int) -> torch.Tensor:
        """The activation leaves zeros as they are, so a convolution's padding can go in before it."""
        return F.leaky_relu_(self._kernels.instance_norm(x.contiguous(), norm, padding), LEAKY_SLOPE)
