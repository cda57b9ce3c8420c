"""Normalises each channel of a signal over all of its time: one pass for the statistics, and one to apply them."""

import math

import torch

from ray_omni.kernels.cpu.compiler import kernel
from ray_omni.kernels.cpu.program import empty, launch_in_turn, require
from ray_omni.kernels.cpu.vectors import LANES, Floats, address, at, fma, load_first, sin_squared, store_first
from ray_omni.kernels.operands import Norm, Snake

#: The time steps in one task, which stay in the cache between its two passes over them.
_STEPS = 128


@kernel
def _measure(task: int, x: Floats, length: int, channels: int, moments: Floats) -> bool:
    """For each channel, write the mean of one task's steps, and the sum of their squared distances from it."""
    count = min(_STEPS, length - task * _STEPS)
    x = at(x, task * _STEPS * channels)
    means = at(moments, 2 * task * channels)
    squares = at(means, channels)
    for n in range(2 * channels):
        means[n] = 0
    for time in range(count):
        step = at(x, time * channels)
        for n in range(channels):
            means[n] += step[n]
    for n in range(channels):
        means[n] /= count
    for time in range(count):
        step = at(x, time * channels)
        for n in range(channels):
            distance = step[n] - means[n]
            squares[n] += distance * distance
    return True


@kernel
def _merge(task: int, moments: Floats, length: int, channels: int, gain: Floats, eps: float, out: Floats) -> bool:
    """Write each channel's mean over all tasks, and then the factor for its distances from that."""
    for n in range(channels):
        total = 0.0
        for first in range(0, length, _STEPS):
            total += min(_STEPS, length - first) * moments[2 * (first // _STEPS) * channels + n]
        mean = total / length
        squares = 0.0
        for first in range(0, length, _STEPS):
            own = at(moments, 2 * (first // _STEPS) * channels + n)
            squares += own[channels] + min(_STEPS, length - first) * (own[0] - mean) ** 2
        out[n] = mean
        out[channels + n] = gain[n] / math.sqrt(squares / length + eps)
    return True


@kernel
def _apply(
    task: int,
    x: Floats,
    length: int,
    channels: int,
    means: Floats,
    bias: Floats,
    frequency: Floats,
    gain: Floats,
    out: Floats,
) -> bool:
    """`frequency` and `gain` are those of a Snake that follows, or null."""
    factors = at(means, channels)
    for time in range(task * _STEPS, min((task + 1) * _STEPS, length)):
        step = at(x, time * channels)
        target = at(out, time * channels)
        for n in range(0, channels, LANES):
            left = channels - n
            distance = load_first(step, n, left) - load_first(means, n, left)
            y = fma(distance, load_first(factors, n, left), load_first(bias, n, left))
            if address(frequency):
                y = fma(sin_squared(y * load_first(frequency, n, left)), load_first(gain, n, left), y)
            store_first(target, n, y, left)
    return True


def instance_norm(x: torch.Tensor, norm: Norm, padding: int, snake: Snake | None) -> torch.Tensor:
    length, channels = x.shape
    require(norm.bias is not None and norm.gain.shape == norm.bias.shape == (channels,) and length, "instance_norm")
    require(snake is None or snake.frequency.shape == snake.gain.shape == (channels,), "instance_norm")
    activation = (snake.frequency, snake.gain) if snake else (None, None)
    tasks = math.ceil(length / _STEPS)
    moments = empty(tasks, 2, channels)
    merged = empty(2, channels)
    out = empty(length + 2 * padding, channels)
    out[:padding] = 0
    out[padding + length :] = 0
    cost = 16 * x.numel()
    launch_in_turn(
        (_measure, tasks, cost, x, length, channels, moments),
        (_merge, 1, 0, moments, length, channels, norm.gain, norm.eps, merged),
        (_apply, tasks, cost, x, length, channels, merged, norm.bias, *activation, out[padding:]),
    )
    return out
