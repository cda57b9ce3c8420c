"""Operations on one row at a time: embeddings, copies, norms and GELU."""

import math

import numpy as np
import torch

from ray_omni.kernels.cpu.compiler import kernel
from ray_omni.kernels.cpu.program import empty, launch, require
from ray_omni.kernels.cpu.vectors import (
    LANES,
    Bfloats,
    Floats,
    Int64s,
    at,
    exp,
    float_from_bits,
    fma,
    helper,
    load_first,
    maximum,
    splat,
    store_first,
    total,
)
from ray_omni.kernels.operands import Norm


@kernel
def _embed(
    row: int, wide: Floats, narrow: Bfloats, is_narrow: int, size: int, width: int, ids: Int64s, count: int, out: Floats
) -> bool:
    """Sum the embeddings of one row's `count` ids. The table is `narrow` if it is in bfloat16, and else `wide`."""
    out = at(out, row * width)
    for n in range(width):
        out[n] = 0
    for index in range(row * count, (row + 1) * count):
        if not 0 <= ids[index] < size:
            return False
        start = ids[index] * width
        for n in range(width):
            out[n] += float_from_bits(narrow[start + n] << 16) if is_narrow else wide[start + n]
    return True


def embed(table: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    require(table.ndim == 2 and ids.ndim in (1, 2), "embed")
    rows = ids.shape[0]
    count = ids.shape[1] if ids.ndim == 2 else 1
    out = empty(rows, table.shape[1])
    is_narrow = table.dtype == torch.bfloat16
    tables = (None, table) if is_narrow else (table, None)
    launch(_embed, rows, 4 * count * out.numel(), *tables, is_narrow, *table.shape, ids, count, out)
    return out


@kernel
def _copy(task: int, x: Floats, size: int, out: Floats) -> bool:
    for n in range(size):
        out[n] = x[n]
    return True


def copy(x: torch.Tensor) -> torch.Tensor:
    out = empty(*x.shape)
    launch(_copy, 1, 0, x, x.numel(), out)
    return out


@helper
def normalise(x: Floats, gain: Floats, eps: float, width: int, out: Floats) -> None:
    """Write the RMS norm of one row to `out`, which may be `x`."""
    squares = splat(0)
    for n in range(0, width, LANES):
        part = load_first(x, n, width - n)
        squares = fma(part, part, squares)
    factor = np.float32(1 / math.sqrt(total(squares) / width + eps))
    for n in range(width):
        out[n] = x[n] * factor * gain[n]


@kernel
def _rms_norm(row: int, x: Floats, gain: Floats, eps: float, width: int, out: Floats) -> bool:
    normalise(at(x, row * width), gain, eps, width, at(out, row * width))
    return True


def rms_norm(x: torch.Tensor, norm: Norm) -> torch.Tensor:
    rows, width = x.shape
    require(norm.gain.shape == (width,), "rms_norm")
    out = empty(rows, width)
    launch(_rms_norm, rows, 8 * rows * width, x, norm.gain, norm.eps, width, out)
    return out


@kernel
def _layer_norm(row: int, x: Floats, gain: Floats, bias: Floats, eps: float, width: int, out: Floats) -> bool:
    x = at(x, row * width)
    out = at(out, row * width)
    sums = splat(0)
    for n in range(0, width, LANES):
        sums = sums + load_first(x, n, width - n)
    mean = np.float32(total(sums) / width)
    for n in range(width):
        out[n] = x[n] - mean
    normalise(out, gain, eps, width, out)
    for n in range(width):
        out[n] += bias[n]
    return True


def layer_norm(x: torch.Tensor, norm: Norm) -> torch.Tensor:
    rows, width = x.shape
    require(norm.bias is not None and norm.gain.shape == norm.bias.shape == (width,), "layer_norm")
    out = empty(rows, width)
    launch(_layer_norm, rows, 16 * rows * width, x, norm.gain, norm.bias, norm.eps, width, out)
    return out


@kernel
def _gelu(row: int, x: Floats, width: int, out: Floats) -> bool:
    """GELU of one row. erfc comes from Abramowitz and Stegun's formula 7.1.26, which is within 1.5e-7."""
    x = at(x, row * width)
    out = at(out, row * width)
    for n in range(0, width, LANES):
        part = load_first(x, n, width - n)
        size = maximum(part, part * -1.0)
        t = splat(1) / (size * (0.3275911 / math.sqrt(2)) + 1.0)
        series = ((((t * 1.061405429 - 1.453152027) * t + 1.421413741) * t - 0.284496736) * t + 0.254829592) * t
        store_first(out, n, (part + size - size * series * exp(size * size * -0.5)) * 0.5, width - n)
    return True


def gelu(x: torch.Tensor) -> torch.Tensor:
    rows, width = x.shape
    out = empty(rows, width)
    launch(_gelu, rows, 32 * rows * width, x, width, out)
    return out
