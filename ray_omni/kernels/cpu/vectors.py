"""Vectors of 16 floats, and raw pointers, for Numba.

They are LLVM's generic vectors: one register with AVX-512, two with AVX2 and four with NEON. Nothing here lets the
compiler reorder a sum, so a result never depends on where in a batch or a loop it was computed.

A function under `@instruction` runs at compile time and writes LLVM IR. Its first argument, `b`, is the IR builder.
A kernel calls it without that argument, as in `load(x, 3)`.
"""

import operator
from collections.abc import Callable, Sequence
from itertools import product
from typing import Annotated, Any

import torch
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

LANES = 16
F32 = ir.FloatType()
I32 = ir.IntType(32)
I64 = ir.IntType(64)
VECTOR = ir.VectorType(F32, LANES)
WORDS = ir.VectorType(I32, LANES)
FLOATS = types.CPointer(types.float32)
INT64S = types.CPointer(types.int64)

#: The pointers that a kernel can take, each with the type of tensor that may be passed for it.
Floats = Annotated[Any, FLOATS, torch.float32]
Int32s = Annotated[Any, types.CPointer(types.int32), torch.int32]
Int64s = Annotated[Any, INT64S, torch.int64]
Bfloats = Annotated[Any, types.CPointer(types.uint16), torch.bfloat16]
Vector = Any

#: For functions that kernels call. Division by zero gives infinity, as in torch.
helper: Callable[[Any], Any] = njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)


class _VectorType(types.Type):
    pass


_vector = _VectorType("float32x16")
_int = types.int64
_float = types.float32
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, VECTOR))


def instruction(result: Any, *parameters: Any, name: Any = None) -> Callable[[Callable[..., Any]], Any]:
    """Make a function that writes IR callable from Numba code, with these result and parameter types.

    A parameter of None takes any type. A result of None has the type of the first argument.
    `name` is what Numba code calls in the function's place, such as an operator.
    """

    def define(emit: Callable[..., Any]) -> Any:
        class Typing(AbstractTemplate):
            key = name or emit

            def generic(self, given: Any, named: Any) -> Any:
                wanted = [wants or has for wants, has in zip(parameters, given, strict=True)]
                if [kind == _vector for kind in wanted] == [kind == _vector for kind in given]:
                    return (result or wanted[0])(*wanted)
                return None

        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return emit(builder, *values) or context.get_dummy_value()

        infer_global(Typing.key, types.Function(Typing))
        lower_builtin(Typing.key, *(kind or types.Any for kind in parameters))(lower)
        return emit

    return define


