"""Convolutions, computed as linear layers.

A signal is (rows, time, channels), so the input of one output step is a few runs of adjacent memory. The linear kernel
reads those runs in place, and nothing is unfolded.
"""

from dataclasses import dataclass, replace
from itertools import groupby

import torch

from ray_omni.kernels.cpu import panels
from ray_omni.kernels.cpu.linear import ADD, launch_rows
from ray_omni.kernels.cpu.panels import Panels
from ray_omni.kernels.cpu.program import empty, require
from ray_omni.kernels.cpu.vectors import LANES
from ray_omni.kernels.operands import Convolution


@dataclass(frozen=True)
class _Packed(Convolution):
    linear: Panels
    #: The same layer for several adjacent time steps at once. A layer with few outputs needs that to fill a vector.
    folded: Panels


def pack(weight: torch.Tensor, bias: torch.Tensor | None, dilation: int) -> Convolution:
    outputs, taps, _ = weight.shape
    require(dilation > 0, "convolution")
    plain = _as_linear(weight, bias, dilation, 1)
    # This is the largest power of two of steps whose outputs fit in one vector.
    steps = 1 << (max(LANES // outputs, 1).bit_length() - 1)
    folded = _as_linear(weight, bias, dilation, steps) if steps > 1 else plain
    return _Packed(plain, taps, dilation, folded)


def _as_linear(weight: torch.Tensor, bias: torch.Tensor | None, dilation: int, steps: int) -> Panels:
    """The linear layer whose outputs are those of the convolution at `steps` adjacent times."""
    outputs, taps, channels = weight.shape
    times_read = sorted({tap * dilation + step for tap in range(taps) for step in range(steps)})
    if steps > 1:
        spread = weight.new_zeros(steps, outputs, len(times_read), channels)
        for step in range(steps):
            columns = [times_read.index(tap * dilation + step) for tap in range(taps)]
            spread[step, :, columns] = weight
        weight = spread.flatten(0, 1)
        bias = None if bias is None else bias.repeat(steps)
    layer = panels.pack(weight.flatten(1), bias, None, False, None)

    # Each run of consecutive times has an offset in the signal, an offset in the weights' bytes, and a length.
    runs = []
    for _, group in groupby(range(len(times_read)), lambda column: times_read[column] - column):
        columns = list(group)
        runs.append((times_read[columns[0]], columns[0] * LANES * layer.weight.itemsize, len(columns)))
    return replace(layer, runs=torch.tensor(runs) * channels)


def convolve(x: torch.Tensor, conv: Convolution, add_to: torch.Tensor | None) -> torch.Tensor:
    assert isinstance(conv, _Packed)
    rows, length, channels = x.shape
    require(channels * conv.taps == conv.linear.inputs and length >= conv.reach, "convolution")
    out_length = length - conv.reach
    shape = (rows, out_length, conv.linear.outputs)
    out = empty(*shape) if add_to is None else add_to
    require(out.shape == shape, "convolution")

    layer = conv.folded
    steps = layer.outputs // conv.linear.outputs
    if out_length % steps:
        layer = conv.linear
        steps = 1
    spacing = (steps * channels, out_length // steps, conv.reach * channels)
    launch_rows(x, layer, out, spacing, 0 if add_to is None else ADD)
    return out
