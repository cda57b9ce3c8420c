"""The vocoders' activation, on signals shaped (rows, time, channels). A program takes a flat run of one row."""

import torch
import triton
import triton.language as tl

from ray_omni.kernels.cuda.launch import launch
from ray_omni.kernels.operands import Snake

_RUN = tl.constexpr(1024)


@triton.jit
def _activate(x: tl.tensor, frequency: tl.tensor, gain: tl.tensor, channels: tl.tensor) -> tl.tensor:
    wave = tl.sin(x * tl.load(frequency + channels))
    return x + wave * wave * tl.load(gain + channels)


@triton.jit(do_not_specialize=["length", "gap", "before_stride"], do_not_specialize_on_alignment=["before"])
def _snake(
    x: tl.tensor,
    frequency: tl.tensor,
    gain: tl.tensor,
    before: tl.tensor,
    out: tl.tensor,
    length: tl.tensor,
    gap: tl.tensor,
    before_stride: tl.tensor,
    CHANNELS: tl.constexpr,
) -> None:
    """Each row of `out` is the `gap` time steps of `before`, and then the activated signal."""
    places = tl.program_id(0) * _RUN + tl.arange(0, _RUN)
    row = tl.program_id(1).to(tl.int64)
    is_new = places >= gap * CHANNELS
    inside = places < (gap + length) * CHANNELS
    y = tl.load(x + (row * length - gap) * CHANNELS + places, is_new & inside, 0.0).to(tl.float32)
    y = _activate(y, frequency, gain, places % CHANNELS)
    if before is not None:
        y = tl.where(is_new, y, tl.load(before + row * before_stride + places, ~is_new, 0.0).to(tl.float32))
    tl.store(out + row * (gap + length) * CHANNELS + places, y, inside)


def snake(x: torch.Tensor, layer: Snake, before: torch.Tensor | None) -> torch.Tensor:
    rows, length, channels = x.shape
    gap, stride = (0, 0) if before is None else (before.shape[1], before.stride(0))
    out = x.new_empty(rows, gap + length, channels)
    grid = (triton.cdiv((gap + length) * channels, _RUN.value), rows)
    launch(_snake, grid, x, layer.frequency, layer.gain, before, out, length, gap, stride, CHANNELS=channels)
    return out


@triton.jit(do_not_specialize=["length"])
def _double_and_snake(
    x: tl.tensor,
    frequency: tl.tensor,
    gain: tl.tensor,
    filters: tl.tensor,
    out: tl.tensor,
    length: tl.tensor,
    CHANNELS: tl.constexpr,
) -> None:
    """Upsample by two with the first 12 taps of `filters`, and activate."""
    places = tl.program_id(0) * _RUN + tl.arange(0, _RUN)
    row = tl.program_id(1).to(tl.int64)
    times = places // CHANNELS
    channels = places % CHANNELS
    y = tl.zeros([_RUN], tl.float32)
    for n in tl.static_range(6):
        source = tl.minimum(tl.maximum((times + 1) // 2 - 3 + n, 0), length - 1)
        y += tl.load(x + (row * length + source) * CHANNELS + channels) * tl.load(filters + 2 * n + times % 2)
    tl.store(out + row * 2 * length * CHANNELS + places, _activate(y, frequency, gain, channels), times < 2 * length)


@triton.jit(do_not_specialize=["length"])
def _halve(x: tl.tensor, filters: tl.tensor, out: tl.tensor, length: tl.tensor, CHANNELS: tl.constexpr) -> None:
    """Downsample by two with the last 12 taps of `filters`."""
    places = tl.program_id(0) * _RUN + tl.arange(0, _RUN)
    row = tl.program_id(1).to(tl.int64)
    times = places // CHANNELS
    channels = places % CHANNELS
    y = tl.zeros([_RUN], tl.float32)
    for n in tl.static_range(12):
        source = tl.minimum(tl.maximum(2 * times - 5 + n, 0), 2 * length - 1)
        y += tl.load(x + (row * 2 * length + source) * CHANNELS + channels) * tl.load(filters + 12 + n)
    tl.store(out + row * length * CHANNELS + places, y, times < length)


def smooth_snake(x: torch.Tensor, layer: Snake, filters: torch.Tensor) -> torch.Tensor:
    rows, length, channels = x.shape
    doubled = x.new_empty(rows, 2 * length, channels, dtype=torch.float32)
    out = torch.empty_like(x)
    grid = (triton.cdiv(2 * length * channels, _RUN.value), rows)
    launch(_double_and_snake, grid, x, layer.frequency, layer.gain, filters, doubled, length, CHANNELS=channels)
    launch(_halve, (triton.cdiv(length * channels, _RUN.value), rows), doubled, filters, out, length, CHANNELS=channels)
    return out
