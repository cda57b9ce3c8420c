"""The Numba kernels against their torch versions, and what they refuse."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch

from ray_omni.kernels import load_kernels
from ray_omni.kernels.cpu import program
from ray_omni.kernels.operands import Batch, Draws, Experts, Mlp, Norm, Snake
from tests.support.kernel_cases import CASES, Maker, check

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def kernels():
    return load_kernels(CPU, torch.float32)


@pytest.mark.parametrize("name", CASES)
def test_each_kernel_matches_its_torch_version(kernels, name):
    for seed in range(100):
        check(name, kernels, seed)


@contextmanager
def threads(count):
    torch.set_num_threads(count)
    try:
        with mock.patch.object(program, "_WORTH_THREADS", 1):
            yield
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize("name", CASES)
def test_threads_change_no_bit_even_with_several_callers(kernels, name):
    def bits(seed):
        return [x.contiguous().view(torch.uint8).numpy().tobytes() for x in CASES[name](kernels, Maker(kernels, seed))]

    alone = list(map(bits, range(12)))
    with threads(3), ThreadPoolExecutor(2, initializer=torch.set_num_threads, initargs=(3,)) as callers:
        assert list(callers.map(bits, range(12))) == alone


def test_large_work_is_shared_between_threads(kernels, monkeypatch):
    submit, layer = mock.Mock(wraps=program._helpers.submit), kernels.pack(torch.ones(512, 512))
    monkeypatch.setattr(program._helpers, "submit", submit)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert kernels.linear(torch.ones(1, 512), layer).eq(512).all() and submit.call_count == 0
    assert kernels.linear(torch.ones(200, 512), layer).eq(512).all() and submit.call_count == 2


def test_the_functions_are_accurate_over_their_whole_range(kernels):
    x = torch.linspace(-90, 90, 16 * 4000).view(-1, 16)
    silu = kernels.linear(x, kernels.pack(torch.eye(16)), silu=True)
    torch.testing.assert_close(silu, torch.nn.functional.silu(x.double()).float(), rtol=4e-7, atol=1e-30)
    # A gain this large leaves the sine alone to be seen.
    waves = kernels.snake(x[None], Snake(torch.full((16,), 32.0), torch.full((16,), 2.0**40)))[0] / 2**40
    torch.testing.assert_close(waves, (32 * x.double()).sin().square().float(), rtol=0, atol=5e-7)


def _cache(blocks=2):
    return torch.zeros(blocks, 2, 1, 16, 8)


def _int32(*values):
    return torch.tensor(values, dtype=torch.int32)


def _attend(kernels, table=(0, 1), length=20, starts=(0, 2), longest=2, query=(2, 1, 8)):
    batch = Batch(_int32(table), _int32(length), _int32(*starts), _int32(), longest)
    return kernels.paged_attention(torch.ones(query), _cache(), batch, 1.0)


def _store(kernels, slots=(0,), rotation=(1, 2, 4), heads=3):
    return kernels.rotate_and_store(torch.ones(1, heads, 8), torch.ones(rotation), None, _cache(), _int32(*slots))


def _sample(kernels, top_k=1, row=0, temperature=1.0, history=(1, 4), out=1):
    draws = Draws(torch.tensor([[temperature, 1, 1, 0, 0]]), torch.tensor([[top_k, 0, row]]))
    return kernels.sample(torch.ones(1, 4), draws, torch.zeros(history).int(), torch.zeros(out).long())


def _experts(kernels, stacked=2, routed=2, top_k=1, width=4):
    mlp = Mlp(kernels.pack(torch.ones(stacked, 6, 4), gated=True), kernels.pack(torch.ones(stacked, 4, 3)))
    layer = Experts(kernels.pack(torch.ones(2, 4)), mlp, routed, 0, top_k, True)
    return kernels.experts(torch.full((3, 4), torch.nan), layer, torch.ones(3, width))


def _linear(kernels, x=None, add_to=None):
    return kernels.linear(torch.ones(2, 4) if x is None else x, kernels.pack(torch.ones(3, 4)), add_to)


def _convolve(kernels, shape=(1, 5, 2)):
    return kernels.convolution(torch.ones(shape), kernels.pack_convolution(torch.ones(3, 3, 2), None, 2))


def _convolve_long(kernels, shape=(1, 5, 16), add_to=None):
    conv = kernels.pack_convolution(torch.ones(16, 3, 16), None, 2, takes_long_signals=True)
    return kernels.convolution(torch.ones(shape), conv, add_to)


def _norm_over_time(kernels, shape=(2, 4), bias=4):
    return kernels.instance_norm(torch.ones(shape), Norm(torch.ones(4), 0.1, torch.ones(bias)))


def _embed(kernels, ids=(2,)):
    return kernels.embed(torch.ones(3, 4), torch.tensor(ids))


def _norm(kernels, width=4):
    return kernels.rms_norm(torch.ones(2, 4), Norm(torch.ones(width), 0.1))


def _snake(kernels, channels=2, filters=(2, 12)):
    return kernels.smooth_snake(torch.ones(1, 4, channels), Snake(torch.ones(2), torch.ones(2)), torch.ones(filters))


FAULTS = {
    _embed: [{"ids": (3,)}, {"ids": (-1,)}, {"ids": (2**40,)}, {"ids": (1.0,)}],
    _linear: [
        *({"x": x} for x in (torch.ones(2, 5), torch.ones(4, 2).T, torch.ones(2, 4).half())),
        *({"x": torch.ones(2, 4, device="meta")}, {"add_to": torch.ones(1, 3)}),
    ],
    _convolve: [{"shape": (1, 3, 2)}, {"shape": (1, 5, 3)}],
    _convolve_long: [{"shape": (1, 3, 16)}, {"shape": (1, 5, 32)}, {"add_to": torch.ones(1, 2, 16)}],
    _norm_over_time: [{"shape": (0, 4)}, {"shape": (2, 5)}, {"bias": 3}],
    _norm: [{"width": 3}],
    _store: [{"slots": (32,)}, {"slots": (-1,)}, {"slots": ()}, {"rotation": (1, 2, 3)}, {"heads": 2}],
    _attend: [
        *({"table": (0, 2)}, {"table": (-1, 0)}, {"length": 33}, {"length": 1}, {"query": (2, 1, 4)}),
        *({"starts": (0, 3)}, {"starts": (-1, 1)}, {"starts": (0,)}),
    ],
    _experts: [{"stacked": 1}, {"routed": 3, "stacked": 3}, {"top_k": 3}, {"width": 3}],
    _sample: [{"top_k": 0}, {"row": 1}, {"temperature": 0.0}, {"history": (1, 3)}, {"out": 0}],
    _snake: [{"channels": 3}, {"filters": (2, 6)}],
}


@pytest.mark.parametrize("count", [1, 2], ids=["alone", "in a team"])
@pytest.mark.parametrize("call", FAULTS)
def test_a_wrong_shape_type_or_index_is_refused(kernels, call, count):
    with threads(count):
        for fault in FAULTS[call]:
            with pytest.raises((ValueError, IndexError)):
                call(kernels, **fault)
            call(kernels)


def test_a_replay_checks_the_indices_that_it_is_given(kernels):
    ids, table = torch.tensor([0]), torch.arange(6.0).view(3, 2)
    replay = program.record(lambda ids: (kernels.copy(kernels.embed(table, ids)),), (ids,))
    ids[0] = 3
    with pytest.raises(IndexError):
        replay()
    ids[0] = 2
    assert replay()[0].tolist() == [[4, 5]]


@pytest.mark.slow
def test_what_is_compiled_is_cached_outside_the_package_and_follows_its_source(tmp_path):
    package = shutil.copytree(Path(program.__file__).parents[2], tmp_path / "ray_omni")
    before = set(package.rglob("*"))

    def is_loaded_from(cache):
        # One small kernel, since the package's own take half a minute.
        code = """
import sys, types
package = sys.modules["ray_omni.kernels.cpu"] = types.ModuleType("ray_omni.kernels.cpu")
package.__path__ = ["ray_omni/kernels/cpu"]
from ray_omni.kernels.cpu.compiler import kernel
def is_odd(task: int) -> bool:
    return task % 2
function = kernel(is_odd).function
assert [function.ctypes(task, None) for task in (2, 3)] == [0, 1]
print(function.cache_hits)
"""
        variables = os.environ | {"XDG_CACHE_HOME": str(cache), "NUMBA_CACHE_DIR": ""}
        return int(subprocess.check_output([sys.executable, "-B", "-c", code], cwd=tmp_path, env=variables))

    assert [is_loaded_from(tmp_path / "cache") for _ in range(2)] == [0, 1]
    assert set(package.rglob("*")) == before
    with (package / "kernels/cpu/vectors.py").open("a") as file:
        file.write("# A change to code that kernels only call.\n")
    assert not is_loaded_from(tmp_path / "cache")
    assert not is_loaded_from(package / "py.typed"), "with nowhere to write, it must still run"
