"""Steps with fixed shapes, recorded once and then replayed with no Python. Each is first checked against its step."""

from collections.abc import Callable, Hashable, Iterable
from functools import partial
from itertools import starmap
from typing import Any

import torch

from ray_omni.kernels import Kernels
from ray_omni.kernels.reference import Capture, Step

#: A smaller output is not worth the launch that copies it to shared memory.
_SHARED_BYTES = 2**20


def cuda_capture(device: torch.device) -> Capture:
    memory = torch.cuda.graph_pool_handle()
    stream = torch.cuda.Stream(device)

    def capture(step: Step, inputs: tuple[Any, ...]) -> Callable[[], tuple[torch.Tensor, ...]]:
        # Libraries set up their workspaces on first use, which must not be recorded.
        step(*inputs)
        # A step that makes the host wait must fail here. During a capture, that could spoil the stream.
        torch.cuda.set_sync_debug_mode("error")
        try:
            step(*inputs)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(device), torch.cuda.graph(graph, memory, stream, capture_error_mode="thread_local"):
            outputs = step(*inputs)

        def replay() -> tuple[torch.Tensor, ...]:
            graph.replay()
            return outputs

        return replay

    return capture


class Graphs:
    """The graphs of one thread.

    With a `capture`, they are made at start for a few batch sizes, and batches are padded to those. Without one,
    nothing is padded, and kernels that can record a step do so for each size as it comes.
    """

    def __init__(self, kernels: Kernels, capture: Capture | None = None, max_rows: int = 64) -> None:
        self.kernels = kernels
        self.pads = capture is not None
        #: The batch sizes to prepare for, largest first, so that the others fit in its memory.
        self.row_buckets = [1 << bit for bit in range((max_rows - 1).bit_length(), -1, -1)]
        self.replayed = 0
        self._capture = capture

    @classmethod
    def on(cls, kernels: Kernels, wanted: bool, max_rows: int) -> "Graphs":
        """The graphs for the kernels' device. They are CUDA graphs if those are `wanted` and it is a GPU."""
        uses_cuda_graphs = wanted and kernels.device.type == "cuda"
        return cls(kernels, cuda_capture(kernels.device) if uses_cuda_graphs else None, max_rows)

    def rows(self, count: int) -> int:
        """The batch size to pad to."""
        if not self.pads:
            return count
        return min((bucket for bucket in self.row_buckets if bucket >= count), default=count)

    def stats(self) -> dict[str, Any]:
        return {"kernels": self.kernels.name, "fallbacks": dict(self.kernels.fallbacks), "graph_replays": self.replayed}

    def compile(
        self,
        name: str,
        step: Step,
        shapes: Iterable[tuple[Any, ...]],
        example: Callable[..., tuple[Any, ...]],
        *,
        kernels_only: bool = False,
    ) -> Step:
        """Wrap `step`, so that it is replayed from a graph whenever there is one for the shapes of its inputs.

        `example(*shape)` must give random inputs for each of `shapes`. `kernels_only` says that the step calls nothing
        but kernels, which lets a CPU record it.
        """
        shapes = list(shapes)
        for shape in shapes:
            self.kernels.warm_up(partial(_run_example, step, example, shape))
        recorder = self.kernels.recorder() if kernels_only and not self.pads else None
        capture = self._capture or recorder
        if not capture:
            return step
        graphs = {}
        buffers = _Buffers() if self.pads else None
        # A recorder takes each shape as it comes, so now it only has to be checked on one.
        for shape in shapes[-1:] if recorder else shapes:
            try:
                inputs = example(*shape)
                graph = _Graph(capture, step, inputs, buffers)
                # Check on fresh inputs, or a value that was frozen into the graph would go unnoticed.
                trial = example(*shape)
                torch.testing.assert_close(graph(*trial), tuple(step(*trial)))
                graphs[signature(inputs)] = graph
            except Exception as error:
                self.kernels.report_fallback(f"graph of the {name} for {'x'.join(map(str, shape))}", error)

        def run(*inputs: Any) -> tuple[torch.Tensor, ...]:
            key = signature(inputs)
            if recorder and key not in graphs:
                graphs[key] = _Graph(recorder, step, inputs)
            if key not in graphs:
                return step(*inputs)
            self.replayed += 1
            return graphs[key](*inputs)

        return run if graphs else step


def _run_example(step: Step, example: Callable[..., tuple[Any, ...]], shape: tuple[Any, ...]) -> None:
    step(*example(*shape))


class _Buffers:
    """The fixed inputs and outputs of one step's graphs. Only one replays at a time, so they share their memory."""

    def __init__(self) -> None:
        self._flat: dict[Hashable, torch.Tensor] = {}

    def holding(self, name: Hashable, tensor: torch.Tensor) -> torch.Tensor:
        """A copy of the tensor, in the memory that is kept under this name."""
        key = (name, tensor.dtype)
        if key not in self._flat or len(self._flat[key]) < tensor.numel():
            self._flat[key] = tensor.new_empty(tensor.numel())
        return self._flat[key][: tensor.numel()].view(tensor.shape).copy_(tensor)


class _Graph:
    """One recorded step. It reads inputs at fixed addresses, so each call copies its own there."""

    def __init__(self, capture: Capture, step: Step, inputs: tuple[Any, ...], buffers: _Buffers | None = None) -> None:
        def fixed(number: int, item: Any) -> Any:
            if not isinstance(item, torch.Tensor):
                return item
            return buffers.holding(number, item) if buffers else item.clone()

        def buffered(*inputs: Any) -> tuple[torch.Tensor, ...]:
            outputs = []
            for number, output in enumerate(step(*inputs), start=len(inputs)):
                outputs.append(fixed(number, output) if output.nbytes >= _SHARED_BYTES else output)
            return tuple(outputs)

        self._inputs = tuple(starmap(fixed, enumerate(inputs)))
        self._replay = capture(buffered if buffers else step, self._inputs)

    def __call__(self, *inputs: Any) -> tuple[torch.Tensor, ...]:
        for fixed, given in zip(self._inputs, inputs, strict=True):
            if isinstance(fixed, torch.Tensor):
                fixed.copy_(given)
        return tuple(output.clone() for output in self._replay())


def signature(inputs: tuple[Any, ...]) -> Hashable:
    """What two calls must share to replay one graph."""
    return tuple(item.shape if isinstance(item, torch.Tensor) else item for item in inputs)


def pad_rows(tensor: torch.Tensor, rows: int) -> torch.Tensor:
    """Repeat the last row, which is as valid an input as any."""
    missing = rows - tensor.shape[0]
    return torch.cat([tensor, tensor[-1:].expand(missing, *tensor.shape[1:])]) if missing else tensor
