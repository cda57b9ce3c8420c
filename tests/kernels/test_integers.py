"""Quantised layers: how weights are rounded, and their integer products on each kind of CPU."""

import ctypes

import gguf
import llvmlite.binding as llvm
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from llvmlite import ir
from numba.core import codegen

from ray_omni.kernels import Kernels, load_kernels
from ray_omni.kernels.cpu import dot
from ray_omni.kernels.cpu.vectors import I32, WORDS
from ray_omni.kernels.operands import Experts, Mlp
from ray_omni.kernels.rounding import format_of, restore_weights, round_weights
from tests.support.kernel_cases import TOLERANCES, Maker

CPU = torch.device("cpu")
REFERENCE = Kernels(CPU, torch.float32)
both_formats = pytest.mark.parametrize("quantization", ["int8", "int4"])


@pytest.fixture(scope="module")
def kernels():
    return load_kernels(CPU, torch.float32)


def error_of(rounded, weight, importance=1):
    return float(((rounded - weight).square() * importance).sum() / (weight.square() * importance).sum())


def test_int4_is_as_small_as_q4_0_and_closer_to_the_weights():
    torch.manual_seed(0)
    weight = torch.randn(256, 512)
    importance = torch.randn(512).mul(2).exp()
    q4_0 = gguf.quantize(weight.numpy(), gguf.GGMLQuantizationType.Q4_0)
    theirs = torch.from_numpy(gguf.dequantize(q4_0, gguf.GGMLQuantizationType.Q4_0))
    ours = round_weights(weight, "int4")
    assert ours.nbytes == q4_0.nbytes
    assert error_of(restore_weights(ours), weight) < 0.93 * error_of(theirs, weight)
    informed = restore_weights(round_weights(weight, "int4", importance))
    assert error_of(informed, weight, importance) < 0.6 * error_of(theirs, weight, importance)


@both_formats
@pytest.mark.parametrize("size", [0, 1e-12, 1, 1e12])
def test_weights_of_any_size_are_kept(quantization, size):
    weight = torch.linspace(-1, 1, 128).view(2, 64) * size
    restored = restore_weights(round_weights(weight, quantization))
    assert (restored - weight).abs().max() <= size / {"int8": 250, "int4": 8}[quantization]


def test_a_layer_that_the_groups_do_not_fit_takes_int8():
    assert format_of(round_weights(torch.randn(4, 48), "int4")) == "int8"


@both_formats
def test_a_product_matches_its_torch_version_and_has_the_same_bits_in_any_batch(kernels, quantization):
    for seed in range(40):
        make = Maker(kernels, seed)
        rows, inputs, outputs = make.size(200), 32 * make.size(20), make.size(150)
        weight, bias, gain = make.floats(outputs, inputs), make.floats(outputs), make.floats(outputs)
        x = make.floats(rows, inputs) * make.floats(inputs).mul(2).exp()
        ours, theirs = (own.pack(weight, bias, gain=gain, quantization=quantization) for own in (kernels, REFERENCE))
        y, expected = kernels.linear(x, ours), REFERENCE.linear(x, theirs)
        assert ours.quantization == quantization
        torch.testing.assert_close(y, expected, rtol=0, atol=TOLERANCES[torch.float32] * float(expected.abs().max()))
        assert torch.equal(y, torch.cat([kernels.linear(part, ours) for part in x.split(make.size(7))]))


@both_formats
@pytest.mark.parametrize("signs", [(1, 1), (1, -1), (-1, 1)], ids=str)
def test_the_largest_sums_do_not_overflow(kernels, quantization, signs):
    x = torch.full((1, 4096), float(signs[0]))
    weight = torch.full((16, 4096), float(signs[1]))
    # With one larger weight of the other sign in each group, the rest are the highest whole number.
    weight[8:, ::32] *= -8 / 7
    expected = (x.double() @ restore_weights(round_weights(weight, quantization)).T.double()).float()
    torch.testing.assert_close(
        kernels.linear(x, kernels.pack(weight, quantization=quantization)), expected, rtol=1e-5, atol=0
    )


@both_formats
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_an_input_that_is_not_finite_spoils_its_own_row_alone(kernels, quantization, poison):
    x = torch.ones(3, 64)
    x[1, 37] = poison
    x[2] = 0
    y = kernels.linear(x, kernels.pack(torch.ones(16, 64), quantization=quantization))
    assert y.isfinite().all(1).tolist() == [True, False, True] and not y[2].any()


