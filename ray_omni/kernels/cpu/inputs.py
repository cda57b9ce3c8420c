"""Rounds the inputs of a layer whose weights are rounded, so that the two multiply as integers.

A rounded row is held as float32 words. Each group has a word for its scale, a word for its offset, and then its whole
numbers. The offset takes back the 8 that was added to every int4 weight.
"""

import math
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
    floats_at,
    fma,
    helper,
    instruction,
    largest,
    load,
    maximum,
    splat,
    stack,
    total,
)
from ray_omni.kernels.rounding import INPUT_ROUNDING, TINY

#: The words of a group.
SCALE, HALF_OFFSET, NUMBERS = range(3)
_INT8 = INPUT_ROUNDING["int8"]
_INT4 = INPUT_ROUNDING["int4"]
_INT8_WORDS = NUMBERS + _INT8.group // 2
_INT4_WORDS = NUMBERS + _INT4.group // 4
GROUP_WORDS = {"int8": _INT8_WORDS, "int4": _INT4_WORDS}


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


@helper
def _round_group(x: Floats, group: int, limit: int, out: Floats) -> None:
    peak = splat(TINY)
    # This stays zero unless an input is not finite. It then spoils the scale, so that the fault still shows.
    poison = splat(0)
    for n in range(0, group, LANES):
        part = load(x, n)
        peak = maximum(maximum(part, part * -1.0), peak)
        poison = fma(part, splat(0), poison)
    scale = largest(peak) / np.float32(limit)
    sums = poison
    for n in range(0, group, LANES):
        whole = load(x, n) / scale + ROUNDER
        sums = sums + (whole - ROUNDER)
        if limit < 128:
            _store_bytes(at(out, NUMBERS), n, whole)
        else:
            _store_shorts(at(out, NUMBERS), n, whole)
    summed = total(sums)
    out[SCALE] = scale + summed * np.float32(0)
    # The tile reads this word's lowest 16 bits.
    out[HALF_OFFSET] = np.float32(ROUNDER) - np.float32(4) * summed


@kernel
def _round_row(row: int, x: Floats, inputs: int, is_int4: int, row_words: int, out: Floats) -> bool:
    x = at(x, row * inputs)
    out = at(out, row * row_words)
    group = _INT4.group if is_int4 else _INT8.group
    padded = floats_at(stack())
    for first in range(0, inputs, group):
        source = at(x, first)
        if first + group > inputs:
            for n in range(group):
                padded[n] = source[n] if first + n < inputs else 0
            source = padded
        # With constants for its sizes, each call compiles to straight code.
        if is_int4:
            _round_group(source, _INT4.group, _INT4.limit, out)
        else:
            _round_group(source, _INT8.group, _INT8.limit, out)
        out = at(out, _INT4_WORDS if is_int4 else _INT8_WORDS)
    return True


def as_multiplied(x: torch.Tensor, quantization: str | None) -> torch.Tensor:
    """The rows of `x` in the form that a layer of this quantization reads."""
    if not quantization:
        return x
    inputs = x.shape[-1]
    rows = x.numel() // inputs
    row_words = math.ceil(inputs / INPUT_ROUNDING[quantization].group) * GROUP_WORDS[quantization]
    out = empty(rows, row_words)
    launch(_round_row, rows, 16 * x.numel(), x, inputs, quantization == "int4", row_words, out)
    return out
