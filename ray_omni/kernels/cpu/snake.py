"""The vocoders' activation. A signal is taken as one flat run, so that even two channels fill the vectors."""

import torch

from ray_omni.kernels.cpu.compiler import kernel
from ray_omni.kernels.cpu.program import empty, launch, require
from ray_omni.kernels.cpu.vectors import (
    LANES,
    Floats,
    Vector,
    at,
    floats_at,
    fma,
    free,
    helper,
    load,
    load_first,
    malloc,
    sin_squared,
    splat,
    store,
    store_first,
)
from ray_omni.kernels.operands import Snake

#: About how many values one task takes.
_TASK_VALUES = 8192
_COST = 32


@helper
def _activate(x: Floats, size: int, frequency: Floats, gain: Floats, channels: int, cycle: Floats, out: Floats) -> None:
    """`cycle` has room for each parameter with its start repeated at its end, so that a vector can begin anywhere."""
    gains, channel, advance = at(cycle, channels + LANES), 0, LANES % channels
    for n in range(channels):
        cycle[n], gains[n] = frequency[n], gain[n]
    for n in range(LANES):
        cycle[channels + n], gains[channels + n] = cycle[n], gains[n]
    for n in range(0, size, LANES):
        part = load(x, n) if n + LANES <= size else load_first(x, n, size - n)
        store_first(out, n, fma(sin_squared(part * load(cycle, channel)), load(gains, channel), part), size - n)
        channel += advance - (channels if channel + advance >= channels else 0)


@kernel
def _snake(
    task: int,
    x: Floats,
    frequency: Floats,
    gain: Floats,
    out: Floats,
    length: int,
    channels: int,
    moments: int,
    gap: int,
) -> bool:
    """Each row of `out` begins with `gap` moments that are left alone."""
    parts, scratch = -(-length // moments), malloc(8 * (channels + LANES))
    if not scratch:
        return False
    row, start = task // parts, task % parts * moments
    x, out = at(x, (row * length + start) * channels), at(out, (row * (length + gap) + gap + start) * channels)
    _activate(x, min(moments, length - start) * channels, frequency, gain, channels, floats_at(scratch), out)
    free(scratch)
    return True


@helper
def _filter(x: Floats, index: int, channels: int, taps: Floats) -> Vector:
    """Six moments, weighed by every other tap."""
    sums = splat(0)
    for n in range(6):
        sums = fma(load(x, index + n * channels), splat(taps[2 * n]), sums)
    return sums


@helper
def _copy(x: Floats, size: int, out: Floats) -> None:
    for n in range(size):
        out[n] = x[n]


@kernel
def _smooth_snake(
    task: int,
    x: Floats,
    frequency: Floats,
    gain: Floats,
    out: Floats,
    length: int,
    channels: int,
    moments: int,
    filters: Floats,
) -> bool:
    parts = -(-length // moments)
    row, start = task // parts, task % parts * moments
    count, x = min(moments, length - start), at(x, row * length * channels)
    room = (count + 12) * channels + 2 * LANES
    scratch = malloc(4 * 4 * room)
    if not scratch:
        return False
    # `held` starts six moments early. The doubled signal's even and odd samples start three early.
    held = floats_at(scratch)
    even, odd, cycle = at(held, room), at(held, 2 * room), at(held, 3 * room)
    first, end = max(6 - start, 0), min(length - start + 6, count + 12)
    _copy(at(x, (start - 6 + first) * channels), (end - first) * channels, at(held, first * channels))
    for n in range(first):
        _copy(x, channels, at(held, n * channels))
    for n in range(end, count + 12):
        _copy(at(x, (length - 1) * channels), channels, at(held, n * channels))
    for n in range(0, (count + 6) * channels, LANES):
        store(even, n, _filter(held, n, channels, filters))
        store(odd, n, _filter(held, n + channels, channels, at(filters, 1)))
    for half in (even, odd):
        _activate(half, (count + 6) * channels, frequency, gain, channels, cycle, half)
    first, end = max(3 - start, 0), length - start + 3
    for half in (even, odd):
        for n in range(first):
            _copy(at(even, first * channels), channels, at(half, n * channels))
        for n in range(end, count + 6):
            _copy(at(odd, (end - 1) * channels), channels, at(half, n * channels))
    out = at(out, (row * length + start) * channels)
    for n in range(0, count * channels, LANES):
        sums = _filter(even, n + channels, channels, at(filters, 13)) + _filter(odd, n, channels, at(filters, 12))
        store_first(out, n, sums, count * channels - n)
    free(scratch)
    return True


def snake(x: torch.Tensor, weights: Snake, before: torch.Tensor | None, filters: torch.Tensor | None) -> torch.Tensor:
    (rows, length, channels), gap = x.shape, 0 if before is None else before.shape[1]
    require(weights.frequency.shape == weights.gain.shape == (channels,), "snake")
    require(filters is None or filters.shape == (2, 12), "snake")
    out, moments = empty(rows, gap + length, channels), max(_TASK_VALUES // channels, 48)
    if before is not None:
        out[:, :gap] = before
    body, cost, last = (_snake, _COST, gap) if filters is None else (_smooth_snake, 3 * _COST, filters)
    tensors = (x, weights.frequency, weights.gain, out)
    launch(body, rows * -(-length // moments), cost * x.numel(), *tensors, length, channels, moments, last)
    return out
