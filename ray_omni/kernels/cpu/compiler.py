"""Compiles a function into a kernel that any thread can run without Python, and keeps the result on disk."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any, get_args

import numba
from filelock import FileLock
from numba import types
from numba.extending import intrinsic

from ray_omni.common.cache import cache_path
from ray_omni.kernels.cpu.vectors import F32, I32, INT64S, Int64s

_BODIES: dict[str, Callable[..., bool]] = {}


class Kernel:
    """A function that any thread can run without Python. It is compiled, or loaded from the cache, when first needed.

    `body(task, ...)` does one of a launch's tasks, which may run in any order and at once.
    It returns False, and touches nothing, if an index that it reads from a tensor is out of range.
    """

    def __init__(self, body: Callable[..., bool]) -> None:
        self._name = f"{body.__module__.rpartition('.')[2]}_{body.__name__}"
        _BODIES[self._name] = body
        #: For each argument: `int`, `float`, or the type of tensor that it points into.
        self.kinds = tuple(get_args(kind)[2] if get_args(kind) else kind for kind in _annotations(body))

    @cached_property
    def function(self) -> Any:
        """A C function. It takes a task's number and the address of the arguments as int64s, and returns success."""
        name = self._name

        # Numba's cache tells closures apart by their contents, so this one holds a name rather than a function.
        def entry(task: int, arguments: Int64s) -> int:
            return _call_body(name, task, arguments)

        entry.__name__ = entry.__qualname__ = name
        return compile_function(entry, types.int64(types.int64, INT64S))

    def compile(self) -> None:
        _ = self.function


def kernel(body: Callable[..., bool]) -> Kernel:
    """A kernel that is compiled at import, so that no request waits for it."""
    made = Kernel(body)
    made.compile()
    return made


def compile_function(function: Callable[..., Any], signature: Any) -> Any:
    """Load the function from the cache, or compile it. A damaged cache file is rebuilt."""

    def build(cached: bool) -> Any:
        return numba.cfunc(signature, cache=cached, error_model="numpy")(function)

    folder = cache_folder()
    if folder is None:
        return build(cached=False)
    with _caching_in(folder):
        # Numba unpickles its files unchecked, so a damaged one may raise anything. A real error is raised again below.
        with suppress(Exception):
            return build(cached=True)
        # Numba names the index and the data files MODULE.FUNCTION-LINE.*
        for path in list(folder.rglob(f"*.{function.__name__}-*")):
            path.unlink(missing_ok=True)
        try:
            return build(cached=True)
        except OSError:  # The disk is full.
            return build(cached=False)


def _annotations(body: Callable[..., bool]) -> list[Any]:
    """The types of the body's parameters, without the task's number and the result."""
    return list(body.__annotations__.values())[1:-1]


@intrinsic(prefer_literal=True)
def _call_body(typing: Any, name: Any, task: Any, arguments: Any) -> Any:
    """Generate the code that unpacks each int64 of `arguments` into its type, and calls the named body."""
    body = _BODIES[name.literal_value]
    scalars = {int: types.int64, float: types.float32}
    kinds = [scalars.get(kind) or get_args(kind)[1] for kind in _annotations(body)]

    def emit(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        values = [given[1]]
        for index, kind in enumerate(kinds):
            word = builder.load(builder.gep(given[2], [I32(index)]))
            if kind == types.float32:
                word = builder.bitcast(builder.trunc(word, I32), F32)
            elif isinstance(kind, types.CPointer):
                word = builder.inttoptr(word, context.get_value_type(kind))
            values.append(word)
        return context.compile_internal(builder, body, types.int64(types.int64, *kinds), values)

    return types.int64(name, task, arguments), emit


@cache
def cache_folder() -> Path | None:
    """Where compiled kernels are kept, or None if that cannot be written.

    It is named after all the kernels' source, since Numba notices a change only in the file of the function it caches.
    """
    package = Path(__file__).parent
    files = [*sorted(package.glob("*.py")), package.parent / "operands.py", package.parent / "rounding.py"]
    source = b"".join(path.read_bytes() for path in files)
    version = hashlib.blake2b(source, digest_size=8).hexdigest()
    folder = cache_path("kernels", version, root=os.environ.get("NUMBA_CACHE_DIR"))
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        return folder
    return None


@contextmanager
def _caching_in(folder: Path) -> Iterator[None]:
    # Of replicas that start together, one compiles and the others load what it made.
    with FileLock(folder / "lock"):
        previous = numba.config.CACHE_DIR
        numba.config.CACHE_DIR = str(folder)
        try:
            yield
        finally:
            numba.config.CACHE_DIR = previous
