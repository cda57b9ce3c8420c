"""Packs the layers of vocoders, which work on signals shaped (rows, time, channels)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from ray_omni.engines.torch.heap import before_copying
from ray_omni.kernels import Kernels
from ray_omni.kernels.operands import Convolution, Snake


def _take_weight(conv: nn.Conv1d | nn.ConvTranspose1d) -> torch.Tensor:
    """The module gives it up, so that it is not held in two layouts."""
    weight = conv.weight.detach()
    before_copying(weight)
    del conv.weight
    return weight


def convolution(kernels: Kernels, conv: nn.Conv1d) -> Convolution:
    """Without its padding."""
    return kernels.pack_convolution(_take_weight(conv).transpose(1, 2), conv.bias, conv.dilation[0])


class Upsample:
    """A transposed convolution, as a plain one whose outputs are `stride` moments side by side."""

    def __init__(self, kernels: Kernels, conv: nn.ConvTranspose1d, padding: int) -> None:
        (size,), (stride,) = conv.kernel_size, conv.stride
        phases = F.pad(_take_weight(conv), (0, -size % stride)).unflatten(2, (-1, stride))
        taps, bias = phases.shape[2], None if conv.bias is None else conv.bias.repeat(stride)
        weight = phases.flip(2).permute(3, 1, 2, 0).reshape(stride * conv.out_channels, taps, -1)
        self._kernels, self._conv = kernels, kernels.pack_convolution(weight, bias)
        self._stride, self._growth = stride, size - stride - 2 * padding
        self._zeros, self._skipped = taps - 1 - padding // stride, padding % stride

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        rows, length, _ = x.shape
        y = self._kernels.convolution(with_silence(x, self._zeros), self._conv)
        y = y.view(rows, y.shape[1] * self._stride, -1)
        return y.narrow(1, self._skipped, length * self._stride + self._growth).contiguous()


def with_silence(x: torch.Tensor, moments: int) -> torch.Tensor:
    """On each side."""
    return F.pad(x, (0, 0, moments, moments)) if moments else x


def snake(module: Any) -> Snake:
    return Snake(module.alpha.float().exp(), 1 / (module.beta.float().exp() + module.no_div_by_zero))
