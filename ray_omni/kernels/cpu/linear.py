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
BLOCK_ROWS, _TASK_COST = 96, 1 << 19
_sums = stack_of(BLOCK_ROWS * _STRIP * LANES)
#: What becomes of the sums. A gated layer gives half as many outputs.
ADD, SILU, GATED = 1, 2, 4
#: The fields of `Panels.description`.
_WEIGHT, _SIZE, _PANELS, _INPUTS, _OUTPUTS, _SCALES, _BIAS = range(7)


@dataclass(frozen=True)
class Panels(Linear):
    """`weight` is (experts, panels, inputs, 16), in the checkpoint's own type or as int8. Sums are float32."""

    scales: torch.Tensor
    gated: bool
    description: torch.Tensor
    #: Where its inputs are, as `multiply` takes them: (runs, 3).
    runs: torch.Tensor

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
    weight, scales = round_to_int8(weight) if quantization else (weight, torch.ones(weight.shape[:2]))
    weight = weight if weight.dtype in (torch.bfloat16, torch.int8) else weight.float()
    bias = torch.zeros(outputs) if bias is None else bias.float()
    if gain is not None:
        scales, bias = scales * gain.float(), bias * gain.float()

    def in_panels(x: torch.Tensor) -> torch.Tensor:
        """A view (experts, panels of one half, halves, 16, n) of (experts, outputs, n). Gates and ups take turns."""
        x = x.unflatten(1, (1 + gated, -1))
        x = F.pad(x, (0, 0, 0, -x.shape[2] % LANES)) if x.shape[2] % LANES else x
        return x.unflatten(2, (-1, LANES)).transpose(1, 2)

    # See `tile._widen` for the order within a bfloat16 panel.
    lanes = in_panels(weight).unflatten(3, (2 if weight.dtype == torch.bfloat16 else 1, -1))
    weight = lanes.permute(0, 1, 2, 5, 4, 3).contiguous().view(len(weight), -1, inputs, LANES)
    scales, bias = (in_panels(x.expand_as(scales)[..., None]).contiguous() for x in (scales, bias))
    sizes = (weight.itemsize, weight.shape[1], inputs, outputs // (1 + gated))
    description = torch.tensor([weight.data_ptr(), *sizes, scales.data_ptr(), bias.data_ptr()])
    return Panels(weight, bias, inputs, outputs, scales, gated, description, torch.tensor([[0, 0, inputs]]))


@helper
def _write(sums: Floats, rows: int, targets: Int64s, column: int, count: int, adds: bool) -> None:
    for row in range(rows):
        y, target = load(sums, row * _STRIP * LANES), floats_at(targets[row])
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
    first, size, stride = expert * layer[_PANELS] + strip * _STRIP, layer[_SIZE], _STRIP * LANES
    count, step = min(_STRIP, layer[_PANELS] - strip * _STRIP), LANES * size
    panels, sums, row = ints_at(stack()), floats_at(_sums()), 0
    for n in range(count):
        panels[n] = layer[_WEIGHT] + (first + n) * layer[_INPUTS] * step
    while row < rows:
        # Eight rows go as four and four, since six and two are slower.
        tile = rows - row if rows - row <= ROWS else min(ROWS, (rows - row + 1) // 2)
        multiply(size, tile, count, at(sources, row), panels, runs, run_count, step, at(sums, row * stride), stride)
        row += tile
    scales, bias = at(floats_at(layer[_SCALES]), first * LANES), at(floats_at(layer[_BIAS]), first * LANES)
    for n in range(0, count * LANES, LANES):
        scale, shift, is_up = load(scales, n), load(bias, n), mode & GATED and n & LANES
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
    sources, targets = ints_at(stack()), ints_at(stack())
    row, strip, outputs = task // strips * block, task % strips, layer[_OUTPUTS]
    end, signal, moment = min(row + block, rows), row // length, row % length
    while row < end:
        count = min(BLOCK_ROWS, end - row)
        for n in range(count):
            sources[n], targets[n] = address(at(x, row * step + signal * skip)), address(at(out, row * outputs))
            row, moment = row + 1, moment + 1
            if moment == length:
                signal, moment = signal + 1, 0
        project(layer, 0, strip, count, sources, targets, runs, run_count, mode)
    return True


def launch_rows(x: torch.Tensor, layer: Panels, out: torch.Tensor, spacing: tuple[int, int, int], mode: int) -> None:
    """Fill `out`. `spacing` is `_linear`'s step, length and skip, which the caller has checked against `x`."""
    rows, strips = out.numel() // (layer.outputs >> layer.gated), layer.strips
    block = BLOCK_ROWS * max(_TASK_COST // layer.cost(BLOCK_ROWS), 1)
    weights = (layer.description, layer.runs, layer.runs.shape[0])
    launch(_linear, -(-rows // block) * strips, layer.cost(rows), *weights, x, out, rows, block, strips, *spacing, mode)


def linear(x: torch.Tensor, layer: Linear, add_to: torch.Tensor | None, silu: bool = False) -> torch.Tensor:
    assert isinstance(layer, Panels)
    shape = (*x.shape[:-1], layer.outputs >> layer.gated)
    out = empty(*shape) if add_to is None else add_to
    require(x.shape[-1] == layer.inputs and out.shape == shape and layer.runs.shape[0] == 1, "linear")
    launch_rows(x, layer, out, (layer.inputs, 1, 0), ADD * (add_to is not None) | SILU * silu | GATED * layer.gated)
    return out