def test_int4_experts_compute_what_their_layers_do_alone(kernels):
    torch.manual_seed(0)
    gate_ups, downs, x = torch.randn(3, 128, 96), torch.randn(3, 96, 64), torch.randn(9, 96)
    router = torch.randn(3, 96)

    def mlp(gate_up, down):
        return Mlp(kernels.pack(gate_up, gated=True, quantization="int4"), kernels.pack(down, quantization="int4"))

    mixed = kernels.experts(x, Experts(kernels.pack(router), mlp(gate_ups, downs), 3, 0, 1, True), torch.zeros(9, 96))
    for row, expert, result in zip(x, F.linear(x, router).argmax(1), mixed, strict=True):
        alone = mlp(gate_ups[expert], downs[expert])
        assert torch.equal(result, kernels.linear(kernels.linear(row[None], alone.gate_up), alone.down)[0])


def dot_module(dots, triple):
    """`run(weights, inputs, half, out)` takes eight steps of bytes, and then eight of int16 from the same memory."""
    module = ir.Module()
    module.triple = triple
    kind = ir.FunctionType(ir.VoidType(), [dot.BYTES.as_pointer(), dot.BYTES.as_pointer(), dot.I16, WORDS.as_pointer()])
    function = ir.Function(module, kind, "run")
    b = ir.IRBuilder(function.append_basic_block())
    weights, inputs, half, out = function.args
    of_bytes, of_shorts = dots.start_bytes(b, half), WORDS(None)
    for step in range(8):
        pair = [b.load(b.gep(pointer, [I32(step)]), align=1) for pointer in (weights, inputs)]
        of_bytes = dots.add_bytes(b, of_bytes, *pair)
        of_shorts = dots.add_shorts(b, of_shorts, *(b.bitcast(side, dot.SHORTS) for side in pair))
    b.store(dots.finish_bytes(b, of_bytes), out, align=1)
    b.store(of_shorts, b.gep(out, [I32(1)]), align=1)
    b.ret_void()
    parsed = llvm.parse_assembly(str(module))
    parsed.verify()
    return parsed


HOST_FEATURES = codegen.get_host_cpu_features()


@pytest.mark.parametrize("feature", ["", *(name for name in dot.BY_FEATURE if name in HOST_FEATURES.split(","))])
def test_every_way_that_this_cpu_can_run_gives_the_exact_sums(kernels, feature):
    machine = llvm.Target.from_default_triple().create_target_machine(features=HOST_FEATURES)
    engine = llvm.create_mcjit_compiler(dot_module(dot.dots_for(feature), llvm.get_process_triple()), machine)
    engine.finalize_object()
    pointer = ctypes.c_void_p
    run = ctypes.CFUNCTYPE(None, pointer, pointer, ctypes.c_int16, pointer)(engine.get_function_address("run"))
    random = np.random.default_rng(0)
    weights = random.integers(0, 16, (8, 16, 4), np.int8)
    inputs = random.integers(-127, 128, (8, 16, 4), np.int8)
    out = np.zeros((2, 16), np.int32)
    run(weights.ctypes.data, inputs.ctypes.data, -321, out.ctypes.data)
    assert out[0].tolist() == ((weights.astype(int) * inputs).sum((0, 2)) - 642).tolist()
    assert out[1].tolist() == (weights.view(np.int16).astype(int) * inputs.view(np.int16)).sum((0, 2)).tolist()


@pytest.mark.parametrize(
    ("architecture", "feature", "instructions"),
    [
        ("x86_64", "+avx512vnni", ["vpdpbusd", "vpdpwssd", "zmm"]),
        ("x86_64", "+avx512bw", ["vpmaddubsw", "vpmaddwd", "zmm"]),
        ("x86_64", "+avxvnni", ["vpdpbusd", "vpdpwssd", "ymm"]),
        ("x86_64", "+avx2", ["vpmaddubsw", "vpmaddwd", "ymm"]),
        ("aarch64", "+dotprod", ["sdot", "smlal"]),
    ],
)
def test_each_cpu_gets_its_own_instructions(architecture, feature, instructions):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    triple = f"{architecture}-unknown-linux-gnu"
    machine = llvm.Target.from_triple(triple).create_target_machine(features=feature)
    assembly = machine.emit_assembly(dot_module(dot.dots_for(feature), triple))
    assert [name for name in instructions if name in assembly] == instructions
