"""Runs kernels on a team of threads: one launch at a time, or a whole recorded step in a single call.

Threads take tasks from a shared counter, so one that is late or has lost its core holds nobody up, and they sleep
between programs. Numba's own threading layers either spin or cannot be called from several Python threads.
"""

import math
import os
import struct
import threading
import weakref
from array import array
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types

from ray_omni.kernels.cpu.compiler import Kernel, compile_function
from ray_omni.kernels.cpu.vectors import I64, INT64S, Int64s, at, instruction, ints_at
from ray_omni.kernels.reference import Step

#: Less work than this, in multiplications, is over before another thread has woken up.
_WORTH_THREADS = 6_000_000
#: A launch's counters get a cache line of their own.
_LINE = 8
#: About 50 microseconds. A thread that is later than that has lost its core, and is given this one only if it is idle.
_SPINS = 100_000
_NAP_MICROSECONDS = 20

_yield_core = types.ExternalFunction("sched_yield", types.int32())
_sleep = types.ExternalFunction("usleep", types.int32(types.uint32))


@instruction(types.int64, INT64S)
def _increment(b: Any, counter: Any) -> Any:
    return b.atomic_rmw("add", counter, I64(1), "acq_rel")


@instruction(types.int64, INT64S)
def _read(b: Any, counter: Any) -> Any:
    return b.load_atomic(counter, "acquire", 8)


@instruction(types.int64, types.int64, types.int64, INT64S)
def _run_task(b: Any, function: Any, task: Any, arguments: Any) -> Any:
    return b.call(b.inttoptr(function, ir.FunctionType(I64, [I64, arguments.type]).as_pointer()), [task, arguments])


def _work(words: int, launches: int, shared: int, is_helper: int) -> int:
    """Run a program's launches in order, and return whether all their tasks succeeded.

    `words` is the address of the launches. Each is its kernel's address, its number of tasks, its number of arguments,
    and those. `shared` is the address of the counters by which threads share the tasks, or 0 for a single thread.
    """
    launch: Int64s = ints_at(words)
    failed: Int64s = ints_at(shared)
    for number in range(launches):
        tasks = launch[1]
        if not shared:
            for task in range(tasks):
                if not _run_task(launch[0], task, at(launch, 3)):
                    return 0
        else:
            taken = at(failed, _LINE * (number + 1))
            done = at(failed, _LINE * (number + 1) + 1)
            if is_helper:
                # Other processes get the core now, rather than in the middle of a task that the caller waits for.
                _yield_core()
            task = _increment(taken)
            while task < tasks:
                if not _read(failed) and not _run_task(launch[0], task, at(launch, 3)):
                    _increment(failed)
                _increment(done)
                task = _increment(taken)
            spins = 0
            while _read(done) < tasks:
                spins += 1
                if spins > _SPINS:
                    _sleep(_NAP_MICROSECONDS)
        launch = at(launch, 3 + launch[2])
    return not shared or not _read(failed)


_compiled_work = compile_function(_work, types.int64(*[types.int64] * 4))
_helpers = ThreadPoolExecutor(os.cpu_count(), "ray_omni-kernels")


class _Program:
    def __init__(self) -> None:
        self._words = array("q")
        self._launches = 0
        self._cost = 0

    def add(self, kernel: Kernel, tasks: int, cost: int, arguments: tuple[Any, ...]) -> None:
        words = [kernel.function.address, tasks, len(arguments)]
        for kind, value in zip(kernel.kinds, arguments, strict=True):
            if kind is float:
                value = int.from_bytes(struct.pack("<f", value), "little")
            elif value is None:
                value = 0
            elif kind is not int:
                if not (value.dtype is kind and value.is_cpu and value.is_contiguous()):
                    raise ValueError(f"Argument {len(words) - 3} of {kernel.function.__name__} is no plain {kind}.")
                value = value.data_ptr()
            words.append(value)
        self._words.extend(words)
        self._launches += 1
        self._cost += cost

    def run(self) -> None:
        helpers = min(torch.get_num_threads() - 1, self._cost // _WORTH_THREADS)
        counters = array("q", bytes(8 * _LINE * (self._launches + 1) if helpers else 0))
        for _ in range(helpers):
            _helpers.submit(self._join, counters, True)
        if not self._join(counters, False):
            raise IndexError("A kernel was given an index out of range, or found no memory.")

    def _join(self, counters: array, is_helper: bool) -> int:
        shared = counters.buffer_info()[0] if counters else 0
        return _compiled_work.ctypes(self._words.buffer_info()[0], self._launches, shared, is_helper)


class _ProgramRecorder(_Program):
    """Owns all that its launches point to. A buffer is used again once the step has dropped it, to stay in cache."""

    def __init__(self) -> None:
        super().__init__()
        self._buffers: dict[int, torch.Tensor] = {}
        self._spare: dict[int, list[torch.Tensor]] = defaultdict(list)
        self._borrowed: list[torch.Tensor] = []

    def add(self, kernel: Kernel, tasks: int, cost: int, arguments: tuple[Any, ...]) -> None:
        super().add(kernel, tasks, cost, arguments)
        tensors = (value for value in arguments if isinstance(value, torch.Tensor))
        self._borrowed += [tensor for tensor in tensors if tensor.untyped_storage().data_ptr() not in self._buffers]

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        buffer = self._spare[size].pop() if self._spare[size] else torch.zeros(size, dtype=torch.uint8)
        self._buffers[buffer.data_ptr()] = buffer
        loan: np.ndarray = buffer.numpy()
        weakref.finalize(loan, self._spare[size].append, buffer)
        return torch.from_numpy(loan).view(dtype).view(shape)


class _ThisThread(threading.local):
    recording: _ProgramRecorder | None = None


_thread = _ThisThread()


def launch(kernel: Kernel, tasks: int, cost: int, *arguments: Any) -> None:
    """`cost` is about how many multiplications it takes. The caller has checked the tensors' shapes."""
    launch_in_turn((kernel, tasks, cost, *arguments))


def launch_in_turn(*launches: tuple[Any, ...]) -> None:
    """As `launch` for each of these arguments, but the other threads are woken only once."""
    program = _thread.recording or _Program()
    for kernel, tasks, cost, *arguments in launches:
        program.add(kernel, tasks, cost, tuple(arguments))
    if not _thread.recording:
        program.run()


def empty(*shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
    dtype = dtype or torch.float32
    return _thread.recording.empty(shape, dtype) if _thread.recording else torch.empty(shape, dtype=dtype)


def record(step: Step, inputs: tuple[Any, ...]) -> Callable[[], tuple[torch.Tensor, ...]]:
    """The CPU's counterpart of a CUDA graph, for a step that computes with kernels alone."""
    recording = _ProgramRecorder()
    _thread.recording = recording
    try:
        outputs = step(*inputs)
    finally:
        _thread.recording = None

    def replay() -> tuple[torch.Tensor, ...]:
        recording.run()
        return outputs

    return replay


def require(condition: object, what: str) -> None:
    """Kernels use raw addresses, so a wrong shape must stop here."""
    if not condition:
        raise ValueError(f"The shapes given to {what} do not fit.")
