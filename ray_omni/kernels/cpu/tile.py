"""The inner loop of every product: a few rows times a few panels, with the sums in registers.

A panel holds 16 outputs side by side for each input. Every sum runs over its inputs in order, whatever the shape of
the tile, which is why a row's bits do not depend on the rows around it.

These functions write LLVM's code. In each, `b` is llvmlite's builder.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen

from ray_omni.kernels.cpu import vectors
from ray_omni.kernels.cpu.vectors import F32, FLOATS, I32, I64, INT64S, LANES, VECTOR, call, instruction

#: The most rows in a tile.
ROWS = 6
#: How many vectors of sums fit in the registers, beside the operands.
_SUMS = 24 if "+avx512f" in codegen.get_host_cpu_features() else 6
#: The bytes in one weight, which also tell its type.
FLOAT32 = 4
BFLOAT16 = 2
INT8 = 1
#: How far ahead weights are asked for, over all panels. The hardware's own prefetching starts afresh on each page.
_PREFETCH_BYTES = 2048


def _widen(b: Any, size: int, place: Any) -> Any:
    """Emit a load of 16 weights of `size` bytes each, as floats."""
    kind = {FLOAT32: VECTOR, BFLOAT16: ir.VectorType(I32, LANES // 2), INT8: ir.VectorType(ir.IntType(8), LANES)}[size]
    stored = b.load(b.bitcast(place, kind.as_pointer()), align=1)
    if size != BFLOAT16:
        return b.sitofp(stored, VECTOR) if size == INT8 else stored
    # Output n shares a word with output n + 8, so each half widens in one instruction.
    low = b.shl(stored, kind([16] * kind.count))
    high = b.and_(stored, kind([-1 << 16] * kind.count))
    return b.bitcast(vectors.lanes(b, low, range(LANES), high), VECTOR)


def _prefetch(b: Any, place: Any) -> None:
    # The three numbers ask for a read, into every level of the cache, of data and not code.
    call(b, "llvm.prefetch.p0", ir.VoidType(), place, I32(0), I32(3), I32(1))


def _emit_tile(b: Any, size: int, rows: int, width: int, first: Any, arguments: tuple[Any, ...]) -> None:
    """Emit the loop for `rows` rows and `width` panels, from panel `first` on. `arguments` are those of `multiply`."""
    sources, panels, runs, run_count, step, out, out_stride = arguments

    def item(pointer: Any, *index: Any) -> Any:
        return b.load(b.gep(pointer, [index[0] if len(index) == 1 else b.add(*index)]))

    row_inputs = [b.inttoptr(item(sources, I64(row)), F32.as_pointer()) for row in range(rows)]
    panel_starts = [b.inttoptr(item(panels, first, I64(n)), ir.IntType(8).as_pointer()) for n in range(width)]
    sums = {(row, n): cgutils.alloca_once_value(b, VECTOR(None)) for row in range(rows) for n in range(width)}
    with cgutils.for_range(b, run_count) as run:
        x_start, w_start, depth = (item(runs, b.mul(run.index, I64(3)), I64(n)) for n in range(3))
        with cgutils.for_range(b, depth) as k:
            places = [b.gep(w, [b.add(w_start, b.mul(k.index, step))]) for w in panel_starts]
            for place in places:
                _prefetch(b, b.gep(place, [I64(_PREFETCH_BYTES // width)]))
            weights = [_widen(b, size, place) for place in places]
            for row, x in enumerate(row_inputs):
                value = vectors.splat(b, item(x, x_start, k.index))
                for n, weight in enumerate(weights):
                    b.store(vectors.fma(b, weight, value, b.load(sums[row, n])), sums[row, n])
    for (row, n), vector in sums.items():
        index = b.add(b.mul(out_stride, I64(row)), b.mul(b.add(first, I64(n)), I64(LANES)))
        vectors.store(b, out, index, b.load(vector))


def _multiplier(*sizes: int) -> Any:
    """An instruction that has a loop of its own for each of these sizes of weight and each number of rows."""
    number = types.int64

    @instruction(types.void, number, number, number, INT64S, INT64S, INT64S, number, number, FLOATS, number)
    def multiply(b: Any, size: Any, rows: Any, panel_count: Any, *arguments: Any) -> None:
        end = b.append_basic_block()
        switch = b.switch(b.add(b.mul(size, I64(ROWS + 1)), rows), end)
        for known_size in sizes:
            for known_rows in range(1, ROWS + 1):
                case = b.append_basic_block()
                switch.add_case(I64(known_size * (ROWS + 1) + known_rows), case)
                b.position_at_end(case)
                # Few rows need several panels at once to keep the multipliers busy.
                width = 4 if 4 * known_rows <= _SUMS else 2 if known_rows == 2 else 1
                whole = b.and_(panel_count, I64(-width))
                with cgutils.for_range_slice(b, I64(0), whole, I64(width)) as (first, _):
                    _emit_tile(b, known_size, known_rows, width, first, arguments)
                if width > 1:
                    with cgutils.for_range_slice(b, whole, panel_count, I64(1)) as (first, _):
                        _emit_tile(b, known_size, known_rows, 1, first, arguments)
                b.branch(end)
        b.position_at_end(end)

    return multiply


#: multiply(weight size, rows, panel count, sources, panels, runs, run count, step, out, out stride)
#:
#: `sources` and `panels` hold addresses. The inputs come in runs of three numbers: where one starts in each source (in
#: floats), where in each panel (in bytes), and its length. Within a run, a panel's inputs are `step` bytes apart.
multiply = _multiplier(FLOAT32, BFLOAT16, INT8)
multiply_floats = _multiplier(FLOAT32)
