"""The layers that Kokoro's talker and vocoder share. A signal is (time, channels), and a style is (1, width)."""

import math

import torch
import torch.nn.functional as F

from ray_omni.kernels import Kernels
from ray_omni.kernels.operands import Convolution, Norm, Snake
from ray_omni.models.kokoro.weights import OnnxWeights

NORM_EPS = 1e-5
LEAKY_SLOPE = 0.2


def convolve(kernels: Kernels, x: torch.Tensor, conv: Convolution) -> torch.Tensor:
    """A convolution that keeps the signal's length."""
    padding = conv.reach // 2
    return kernels.convolution(F.pad(x, (0, 0, padding, padding))[None].contiguous(), conv)[0]


class AdaptiveInstanceNorm:
    """Normalises each channel over the whole utterance, and gives it the gain and the shift that the style asks for."""

    def __init__(self, weights: OnnxWeights, name: str) -> None:
        self._kernels = weights.kernels
        self._from_style = weights.named_linear(f"{name}.fc")

    def __call__(
        self, x: torch.Tensor, style: torch.Tensor, padding: int = 0, snake: Snake | None = None
    ) -> torch.Tensor:
        """A long signal is slow to copy, so the same pass applies `snake` and leaves `padding` zeros on each side."""
        gain, shift = self._kernels.linear(style, self._from_style)[0].float().chunk(2)
        return self._kernels.instance_norm(x.contiguous(), Norm(1 + gain, NORM_EPS, shift), padding, snake)


class StyledBlock:
    """A residual block of two convolutions under a style. Some of these blocks double the signal's rate."""

    def __init__(self, weights: OnnxWeights, path: str, name: str) -> None:
        """`path` is that of the block's nodes, and `name` that of its tensors."""
        self._kernels = weights.kernels
        self._norms = [AdaptiveInstanceNorm(weights, f"{name}.norm{number}") for number in (1, 2)]
        self._convolutions = [weights.convolution(f"{path}/conv{number}") for number in (1, 2)]
        has_shortcut = weights.has_node(f"{path}/conv1x1/Conv")
        self._shortcut = weights.convolution(f"{path}/conv1x1") if has_shortcut else None
        pool = f"{path}/pool/ConvTranspose"
        self._doubling = weights.stored_convolution(pool) if weights.has_node(pool) else None

    def __call__(self, x: torch.Tensor, style: torch.Tensor) -> torch.Tensor:
        kernels = self._kernels
        y = F.leaky_relu_(self._norms[0](x, style), LEAKY_SLOPE)
        if self._shortcut:
            x = convolve(kernels, x, self._shortcut)
        if self._doubling:
            weight, bias, stride, padding, _ = self._doubling
            y = F.conv_transpose1d(y.T, weight, bias, stride, padding, output_padding=1, groups=len(weight)).T
            x = x.repeat_interleave(stride, 0)
        y = convolve(kernels, y, self._convolutions[0])
        y = F.leaky_relu_(self._norms[1](y, style), LEAKY_SLOPE)
        return (x + convolve(kernels, y, self._convolutions[1])) / math.sqrt(2)
