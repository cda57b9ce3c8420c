"""Keeps optimised ONNX graphs on disk, since cutting and optimising one is most of a Piper replica's start."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


@contextmanager
def optimised(runtime: Any, source: Path, part: str, cut: Callable[[], bytes]) -> Iterator[Path]:
    """A file with the graph that `cut` makes of `source`. It is temporary if the cache cannot be written."""
    stat, cutter = source.stat(), Path(__file__).with_name("voice.py")
    key = repr((str(source.resolve()), stat.st_size, stat.st_mtime_ns, part, runtime.__version__)).encode()
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "ray-omni", "voices")
    kept = folder / f"{hashlib.blake2b(key + cutter.read_bytes(), digest_size=8).hexdigest()}.onnx"
    if os.path.isfile(kept):
        yield kept
        return
    try:
        folder.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=folder)
    except OSError:
        scratch = tempfile.TemporaryDirectory()
    with scratch as name:
        options, made = runtime.SessionOptions(), Path(name, kept.name)
        # The levels above depend on the processor, and nodes may share the cache.
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath, options.intra_op_num_threads = str(made), 1
        runtime.InferenceSession(cut(), options, providers=["CPUExecutionProvider"])
        yield made.replace(kept) if made.parent.parent == folder else made
