"""Linear layers, on weights packed into panels."""

import torch

from ray_omni.kernels.cpu.compiler import kernel
from ray_omni.kernels.cpu.inputs import as_multiplied
from ray_omni.kernels.cpu.panels import BIAS, KIND, OUTPUTS, PANEL_BYTES, PANELS, SCALES, STEP, WEIGHT, Panels
from ray_omni.kernels.cpu.program import empty, launch, require
from ray_omni.kernels.cpu.tile import MOST_ROWS, STRIP, multiply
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

#: The rows in one task, whose inputs then stay in the second-level cache. Narrow layers take several such blocks.
BLOCK_ROWS = 96
_TASK_COST = 1 << 19
_sums = stack_of(BLOCK_ROWS * STRIP * LANES)
#: What becomes of the sums. A gated layer gives half as many outputs.
ADD = 1
SILU = 2
GATED = 4


@helper
def _write(sums: Floats, rows: int, targets: Int64s, column: int, count: int, adds: bool) -> None:
    for row in range(rows):
        y = load(sums, row * STRIP * LANES)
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
    first = expert * layer[PANELS] + strip * STRIP
    kind = layer[KIND]
    stride = STRIP * LANES
    count = min(STRIP, layer[PANELS] - strip * STRIP)
    step = layer[STEP]
    panels = ints_at(stack())
    sums = floats_at(_sums())
    row = 0
    for n in range(count):
        panels[n] = layer[WEIGHT] + (first + n) * layer[PANEL_BYTES]
    most = MOST_ROWS[kind]
    while row < rows:
        # Eight rows go as four and four, since six and two are slower.
        tile = rows - row if rows - row <= most else min(most, (rows - row + 1) // 2)
        multiply(kind, tile, count, at(sources, row), panels, runs, run_count, step, at(sums, row * stride), stride)
        row += tile
    scales = at(floats_at(layer[SCALES]), first * LANES)
    bias = at(floats_at(layer[BIAS]), first * LANES)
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
            _write(at(sums, n), rows, targets, column, layer[OUTPUTS] - column, mode & ADD != 0)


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
    outputs = layer[OUTPUTS]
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
    require(
        x.shape[-1] == layer.inputs and out.shape == shape and (layer.quantization or len(layer.runs) == 1), "linear"
    )
    x = as_multiplied(x, layer.quantization)
    mode = 0 if add_to is None else ADD
    if silu:
        mode |= SILU
    if layer.gated:
        mode |= GATED
    launch_rows(x, layer, out, (x.shape[-1], 1, 0), mode)
    return out
