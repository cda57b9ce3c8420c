"""Packs the layers of vocoders, which work on signals shaped (rows, time, channels)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from ray_omni.engines.torch.heap import before_copying
from ray_omni.kernels import Kernels
from ray_omni.kernels.operands import Convolution, Snake


def _take_weight(conv: nn.Conv1d | nn.ConvTranspose1d) -> torch.Tensor:
    """Remove the weight from its module, so that it is not held in two layouts."""
    weight = conv.weight.detach()
    before_copying(weight, weight.device)
    del conv.weight
    return weight


def convolution(kernels: Kernels, conv: nn.Conv1d) -> Convolution:
    """Pack a convolution without its padding, which the caller adds."""
    return kernels.pack_convolution(_take_weight(conv).transpose(1, 2), conv.bias, conv.dilation[0])


class Upsample:
    """A transposed convolution, as a plain one whose outputs are `stride` moments side by side."""

    def __init__(self, kernels: Kernels, conv: nn.ConvTranspose1d, padding: int) -> None:
        (size,) = conv.kernel_size
        (stride,) = conv.stride
        phases = F.pad(_take_weight(conv), (0, -size % stride)).unflatten(2, (-1, stride))
        taps = phases.shape[2]
        bias = None if conv.bias is None else conv.bias.repeat(stride)
        weight = phases.flip(2).permute(3, 1, 2, 0).reshape(stride * conv.out_channels, taps, -1)
        self._kernels = kernels
        self._conv = kernels.pack_convolution(weight, bias)
        self._stride = stride
        #: How much longer the output is than `stride` times the input.
        self._growth = size - stride - 2 * padding
        #: The zeros that the input needs on each side.
        self._zeros = taps - 1 - padding // stride
        #: The outputs at the start that the padding cuts off.
        self._skipped = padding % stride

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        rows, length, _ = x.shape
        y = self._kernels.convolution(with_silence(x, self._zeros), self._conv)
        y = y.view(rows, y.shape[1] * self._stride, -1)
        return y.narrow(1, self._skipped, length * self._stride + self._growth).contiguous()


def with_silence(x: torch.Tensor, moments: int) -> torch.Tensor:
    """Pad a signal with this many zeros on each side."""
    return F.pad(x, (0, 0, moments, moments)) if moments else x


def snake(module: Any) -> Snake:
    return Snake(module.alpha.float().exp(), 1 / (module.beta.float().exp() + module.no_div_by_zero))
