"""Integer dot products, in the instructions that a CPU has for them.

Each of 16 lanes takes 32 bits of weights and 32 bits of inputs, multiplies them piece by piece, and adds the products
to its sum. The sums are exact, so every CPU gives the same ones.

These functions write LLVM's code. In each, `b` is llvmlite's builder.
"""

from typing import Any

from llvmlite import ir

from ray_omni.kernels.cpu.vectors import I32, LANES, WORDS, call, lanes, spread

I8 = ir.IntType(8)
I16 = ir.IntType(16)
BYTES = ir.VectorType(I8, 4 * LANES)
SHORTS = ir.VectorType(I16, 2 * LANES)


def _by_register(b: Any, name: str, result: Any, registers: int, *operands: Any) -> Any:
    """Call an instruction on each register of the operands, and join what it gives into a `result`."""
    kind = ir.VectorType(result.element, result.count // registers)
    pieces = []
    for register in range(registers):
        sizes = [operand.type.count // registers for operand in operands]
        spans = [range(register * size, (register + 1) * size) for size in sizes]
        pieces.append(call(b, name, kind, *map(lambda operand, span: lanes(b, operand, span), operands, spans)))
    while len(pieces) > 1:
        both = range(2 * pieces[0].type.count)
        pieces = [lanes(b, low, both, high) for low, high in zip(pieces[::2], pieces[1::2], strict=True)]
    return pieces[0]


class Dots:
    """Plain arithmetic, for any CPU. This is the specification of the others."""

    def start_bytes(self, b: Any, half: Any) -> Any:
        """Sums for `add_bytes`, which start at twice this int16."""
        return spread(b, b.shl(b.sext(half, I32), I32(1)))

    def add_bytes(self, b: Any, sums: Any, weights: Any, inputs: Any) -> Any:
        """Add four products to each lane. Weights go from 0 to 15, and the sums take at most eight such steps."""
        return self._add_products(b, sums, weights, inputs)

    def finish_bytes(self, b: Any, sums: Any) -> Any:
        """The sums of `add_bytes`, as int32."""
        return sums

    def add_shorts(self, b: Any, sums: Any, weights: Any, inputs: Any) -> Any:
        """Add two products of int16 to each lane of int32."""
        return self._add_products(b, sums, weights, inputs)

    def _add_products(self, b: Any, sums: Any, weights: Any, inputs: Any) -> Any:
        count = weights.type.count
        per_lane = count // LANES
        for first in range(per_lane):
            factors = (b.sext(lanes(b, side, range(first, count, per_lane)), WORDS) for side in (weights, inputs))
            sums = b.add(sums, b.mul(*factors))
        return sums


class ArmDots(Dots):
    def add_bytes(self, b: Any, sums: Any, weights: Any, inputs: Any) -> Any:
        return _by_register(b, "llvm.aarch64.neon.sdot.v4i32.v16i8", WORDS, 4, sums, weights, inputs)


class AvxDots(Dots):
    """AVX2 and AVX-512 add products of bytes in pairs. So each lane keeps two 16-bit sums until the end."""

    def __init__(self, bits: int) -> None:
        self._registers = 512 // bits
        self._byte_pairs = "llvm.x86.avx512.pmaddubs.w.512" if bits == 512 else "llvm.x86.avx2.pmadd.ub.sw"
        self._short_pairs = "llvm.x86.avx512.pmaddw.d.512" if bits == 512 else "llvm.x86.avx2.pmadd.wd"

    def start_bytes(self, b: Any, half: Any) -> Any:
        return lanes(b, spread(b, half), [0] * SHORTS.count)

    def add_bytes(self, b: Any, sums: Any, weights: Any, inputs: Any) -> Any:
        return b.add(sums, _by_register(b, self._byte_pairs, SHORTS, self._registers, weights, inputs))

    def finish_bytes(self, b: Any, sums: Any) -> Any:
        return _by_register(b, self._short_pairs, WORDS, self._registers, sums, SHORTS([1] * SHORTS.count))

    def add_shorts(self, b: Any, sums: Any, weights: Any, inputs: Any) -> Any:
        return b.add(sums, _by_register(b, self._short_pairs, WORDS, self._registers, weights, inputs))


class VnniDots(Dots):
    def __init__(self, bits: int) -> None:
        self._bits = bits

    def add_bytes(self, b: Any, sums: Any, weights: Any, inputs: Any) -> Any:
        return self._accumulate(b, "vpdpbusd", sums, weights, inputs)

    def add_shorts(self, b: Any, sums: Any, weights: Any, inputs: Any) -> Any:
        return self._accumulate(b, "vpdpwssd", sums, weights, inputs)

    def _accumulate(self, b: Any, instruction: str, *operands: Any) -> Any:
        name = f"llvm.x86.avx512.{instruction}.{self._bits}"
        return _by_register(b, name, WORDS, 512 // self._bits, *(b.bitcast(operand, WORDS) for operand in operands))


#: By the feature of the CPU that each needs, with the fastest first.
BY_FEATURE = {
    "+avx512vnni": VnniDots(512),
    "+avx512bw": AvxDots(512),
    "+avxvnni": VnniDots(256),
    "+avx2": AvxDots(256),
    "+dotprod": ArmDots(),
}


def dots_for(features: str) -> Dots:
    """`features` is LLVM's list of what a CPU has, such as "+avx2,-avx512f"."""
    return next((dots for feature, dots in BY_FEATURE.items() if feature in features.split(",")), Dots())
