"""The inner loop of every product: a few rows times a few panels, with the sums in registers.

A panel holds 16 outputs side by side for each input. Every sum runs over its inputs in order, whatever the shape of
the tile, which is why a row's bits do not depend on the rows around it. With rounded weights, the sum over a group of
inputs is an exact integer, and the groups are added in order.

These functions write LLVM's code. In each, `b` is llvmlite's builder.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen

from ray_omni.kernels.cpu import inputs, vectors
from ray_omni.kernels.cpu.dot import BYTES, I8, I16, SHORTS, dots_for
from ray_omni.kernels.cpu.vectors import (
    F32,
    FLOATS,
    I32,
    I64,
    INT64S,
    LANES,
    VECTOR,
    WORDS,
    Floats,
    address,
    at,
    call,
    helper,
    instruction,
    ints_at,
    stack,
)

#: The types of weights.
FLOAT32, BFLOAT16, INT8, INT4 = range(4)
#: The most panels in a tile, which are called a strip.
STRIP = 4
#: The most rows in a tile.
ROWS = 6
#: The same for each type of weights. Integers need more registers beside their sums.
MOST_ROWS = (ROWS, ROWS, 4, 4)

_FEATURES = codegen.get_host_cpu_features()
_DOTS = dots_for(_FEATURES)
#: With it, 24 vectors of sums fit in the registers beside the operands. Without it, 6 do.
_HAS_AVX512 = "+avx512f" in _FEATURES
#: How far ahead weights are asked for. The hardware's own prefetching starts afresh on each page.
_PREFETCH_BYTES = 2048


@dataclass(frozen=True)
class _Tile:
    """The operands of one tile, as LLVM's values."""

    #: A pointer to the floats of each row.
    rows: list[Any]
    #: A pointer to the bytes of each panel.
    panels: list[Any]
    #: For each row and panel, a pointer to its 16 results.
    results: dict[tuple[int, int], Any]
    #: These three are arguments of `multiply`.
    runs: Any
    run_count: Any
    step: Any


def _load(b: Any, kind: Any, pointer: Any, index: Any = 0) -> Any:
    """Emit a load of a `kind` from `pointer + index`."""
    place = b.gep(pointer, [I64(index) if isinstance(index, int) else index])
    return b.load(b.bitcast(place, kind.as_pointer()), align=1)