def call(b: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Call a function of LLVM or of the C library."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return b.call(cgutils.get_or_insert_function(b.module, kind, name), arguments)


# Pointers.


@instruction(None, None, _int)
def at(b: Any, pointer: Any, index: Any) -> Any:
    """The pointer to an element, which in C is `pointer + index`."""
    return b.gep(pointer, [index])


@instruction(_int, None)
def address(b: Any, pointer: Any) -> Any:
    return b.ptrtoint(pointer, I64)


@instruction(FLOATS, _int)
def floats_at(b: Any, place: Any) -> Any:
    return b.inttoptr(place, F32.as_pointer())


@instruction(INT64S, _int)
def ints_at(b: Any, place: Any) -> Any:
    return b.inttoptr(place, I64.as_pointer())


def stack_of(floats: int) -> Any:
    """An instruction that gives the address of this much memory, which lasts until its caller returns."""

    def allocate(b: Any) -> Any:
        # Numba's own helper would fill it with zeros on every call.
        with b.goto_entry_block():
            return b.ptrtoint(b.alloca(ir.ArrayType(VECTOR, floats // LANES)), I64)

    return instruction(_int)(allocate)


STACK_FLOATS = 512
stack = stack_of(STACK_FLOATS)
malloc = types.ExternalFunction("malloc", _int(_int))
free = types.ExternalFunction("free", types.void(_int))


@instruction(_float, types.uint32)
def float_from_bits(b: Any, bits: Any) -> Any:
    return b.bitcast(bits, F32)


# Loads and stores.


def spread(b: Any, value: Any) -> Any:
    """A vector with the value in every lane."""
    blank = ir.VectorType(value.type, LANES)(ir.Undefined)
    return b.shuffle_vector(b.insert_element(blank, value, I32(0)), blank, WORDS(None))


def _lanes_below(b: Any, count: Any) -> Any:
    """A mask of the first `count` lanes."""
    count = call(b, "llvm.smin.i64", I64, call(b, "llvm.smax.i64", I64, count, I64(0)), I64(LANES))
    return b.icmp_signed("<", WORDS(list(range(LANES))), spread(b, b.trunc(count, I32)))


def lanes(b: Any, vector: Any, indices: Sequence[int], other: Any = None) -> Any:
    """Pick lanes by number. The numbers go on from `vector` into `other`."""
    return b.shuffle_vector(vector, other or vector, ir.VectorType(I32, len(indices))(list(indices)))


@instruction(_vector, _float)
def splat(b: Any, value: Any) -> Any:
    return spread(b, value)


@instruction(_vector, FLOATS, _int)
def load(b: Any, pointer: Any, index: Any) -> Any:
    return b.load(b.bitcast(b.gep(pointer, [index]), VECTOR.as_pointer()), align=4)


@instruction(types.void, FLOATS, _int, _vector)
def store(b: Any, pointer: Any, index: Any, vector: Any) -> None:
    b.store(vector, b.bitcast(b.gep(pointer, [index]), vector.type.as_pointer()), align=4)


@instruction(_vector, FLOATS, _int, _int)
def load_first(b: Any, pointer: Any, index: Any, count: Any) -> Any:
    """Reads at most `count` floats. The other lanes are zero."""
    source = b.bitcast(b.gep(pointer, [index]), VECTOR.as_pointer())
    return call(b, "llvm.masked.load.v16f32.p0", VECTOR, source, I32(4), _lanes_below(b, count), VECTOR(None))


@instruction(types.void, FLOATS, _int, _vector, _int)
def store_first(b: Any, pointer: Any, index: Any, vector: Any, count: Any) -> None:
    """Writes at most `count` floats. Masked stores are slow on AMD, so the usual counts avoid them."""
    other = b.append_basic_block()
    end = b.append_basic_block()
    switch = b.switch(call(b, "llvm.smin.i64", I64, count, I64(LANES)), other)
    for size in (16, 8, 4, 2, 1):
        switch.add_case(I64(size), case := b.append_basic_block())
        b.position_at_end(case)
        store(b, pointer, index, lanes(b, vector, range(size)))
        b.branch(end)
    b.position_at_end(other)
    target = b.bitcast(b.gep(pointer, [index]), VECTOR.as_pointer())
    call(b, "llvm.masked.store.v16f32.p0", ir.VoidType(), vector, target, I32(4), _lanes_below(b, count))
    b.branch(end)
    b.position_at_end(end)


# Arithmetic.


def _arithmetic(name: str) -> Callable[..., Any]:
    return lambda b, *sides: getattr(b, name)(*(x if x.type == VECTOR else spread(b, x) for x in sides))


_OPERATORS = {operator.add: "fadd", operator.sub: "fsub", operator.mul: "fmul", operator.truediv: "fdiv"}
for _operator, _sides in product(_OPERATORS, [(_vector, _vector), (_vector, _float)]):
    instruction(_vector, *_sides, name=_operator)(_arithmetic(_OPERATORS[_operator]))


@instruction(_vector, _vector, _vector, _vector)
def fma(b: Any, x: Any, y: Any, z: Any) -> Any:
    return call(b, "llvm.fmuladd.v16f32", VECTOR, x, y, z)


@instruction(_vector, _vector, _vector)
def maximum(b: Any, x: Any, y: Any) -> Any:
    """The larger in each lane. Where either is NaN, the result is `y`."""
    return b.select(b.fcmp_ordered(">", x, y), x, y)


@instruction(_vector, _vector, _vector)
def minimum(b: Any, x: Any, y: Any) -> Any:
    return b.select(b.fcmp_ordered("<", x, y), x, y)


@instruction(_vector, _vector, _int, _int, _float)
def between(b: Any, vector: Any, first: Any, end: Any, elsewhere: Any) -> Any:
    """The lanes from `first` up to `end`, and `elsewhere` in the others."""
    return b.select(b.and_(_lanes_below(b, end), b.not_(_lanes_below(b, first))), vector, spread(b, elsewhere))


def _fold(b: Any, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
    """Reduce the lanes to one value, by combining the two halves again and again."""
    for half in (8, 4, 2, 1):
        vector = combine(lanes(b, vector, range(half)), lanes(b, vector, range(half, 2 * half)))
    return b.extract_element(vector, I32(0))


@instruction(_float, _vector)
def total(b: Any, vector: Any) -> Any:
    return _fold(b, vector, b.fadd)


@instruction(_float, _vector)
def largest(b: Any, vector: Any) -> Any:
    return _fold(b, vector, lambda x, y: maximum(b, x, y))


@instruction(_vector, _vector)
def _power_of_two(b: Any, rounded: Any) -> Any:
    """2^n, for a whole n that has `ROUNDER` added."""
    return b.bitcast(b.shl(b.add(b.bitcast(rounded, WORDS), WORDS([127] * LANES)), WORDS([23] * LANES)), VECTOR)


#: Adding this to a float32 rounds it to a whole number, and leaves that number in the sum's lowest bits.
ROUNDER = 1.5 * 2**23


@helper
def exp(x: Vector) -> Vector:
    """e^x, within two units in the last place. It stops at e^-60, since products with anything smaller run slowly."""
    x = minimum(splat(88), maximum(splat(-60), x))
    rounded = fma(x, splat(1.4426950408889634), splat(ROUNDER))
    whole = rounded - ROUNDER
    # ln 2 in two parts, the first of which multiplies exactly.
    x = fma(whole, splat(-1.4286068203094173e-06), fma(whole, splat(-0.693145751953125), x))
    series = splat(1 / 5040)
    for coefficient in (1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = fma(series, x, splat(coefficient))
    return series * _power_of_two(rounded)


@helper
def silu(x: Vector) -> Vector:
    return x / (exp(x * -1) + 1)


@helper
def sin_squared(x: Vector) -> Vector:
    whole = fma(x, splat(0.3183098861837907), splat(ROUNDER)) - ROUNDER
    # Its period, pi, in two parts. What is left is within a quarter turn, and the series is of (1 - cos 2x) / 2.
    x = fma(whole, splat(-9.676535897932795e-4), fma(whole, splat(-3.140625), x))
    square = x * x
    series = splat(-1 / 638512875)
    for coefficient in (4 / 42567525, -2 / 467775, 2 / 14175, -1 / 315, 2 / 45, -1 / 3, 1.0):
        series = fma(series, square, splat(coefficient))
    return series * square
