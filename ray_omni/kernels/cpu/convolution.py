"""Convolutions, as linear layers whose rows overlap and whose inputs may have gaps."""

from dataclasses import dataclass, replace
from itertools import groupby

import torch

from ray_omni.kernels.cpu import linear
from ray_omni.kernels.cpu.linear import ADD, Panels, launch_rows
from ray_omni.kernels.cpu.program import empty, require
from ray_omni.kernels.cpu.vectors import LANES
from ray_omni.kernels.operands import Convolution


@dataclass(frozen=True)
class _Packed(Convolution):
    linear: Panels
    #: A signal gets narrower as its rate grows. This layer gives several moments at once, to fill a vector.
    folded: Panels


def pack(weight: torch.Tensor, bias: torch.Tensor | None, dilation: int) -> Convolution:
    outputs, taps, _ = weight.shape
    require(dilation > 0, "convolution")
    plain = _side_by_side(weight, bias, dilation, 1)
    moments = 1 << (max(LANES // outputs, 1).bit_length() - 1)
    return _Packed(plain, taps, dilation, _side_by_side(weight, bias, dilation, moments) if moments > 1 else plain)


def _side_by_side(weight: torch.Tensor, bias: torch.Tensor | None, dilation: int, moments: int) -> Panels:
    outputs, taps, channels = weight.shape
    seen = sorted({tap * dilation + moment for tap in range(taps) for moment in range(moments)})
    if moments > 1:
        spread = weight.new_zeros(moments, outputs, len(seen), channels)
        for moment in range(moments):
            spread[moment, :, [seen.index(tap * dilation + moment) for tap in range(taps)]] = weight
        weight, bias = spread.flatten(0, 1), None if bias is None else bias.repeat(moments)
    layer = linear.pack(weight.flatten(1), bias, None, False, None)
    neighbours = (list(run) for _, run in groupby(range(len(seen)), lambda n: seen[n] - n))
    runs = [(seen[run[0]], run[0] * LANES * layer.weight.itemsize, len(run)) for run in neighbours]
    return replace(layer, runs=torch.tensor(runs) * channels)


def convolve(x: torch.Tensor, conv: Convolution, add_to: torch.Tensor | None) -> torch.Tensor:
    assert isinstance(conv, _Packed)
    rows, length, channels = x.shape
    shape = (rows, length - conv.reach, conv.linear.outputs)
    require(channels * conv.taps == conv.linear.inputs and length >= conv.reach, "convolution")
    out, moments = empty(*shape) if add_to is None else add_to, conv.folded.outputs // shape[2]
    require(out.shape == shape, "convolution")
    layer, moments = (conv.linear, 1) if shape[1] % moments else (conv.folded, moments)
    spacing = (moments * channels, shape[1] // moments, conv.reach * channels)
    launch_rows(x, layer, out, spacing, ADD * (add_to is not None))
    return out
