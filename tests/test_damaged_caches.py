"""A cache file that a power cut or a full disk has damaged is rebuilt, with nothing printed."""

import errno
from unittest import mock

import numba
import numpy as np
import onnx
import pytest
from numba.core.caching import IndexDataCacheFile

from ray_omni.kernels.cpu import compiler
from ray_omni.loading.onnx import load_onnxruntime
from ray_omni.models.piper.optimised import optimised

DAMAGE = {
    "empty": lambda data: b"",
    "half": lambda data: data[: len(data) // 2],
    "last byte": lambda data: data[:-1],
    "zeros": lambda data: data[: len(data) // 2].ljust(len(data), b"\0"),
}


def double(number):
    return 2 * number


def compile_double():
    compiled = compiler.compile_function(double, numba.int64(numba.int64))
    assert compiled.ctypes(21) == 42
    return compiled


@pytest.fixture
def kernel_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(compiler, "cache_folder", lambda: tmp_path)
    return tmp_path


@pytest.mark.parametrize("suffix", [".nbi", ".nbc"], ids=["index", "data"])
def test_a_kernel_is_compiled_again_and_cached(kernel_cache, capfd, suffix):
    compile_double()
    (file,) = kernel_cache.rglob(f"*{suffix}")
    neighbour = file.with_name(file.name.replace("double", "double_too"))
    neighbour.touch()
    for damage in DAMAGE.values():
        file.write_bytes(damage(file.read_bytes()))
        assert compile_double().cache_hits == 0
        assert compile_double().cache_hits == 1
    assert neighbour.exists()
    assert capfd.readouterr() == ("", "")


def test_a_kernel_runs_on_a_full_disk(kernel_cache):
    with mock.patch.object(IndexDataCacheFile, "_save_data", side_effect=OSError(errno.ENOSPC, "No space left")):
        compile_double()


def test_a_kernel_that_cannot_compile_still_says_why(kernel_cache):
    with pytest.raises(numba.TypingError):
        compiler.compile_function(double, numba.int64(numba.types.voidptr))


@pytest.mark.parametrize("suffix", [".onnx", ".crc32"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_voices_graph_is_made_again_and_cached(tmp_path, monkeypatch, capfd, suffix, damage):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    runtime = load_onnxruntime()
    text = (
        '<ir_version: 8, opset_import: ["": 17]> g (float[2] x) => (float[2] y) <float[2] w = {3, 5}> {y = Mul(x, w)}'
    )
    cut = mock.Mock(return_value=onnx.parser.parse_model(text).SerializeToString())
    source = tmp_path / "voice"
    source.touch()

    def run():
        with optimised(runtime, source, "talker", cut) as path:
            session = runtime.InferenceSession(path, providers=["CPUExecutionProvider"])
        return session.run(None, {"x": np.ones(2, np.float32)})[0].tolist()

    run()
    (file,) = tmp_path.rglob(f"*{suffix}")
    file.write_bytes(DAMAGE[damage](file.read_bytes()))
    assert run() == run() == [3, 5]
    assert cut.call_count == 2
    assert capfd.readouterr() == ("", "")
