"""Keeps optimised ONNX graphs on disk, since cutting and optimising one is most of a Piper replica's start."""

import hashlib
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ray_omni.common.cache import cache_path


@contextmanager
def optimised(runtime: Any, source: Path, part: str, cut: Callable[[], bytes]) -> Iterator[Path]:
    """A file with the graph that `cut` makes of `source`. It is temporary if the cache cannot be written."""
    kept = _cache_path(runtime, source, part)
    if _is_intact(kept):
        yield kept
        return
    try:
        kept.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=kept.parent)
        can_keep = True
    except OSError:
        scratch = tempfile.TemporaryDirectory()
        can_keep = False
    with scratch as folder:
        made = Path(folder, kept.name)
        _optimise(runtime, cut(), made)
        if can_keep:
            _checksum_path(made).write_bytes(_checksum(made))
            _checksum_path(made).replace(_checksum_path(kept))
            made = made.replace(kept)
        yield made


def _cache_path(runtime: Any, source: Path, part: str) -> Path:
    stat = source.stat()
    key = repr((str(source.resolve()), stat.st_size, stat.st_mtime_ns, part, runtime.__version__)).encode()
    # A change to the code that cuts the graph makes a new file too.
    cutter = Path(__file__).with_name("halves.py")
    digest = hashlib.blake2b(key + cutter.read_bytes(), digest_size=8).hexdigest()
    return cache_path("voices", f"{digest}.onnx")


def _optimise(runtime: Any, graph: bytes, path: Path) -> None:
    options = runtime.SessionOptions()
    # The levels above depend on the processor, and nodes may share the cache.
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(path)
    options.intra_op_num_threads = 1
    runtime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])


def _is_intact(path: Path) -> bool:
    """A power cut or an interrupted copy can leave a file cut short, or with zeros in place of some weights."""
    try:
        return _checksum(path) == _checksum_path(path).read_bytes()
    except OSError:
        return False


def _checksum(path: Path) -> bytes:
    return f"{zlib.crc32(path.read_bytes()):08x}".encode()


def _checksum_path(path: Path) -> Path:
    return path.with_suffix(".crc32")
