"""The layers of vocoders, on signals shaped (rows, time, channels)."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from ray_omni.engines.torch.heap import before_copying

Filter = Callable[[torch.Tensor], torch.Tensor]

#: A signal gets narrower as its rate grows. Kernels need about this many channels to fill a CPU's vectors.
_VECTOR_CHANNELS = 32


def _per_moment(channels: int, make: Callable[[int], Filter]) -> Filter:
    """A filter that treats each moment alone. `make(n)` gives it for n moments side by side, as one wider one."""
    folds = {1 << bit: make(1 << bit) for bit in range(max(_VECTOR_CHANNELS // channels, 1).bit_length())}
    widest = max(folds)

    def apply(x: torch.Tensor) -> torch.Tensor:
        rows, time, _ = x.shape
        moments = math.gcd(rows * time, widest)
        return folds[moments](x.reshape(-1, moments * channels)).view(rows, time, -1)

    return apply


def convolution(conv: nn.Conv1d | nn.ConvTranspose1d, padding: int | None = None) -> Filter:
    """A 1-D convolution as a channels-last 2-D one, which libraries run without reordering the signal."""
    if isinstance(conv, nn.Conv1d) and (conv.kernel_size, conv.stride, conv.groups) == ((1,), (1,), 1):
        return _per_moment(conv.in_channels, lambda moments: _pointwise(conv, moments))
    before_copying(conv.weight)
    weight = conv.weight.detach()[:, :, None].contiguous(memory_format=torch.channels_last)
    conv.weight = nn.Parameter(weight[:, :, 0], requires_grad=False)  # Frees the first layout.
    bias, groups = conv.bias, conv.groups
    stride, dilation = (1, conv.stride[0]), (1, conv.dilation[0])
    pad = (0, int(conv.padding[0]) if padding is None else padding)
    run = F.conv_transpose2d if isinstance(conv, nn.ConvTranspose1d) else F.conv2d

    def apply(x: torch.Tensor) -> torch.Tensor:
        y = run(x[:, None].permute(0, 3, 1, 2), weight, bias, stride, pad, groups=groups, dilation=dilation)
        return y.permute(0, 2, 3, 1)[:, 0]

    return apply


def _pointwise(conv: nn.Conv1d, moments: int) -> Filter:
    weight = conv.weight[..., 0] if moments == 1 else torch.block_diag(*[conv.weight[..., 0]] * moments)
    bias = None if conv.bias is None else conv.bias.repeat(moments)
    return lambda x: F.linear(x, weight, bias)


def snake(module: Any) -> Filter:
    """x + sin(ax)^2 / b, with the exponentials of a and b taken once."""

    def make(moments: int) -> Filter:
        frequency = module.alpha.exp().repeat(moments)
        gain = (1 / (module.beta.exp() + module.no_div_by_zero)).repeat(moments)

        def apply(x: torch.Tensor) -> torch.Tensor:
            wave = (x * frequency).sin_().square_()
            return torch.addcmul(x, wave, gain, out=wave)

        return apply

    return _per_moment(len(module.alpha), make)
