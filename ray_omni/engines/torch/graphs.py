"""CUDA graphs for steps with fixed shapes. Each is checked against the eager step before it is used."""

import logging
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch

logger = logging.getLogger("ray_omni")

Step = Callable[..., tuple[torch.Tensor, ...]]
#: Records a step on these inputs, and returns a function that replays it on whatever they then hold.
Capture = Callable[[Step, tuple[Any, ...]], Callable[[], tuple[torch.Tensor, ...]]]


def cuda_capture() -> Capture:
    memory = torch.cuda.graph_pool_handle()

    def capture(step: Step, inputs: tuple[Any, ...]) -> Callable[[], tuple[torch.Tensor, ...]]:
        # Libraries set up their workspaces on first use, which must not be recorded.
        step(*inputs)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=memory, capture_error_mode="thread_local"):
            outputs = step(*inputs)

        def replay() -> tuple[torch.Tensor, ...]:
            graph.replay()
            return outputs

        return replay

    return capture


class Graphs:
    """The graphs of one thread. With no `capture`, every step runs eagerly and nothing is padded."""

    def __init__(self, capture: Capture | None = None, max_rows: int = 64) -> None:
        self._capture = capture
        #: The batch sizes that have graphs, largest first, so that the others fit in its memory.
        self.row_buckets = [1 << bit for bit in range((max_rows - 1).bit_length(), -1, -1)] if capture else []
        self.captured = self.replayed = 0

    @classmethod
    def on(cls, device: torch.device, wanted: bool, max_rows: int) -> "Graphs":
        return cls(cuda_capture() if wanted and device.type == "cuda" else None, max_rows)

    def rows(self, count: int) -> int:
        """The batch size to pad to."""
        return min((bucket for bucket in self.row_buckets if bucket >= count), default=count)

    def compile(self, name: str, step: Step, shapes: Iterable[Any], example: Callable[..., tuple[Any, ...]]) -> Step:
        """`step`, replayed from a graph when its inputs are shaped like `example(*shape)`, which must be random."""
        graphs = {}
        try:
            for shape in shapes if self._capture else ():
                inputs = example(*shape)
                graph = _Graph(self._capture(step, inputs), inputs)  # type: ignore[misc]
                # Other values than it was recorded with, or a value frozen into the graph would pass.
                trial = example(*shape)
                torch.testing.assert_close(graph(*trial), tuple(step(*trial)))
                graphs[_signature(inputs)] = graph
        except Exception as error:
            logger.warning("The %s runs without CUDA graphs, as one failed its check: %s", name, error)
            return step
        self.captured += len(graphs)

        def run(*inputs: Any) -> tuple[torch.Tensor, ...]:
            graph = graphs.get(_signature(inputs))
            self.replayed += graph is not None
            return (graph or step)(*inputs)

        return run if graphs else step


class _Graph:
    def __init__(self, replay: Callable[[], tuple[torch.Tensor, ...]], inputs: tuple[Any, ...]) -> None:
        self._replay, self._inputs = replay, inputs

    def __call__(self, *inputs: Any) -> tuple[torch.Tensor, ...]:
        for fixed, given in zip(self._inputs, inputs, strict=True):
            if isinstance(fixed, torch.Tensor):
                fixed.copy_(given)
        return tuple(output.clone() for output in self._replay())


def _signature(inputs: tuple[Any, ...]) -> Hashable:
    return tuple(item.shape if isinstance(item, torch.Tensor) else item for item in inputs)


def pad_rows(tensor: torch.Tensor, rows: int) -> torch.Tensor:
    """Repeat the last row, which is as valid an input as any."""
    missing = rows - tensor.shape[0]
    return torch.cat([tensor, tensor[-1:].expand(missing, *tensor.shape[1:])]) if missing else tensor
