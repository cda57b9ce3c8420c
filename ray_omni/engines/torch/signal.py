"""The layers of vocoders, on signals shaped (rows, time, channels)."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

Filter = Callable[[torch.Tensor], torch.Tensor]


def convolution(conv: nn.Conv1d | nn.ConvTranspose1d, padding: int | None = None) -> Filter:
    """A 1-D convolution as a channels-last 2-D one, which libraries run without reordering the signal."""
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


class Snake:
    """x + sin(ax)^2 / b, with the exponentials of a and b taken once."""

    def __init__(self, module: Any) -> None:
        self._frequency = module.alpha.exp()
        self._gain = 1 / (module.beta.exp() + module.no_div_by_zero)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        wave = (x * self._frequency).sin_().square_()
        return torch.addcmul(x, wave, self._gain, out=wave)
