"""Snake, the vocoders' activation: x + gain * sin(frequency * x)^2, with both parameters by channel.

A signal is (rows, time, channels). It is taken as one flat run, so that even two channels fill the vectors.
Each task takes `task_steps` time steps of one row.
"""

import math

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
#: About how many multiplications one value takes.
_COST = 32


@helper
def _activate(x: Floats, size: int, frequency: Floats, gain: Floats, channels: int, cycle: Floats, out: Floats) -> None:
    """Apply Snake to `size` values.

    `cycle` is scratch memory. Each parameter is copied there with its start repeated after its end, so that a vector
    can be loaded from any channel on.
    """
    gains = at(cycle, channels + LANES)
    channel = 0
    advance = LANES % channels
    for n in range(channels):
        cycle[n] = frequency[n]
        gains[n] = gain[n]
    for n in range(LANES):
        cycle[channels + n] = cycle[n]
        gains[channels + n] = gains[n]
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
    task_steps: int,
    gap: int,
) -> bool:
    """Plain Snake. Each row of `out` begins with `gap` time steps that are left alone."""
    parts = -(-length // task_steps)
    scratch = malloc(8 * (channels + LANES))
    if not scratch:
        return False
    row = task // parts
    start = task % parts * task_steps
    x = at(x, (row * length + start) * channels)
    out = at(out, (row * (length + gap) + gap + start) * channels)
    _activate(x, min(task_steps, length - start) * channels, frequency, gain, channels, floats_at(scratch), out)
    free(scratch)
    return True


@helper
def _filter(x: Floats, index: int, channels: int, taps: Floats) -> Vector:
    """The sum of six time steps from `index` on, each times the next of every second tap."""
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
    task_steps: int,
    filters: Floats,
) -> bool:
    """Upsample by two, apply Snake, and downsample. `filters` has the 12 taps of the way up, then of the way down."""
    parts = -(-length // task_steps)
    row = task // parts
    start = task % parts * task_steps
    count = min(task_steps, length - start)
    x = at(x, row * length * channels)
    room = (count + 12) * channels + 2 * LANES
    scratch = malloc(4 * 4 * room)
    if not scratch:
        return False
    # The upsampled signal is kept as its even and its odd samples, which both start three steps early.
    padded = floats_at(scratch)
    even = at(padded, room)
    odd = at(padded, 2 * room)
    cycle = at(padded, 3 * room)

    # Copy the task's steps with six more on each side. Past the signal's ends, its first and last steps repeat.
    first = max(6 - start, 0)
    end = min(length - start + 6, count + 12)
    _copy(at(x, (start - 6 + first) * channels), (end - first) * channels, at(padded, first * channels))
    for n in range(first):
        _copy(x, channels, at(padded, n * channels))
    for n in range(end, count + 12):
        _copy(at(x, (length - 1) * channels), channels, at(padded, n * channels))

    # Upsample, and activate.
    for n in range(0, (count + 6) * channels, LANES):
        store(even, n, _filter(padded, n, channels, filters))
        store(odd, n, _filter(padded, n + channels, channels, at(filters, 1)))
    for half in (even, odd):
        _activate(half, (count + 6) * channels, frequency, gain, channels, cycle, half)

    # The activated signal's ends repeat too.
    first = max(3 - start, 0)
    end = length - start + 3
    for half in (even, odd):
        for n in range(first):
            _copy(at(even, first * channels), channels, at(half, n * channels))
        for n in range(end, count + 6):
            _copy(at(odd, (end - 1) * channels), channels, at(half, n * channels))

    # Downsample.
    out = at(out, (row * length + start) * channels)
    for n in range(0, count * channels, LANES):
        sums = _filter(even, n + channels, channels, at(filters, 13)) + _filter(odd, n, channels, at(filters, 12))
        store_first(out, n, sums, count * channels - n)
    free(scratch)
    return True


def snake(x: torch.Tensor, weights: Snake, before: torch.Tensor | None, filters: torch.Tensor | None) -> torch.Tensor:
    rows, length, channels = x.shape
    gap = 0 if before is None else before.shape[1]
    require(weights.frequency.shape == weights.gain.shape == (channels,), "snake")
    require(filters is None or filters.shape == (2, 12), "snake")
    out = empty(rows, gap + length, channels)
    task_steps = max(_TASK_VALUES // channels, 48)
    if before is not None:
        out[:, :gap] = before
    tasks = rows * math.ceil(length / task_steps)
    arguments = (x, weights.frequency, weights.gain, out, length, channels, task_steps)
    if filters is None:
        launch(_snake, tasks, _COST * x.numel(), *arguments, gap)
    else:
        launch(_smooth_snake, tasks, 3 * _COST * x.numel(), *arguments, filters)
    return out