def _load_bfloat16(b: Any, place: Any) -> Any:
    """Output n shares a word with output n + 8, so each half widens in one instruction."""
    kind = ir.VectorType(I32, LANES // 2)
    stored = _load(b, kind, place)
    low = b.shl(stored, kind([16] * kind.count))
    high = b.and_(stored, kind([-1 << 16] * kind.count))
    return b.bitcast(vectors.lanes(b, low, range(LANES), high), VECTOR)


def _load_float32(b: Any, place: Any) -> Any:
    return _load(b, VECTOR, place)


def _places(b: Any, panels: list[Any], offset: Any, prefetch_bytes: int = _PREFETCH_BYTES) -> list[Any]:
    """The address of `offset` in each panel. What lies `prefetch_bytes` after it is prefetched."""
    places = [b.gep(panel, [offset]) for panel in panels]
    for place in places:
        ahead = b.gep(place, [I64(prefetch_bytes)])
        # The three numbers ask for a read, into every level of the cache, of data and not code.
        call(b, "llvm.prefetch.p0", ir.VoidType(), ahead, I32(0), I32(3), I32(1))
    return places


def _emit_floats(load_weights: Callable[[Any, Any], Any], b: Any, tile: _Tile) -> None:
    sums = {key: cgutils.alloca_once_value(b, VECTOR(None)) for key in tile.results}
    with cgutils.for_range(b, tile.run_count) as run:
        numbers = b.gep(tile.runs, [b.mul(run.index, I64(3))])
        x_start, w_start, depth = (_load(b, I64, numbers, n) for n in range(3))
        with cgutils.for_range(b, depth) as k:
            # Panels of floats are often short or in the cache already, so they share the distance.
            distance = _PREFETCH_BYTES // len(tile.panels)
            places = _places(b, tile.panels, b.add(w_start, b.mul(k.index, tile.step)), distance)
            weights = [load_weights(b, place) for place in places]
            for row, x in enumerate(tile.rows):
                value = vectors.splat(b, _load(b, F32, x, b.add(x_start, k.index)))
                for n, weight in enumerate(weights):
                    b.store(vectors.fma(b, weight, value, b.load(sums[row, n])), sums[row, n])
    for key, vector in sums.items():
        vectors.store(b, tile.results[key], I64(0), b.load(vector))


def _add_word(b: Any, add: Callable[..., Any], sums: dict, weights: list[Any], rows: list[Any], word: Any) -> None:
    """Multiply one word of each row's whole numbers by each panel's weights, and add that to the sums."""
    for row, x in enumerate(rows):
        numbers = _load(b, I32, x, b.add(word, I64(inputs.NUMBERS)))
        numbers = b.bitcast(vectors.spread(b, numbers), weights[0].type)
        for n, weight in enumerate(weights):
            b.store(add(b, b.load(sums[row, n]), weight, numbers), sums[row, n])


def _int8_group(b: Any, rows: list[Any], panels: list[Any], steps: Any) -> dict[tuple[int, int], Any]:
    """A step is two weights of each output."""
    sums = {key: cgutils.alloca_once_value(b, WORDS(None)) for key in product(range(len(rows)), range(len(panels)))}
    with cgutils.for_range(b, steps) as step:
        places = _places(b, panels, b.mul(step.index, I64(SHORTS.count)))
        weights = [b.sext(_load(b, ir.VectorType(I8, SHORTS.count), place), SHORTS) for place in places]
        _add_word(b, _DOTS.add_shorts, sums, weights, rows, step.index)
    return {key: b.sitofp(b.load(total), VECTOR) for key, total in sums.items()}


def _int4_group(b: Any, rows: list[Any], panels: list[Any], steps: Any) -> dict[tuple[int, int], Any]:
    """The scales come first. A step is then four bytes of each output, whose halves meet two words of inputs."""
    starts = [_DOTS.start_bytes(b, _load(b, I16, x, inputs.HALF_OFFSET)) for x in rows]
    sums = {
        (row, n): cgutils.alloca_once_value(b, start) for row, start in enumerate(starts) for n in range(len(panels))
    }
    with cgutils.for_range(b, steps) as step:
        places = _places(b, panels, b.add(b.mul(step.index, I64(BYTES.count)), I64(2 * LANES)))
        stored = [_load(b, BYTES, place) for place in places]
        low = [b.and_(both, BYTES([15] * BYTES.count)) for both in stored]
        _add_word(b, _DOTS.add_bytes, sums, low, rows, step.index)
        high = [b.lshr(both, BYTES([4] * BYTES.count)) for both in stored]
        _add_word(b, _DOTS.add_bytes, sums, high, rows, b.add(step.index, I64(4)))
    scales = [_load_bfloat16(b, place) for place in _places(b, panels, I64(0))]
    wholes = {key: _DOTS.finish_bytes(b, b.load(total)) for key, total in sums.items()}
    return {(row, n): b.fmul(b.sitofp(whole, VECTOR), scales[n]) for (row, n), whole in wholes.items()}


def _emit_groups(multiply_group: Callable[..., dict], group_words: int, b: Any, tile: _Tile) -> None:
    """The integer sums take all the registers, so the groups are added up in memory."""
    for result in tile.results.values():
        vectors.store(b, result, I64(0), VECTOR(None))
    # The number of steps is read, although it is fixed. LLVM would unroll a known number, and spill the sums.
    steps = _load(b, I64, tile.runs, 2)
    with cgutils.for_range(b, tile.run_count) as group:
        rows = [b.gep(x, [b.mul(group.index, I64(group_words))]) for x in tile.rows]
        panels = [b.gep(panel, [b.mul(group.index, tile.step)]) for panel in tile.panels]
        for (row, n), products in multiply_group(b, rows, panels, steps).items():
            scale = vectors.splat(b, _load(b, F32, rows[row], inputs.SCALE))
            result = tile.results[row, n]
            vectors.store(b, result, I64(0), vectors.fma(b, products, scale, vectors.load(b, result, I64(0))))


_EMITTERS = {
    FLOAT32: partial(_emit_floats, _load_float32),
    BFLOAT16: partial(_emit_floats, _load_bfloat16),
    INT8: partial(_emit_groups, _int8_group, inputs.GROUP_WORDS["int8"]),
    INT4: partial(_emit_groups, _int4_group, inputs.GROUP_WORDS["int4"]),
}


def _emit_tile(b: Any, kind: int, rows: int, width: int, first: Any, arguments: tuple[Any, ...]) -> None:
    """Emit the loop for `rows` rows and `width` panels, from panel `first` on. `arguments` are those of `multiply`."""
    sources, panels, runs, run_count, step, out, out_stride = arguments
    row_starts = [b.inttoptr(_load(b, I64, sources, row), F32.as_pointer()) for row in range(rows)]
    panel_starts = [b.inttoptr(_load(b, I64, panels, b.add(first, I64(n))), I8.as_pointer()) for n in range(width)]
    results = {
        (row, n): b.gep(out, [b.add(b.mul(out_stride, I64(row)), b.mul(b.add(first, I64(n)), I64(LANES)))])
        for row, n in product(range(rows), range(width))
    }
    _EMITTERS[kind](b, _Tile(row_starts, panel_starts, results, runs, run_count, step))


def _panels_at_once(kind: int, rows: int) -> int:
    """Few rows need several panels to keep the multipliers busy, but their sums must fit in the registers."""
    if not _HAS_AVX512:
        return {1: STRIP, 2: 2}.get(rows, 1)
    if kind in (INT8, INT4) and rows <= 2:
        # These wait for memory, which is fastest when it is read as one stream.
        return 1
    # int4 needs registers to split its bytes too, and a prompt is a ninth faster with half a strip.
    return 2 if kind == INT4 else STRIP


def _multiplier(*kinds: int) -> Any:
    """An instruction that has a loop of its own for each of these types of weights and each number of rows."""
    number = types.int64
    shapes = [(kind, rows + 1) for kind in kinds for rows in range(MOST_ROWS[kind])]

    @instruction(types.void, number, number, number, INT64S, INT64S, INT64S, number, number, FLOATS, number)
    def multiply(b: Any, kind: Any, rows: Any, panel_count: Any, *arguments: Any) -> None:
        end = b.append_basic_block()
        switch = b.switch(b.add(b.mul(kind, I64(ROWS + 1)), rows), end)
        for known_kind, known_rows in shapes:
            case = b.append_basic_block()
            switch.add_case(I64(known_kind * (ROWS + 1) + known_rows), case)
            b.position_at_end(case)
            width = _panels_at_once(known_kind, known_rows)
            whole = b.and_(panel_count, I64(-width))
            with cgutils.for_range_slice(b, I64(0), whole, I64(width)) as (first, _):
                _emit_tile(b, known_kind, known_rows, width, first, arguments)
            if width > 1:
                with cgutils.for_range_slice(b, whole, panel_count, I64(1)) as (first, _):
                    _emit_tile(b, known_kind, known_rows, 1, first, arguments)
            b.branch(end)
        b.position_at_end(end)

    return multiply


#: multiply(type of weights, rows, panel count, sources, panels, runs, run count, step, out, out stride)
#:
#: `sources` and `panels` hold addresses. The inputs come in runs of three numbers: where one starts in each source (in
#: floats), where in each panel (in bytes), and its length. Within a run, a panel's inputs are `step` bytes apart.
#:
#: With rounded weights, each group is a run. They are all as long as the first, and a panel's are `step` bytes apart.
multiply = _multiplier(FLOAT32, BFLOAT16, INT8, INT4)
multiply_floats = _multiplier(FLOAT32)


@helper
def multiply_matrices(
    left: tuple[Floats, int], right: tuple[Floats, int, int], out: tuple[Floats, int], sizes: tuple[int, int, int]
) -> None:
    """The product of two float32 matrices. `sizes` is its rows, the length of each sum, and its columns.

    Each matrix is a pointer and the floats from one row to the next. `right` also has the floats from one vector of
    columns to the next, so that it may be a plain matrix or panels. The columns must fill whole vectors.
    """
    rows, depth, columns = sizes
    sources = ints_at(stack())
    panels = ints_at(stack())
    run = ints_at(stack())
    run[0] = 0
    run[1] = 0
    run[2] = depth
    for column in range(0, columns, STRIP * LANES):
        width = min(STRIP, (columns - column) // LANES)
        for n in range(width):
            panels[n] = address(at(right[0], (column // LANES + n) * right[2]))
        for row in range(0, rows, ROWS):
            count = min(ROWS, rows - row)
            for n in range(count):
                sources[n] = address(at(left[0], (row + n) * left[1]))
            target = at(out[0], row * out[1] + column)
            multiply_floats(FLOAT32, count, width, sources, panels, run, 1, 4 * right[1], target, out[1])
