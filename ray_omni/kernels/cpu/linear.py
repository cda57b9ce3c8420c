"""Linear layers, on weights packed into panels."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from ray_omni.kernels.cpu.compiler import kernel
from ray_omni.kernels.cpu.program import empty, launch, require
from ray_omni.kernels.cpu.tile import ROWS, multiply
from ray_omni.kernels.cpu.vectors import (
    LANES,
    Floats,
    Int64s,
    address,
    at,
    floats_at,
    fma,
    helper,
    ints_at,
    load,
    load_first,
    silu,
    stack,
    stack_of,
    store,
    store_first,
)
from ray_omni.kernels.operands import Linear
from ray_omni.kernels.reference import round_to_int8

#: The panels in one task.
_STRIP = 4
#: The rows in one task, whose inputs then stay in the second-level cache. Narrow layers take several such blocks.
BLOCK_ROWS = 96
_TASK_COST = 1 << 19
_sums = stack_of(BLOCK_ROWS * _STRIP * LANES)
#: What becomes of the sums. A gated layer gives half as many outputs.
ADD = 1
SILU = 2
GATED = 4
#: The fields of `Panels.description`.
_WEIGHT, _SIZE, _PANELS, _INPUTS, _OUTPUTS, _SCALES, _BIAS = range(7)


@dataclass(frozen=True)
class Panels(Linear):
    """`weight` is (experts, panels, inputs, 16), in the checkpoint's own type or as int8. Sums are float32."""

    scales: torch.Tensor
    gated: bool
    #: The layer's addresses and sizes, as a kernel takes them.
    description: torch.Tensor
    #: Where its inputs are, as `multiply` takes them: (runs, 3).
    runs: torch.Tensor

    @property
    def width(self) -> int:
        """How many values a row of the result has."""
        return self.outputs // 2 if self.gated else self.outputs

    @property
    def strips(self) -> int:
        return -(-self.weight.shape[1] // _STRIP)

    def cost(self, rows: int) -> int:
        """Fewer than four rows take as long as four, since they wait for memory."""
        return max(rows, 4) * self.inputs * LANES * self.weight.shape[1]


def pack(
    weight: torch.Tensor, bias: torch.Tensor | None, gain: torch.Tensor | None, gated: bool, quantization: str | None
) -> Panels:
    outputs, inputs = weight.shape[-2:]
    require(all(x is None or x.shape == (outputs,) for x in (bias, gain)) and not (gated and outputs % 2), "pack")
    weight = weight.reshape(-1, outputs, inputs)
    scales = torch.ones(weight.shape[:2])
    if quantization:
        weight, scales = round_to_int8(weight)
    elif weight.dtype not in (torch.bfloat16, torch.int8):
        weight = weight.float()
    halves = 2 if gated else 1
    bias = torch.zeros(outputs) if bias is None else bias.float()
    if gain is not None:
        scales = scales * gain.float()
        bias = bias * gain.float()

    def in_panels(x: torch.Tensor) -> torch.Tensor:
        """A view (experts, panels of one half, halves, 16, n) of (experts, outputs, n). Gates and ups take turns."""
        x = x.unflatten(1, (halves, -1))
        x = F.pad(x, (0, 0, 0, -x.shape[2] % LANES)) if x.shape[2] % LANES else x
        return x.unflatten(2, (-1, LANES)).transpose(1, 2)

    # See `tile._widen` for the order within a bfloat16 panel.
    lanes = in_panels(weight).unflatten(3, (2 if weight.dtype == torch.bfloat16 else 1, -1))
    weight = lanes.permute(0, 1, 2, 5, 4, 3).contiguous().view(len(weight), -1, inputs, LANES)
    scales, bias = (in_panels(x.expand_as(scales)[..., None]).contiguous() for x in (scales, bias))
    sizes = (weight.itemsize, weight.shape[1], inputs, outputs // halves)
    description = torch.tensor([weight.data_ptr(), *sizes, scales.data_ptr(), bias.data_ptr()])
    return Panels(weight, bias, inputs, outputs, scales, gated, description, torch.tensor([[0, 0, inputs]]))


@helper
def _write(sums: Floats, rows: int, targets: Int64s, column: int, count: int, adds: bool) -> None:
    for row in range(rows):
        y = load(sums, row * _STRIP * LANES)
        target = floats_at(targets[row])
        store_first(target, column, y + load_first(target, column, count) if adds else y, count)


@helper
def project(
    layer: Int64s,
    expert: int,
    strip: int,
    rows: int,
    sources: Int64s,
    targets: Int64s,
    runs: Int64s,
    run_count: int,
    mode: int,
) -> None:
    """One strip of the outputs of up to `BLOCK_ROWS` rows, whose addresses are in `sources` and `targets`."""
    first = expert * layer[_PANELS] + strip * _STRIP
    size = layer[_SIZE]
    stride = _STRIP * LANES
    count = min(_STRIP, layer[_PANELS] - strip * _STRIP)
    step = LANES * size
    panels = ints_at(stack())
    sums = floats_at(_sums())
    row = 0
    for n in range(count):
        panels[n] = layer[_WEIGHT] + (first + n) * layer[_INPUTS] * step
    while row < rows:
        # Eight rows go as four and four, since six and two are slower.
        tile = rows - row if rows - row <= ROWS else min(ROWS, (rows - row + 1) // 2)
        multiply(size, tile, count, at(sources, row), panels, runs, run_count, step, at(sums, row * stride), stride)
        row += tile
    scales = at(floats_at(layer[_SCALES]), first * LANES)
    bias = at(floats_at(layer[_BIAS]), first * LANES)
    for n in range(0, count * LANES, LANES):
        scale = load(scales, n)
        shift = load(bias, n)
        is_up = mode & GATED and n & LANES
        for at_row in range(n, n + rows * stride, stride):
            y = fma(load(sums, at_row), scale, shift)
            if mode & (SILU | GATED):
                y = y * load(sums, at_row - LANES) if is_up else silu(y)
            store(sums, at_row, y)
        if is_up or not mode & GATED:
            column = (strip * stride + n - LANES) // 2 if is_up else strip * stride + n
            _write(at(sums, n), rows, targets, column, layer[_OUTPUTS] - column, mode & ADD != 0)


@kernel
def _linear(
    task: int,
    layer: Int64s,
    runs: Int64s,
    run_count: int,
    x: Floats,
    out: Floats,
    rows: int,
    block: int,
    strips: int,
    step: int,
    length: int,
    skip: int,
    mode: int,
) -> bool:
    """The inputs of one row start `step` after those of the last, and `skip` more after every `length` rows."""
    sources = ints_at(stack())
    targets = ints_at(stack())
    row = task // strips * block
    strip = task % strips
    outputs = layer[_OUTPUTS]
    end = min(row + block, rows)
    signal = row // length
    moment = row % length
    while row < end:
        count = min(BLOCK_ROWS, end - row)
        for n in range(count):
            sources[n] = address(at(x, row * step + signal * skip))
            targets[n] = address(at(out, row * outputs))
            row = row + 1
            moment = moment + 1
            if moment == length:
                signal = signal + 1
                moment = 0
        project(layer, 0, strip, count, sources, targets, runs, run_count, mode)
    return True


def launch_rows(x: torch.Tensor, layer: Panels, out: torch.Tensor, spacing: tuple[int, int, int], mode: int) -> None:
    """Fill `out`. `spacing` is `_linear`'s step, length and skip, which the caller has checked against `x`."""
    rows = out.numel() // layer.width
    strips = layer.strips
    block = BLOCK_ROWS * max(_TASK_COST // layer.cost(BLOCK_ROWS), 1)
    weights = (layer.description, layer.runs, layer.runs.shape[0])
    launch(_linear, -(-rows // block) * strips, layer.cost(rows), *weights, x, out, rows, block, strips, *spacing, mode)


def linear(x: torch.Tensor, layer: Linear, add_to: torch.Tensor | None, silu: bool = False) -> torch.Tensor:
    assert isinstance(layer, Panels)
    shape = (*x.shape[:-1], layer.width)
    out = empty(*shape) if add_to is None else add_to
    require(x.shape[-1] == layer.inputs and out.shape == shape and layer.runs.shape[0] == 1, "linear")
    mode = 0 if add_to is None else ADD
    if silu:
        mode |= SILU
    if layer.gated:
        mode |= GATED
    launch_rows(x, layer, out, (layer.inputs, 1, 0), mode)
    return out
