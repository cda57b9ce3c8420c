"""Operations on one row at a time: embeddings, copies and norms."""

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
    float_from_bits,
    fma,
    helper,
    load_first,
    splat,
    total,
)
from ray_omni.kernels.operands import Norm


@kernel
def _embed(
    row: int, wide: Floats, narrow: Bfloats, is_narrow: int, size: int, width: int, ids: Int64s, count: int, out: Floats
) -> bool:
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
    rows, count = ids.shape[0], ids.shape[1] if ids.ndim == 2 else 1
    out, is_narrow = empty(rows, table.shape[1]), table.dtype == torch.bfloat16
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
