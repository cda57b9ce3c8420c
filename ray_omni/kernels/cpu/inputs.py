"""Rounds the inputs of a layer whose weights are rounded, so that the two multiply as integers.

A rounded row is held as float32 words. Each group has a word for its scale, a word for its offset, and then its whole
numbers. The offset takes back the 8 that was added to every int4 weight.
"""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types

from ray_omni.kernels.cpu.compiler import kernel
from ray_omni.kernels.cpu.program import empty, launch
from ray_omni.kernels.cpu.vectors import (
    FLOATS,
    LANES,
    ROUNDER,
    WORDS,
    Floats,
    at,
    instruction,
    largest,
    load_first,
    maximum,
    splat,
    total,
)
from ray_omni.kernels.rounding import INPUT_ROUNDING, TINY

#: The words of a group.
SCALE, HALF_OFFSET, NUMBERS = range(3)
GROUP_WORDS = {"int8": NUMBERS + INPUT_ROUNDING["int8"].group // 2, "int4": NUMBERS + INPUT_ROUNDING["int4"].group // 4}


def _storing_lowest(bits: int) -> Any:
    """An instruction that stores so many of the lowest bits of each lane."""
    kind = ir.VectorType(ir.IntType(bits), LANES)

    @instruction(types.void, FLOATS, types.int64, None)
    def store(b: Any, pointer: Any, index: Any, vector: Any) -> None:
        place = b.gep(b.bitcast(pointer, kind.element.as_pointer()), [index])
        b.store(b.trunc(b.bitcast(vector, WORDS), kind), b.bitcast(place, kind.as_pointer()), align=1)

    return store


_store_bytes = _storing_lowest(8)
_store_shorts = _storing_lowest(16)


@kernel
def _round_row(row: int, x: Floats, inputs: int, group: int, limit: int, group_words: int, out: Floats) -> bool:
    groups = -(-inputs // group)
    x = at(x, row * inputs)
    out = at(out, row * groups * group_words)
    for first in range(0, inputs, group):
        peak = splat(TINY)
        # This stays zero unless an input is not finite. It then spoils the scale, so that the fault still shows.
        poison = splat(0)
        for n in range(first, first + group, LANES):
            part = load_first(x, n, inputs - n)
            peak = maximum(maximum(part, part * -1.0), peak)
            poison = poison + part * 0.0
        scale = largest(peak) / np.float32(limit) + total(poison)
        sums = splat(0)
        for n in range(0, group, LANES):
            whole = load_first(x, first + n, inputs - first - n) / scale + ROUNDER
            sums = sums + (whole - ROUNDER)
            if limit < 128:
                _store_bytes(at(out, NUMBERS), n, whole)
            else:
                _store_shorts(at(out, NUMBERS), n, whole)
        out[SCALE] = scale
        out[HALF_OFFSET] = ROUNDER - 4 * total(sums)
        out = at(out, group_words)
    return True


def as_multiplied(x: torch.Tensor, quantization: str | None) -> torch.Tensor:
    """The rows of `x` in the form that a layer of this quantization reads."""
    if not quantization:
        return x
    group, limit = INPUT_ROUNDING[quantization]
    inputs = x.shape[-1]
    rows = x.numel() // inputs
    group_words = GROUP_WORDS[quantization]
    out = empty(rows, -(-inputs // group) * group_words)
    launch(_round_row, rows, 16 * x.numel(), x, inputs, group, limit, group_words, out)
    return out
