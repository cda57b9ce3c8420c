"""What a stage's builder is told."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from ray_omni.engines.torch.graphs import Graphs
from ray_omni.kernels import Kernels, load_kernels
from ray_omni.models.checkpoint import Checkpoint
from ray_omni.pipeline.protocol.graph import PoolId


@dataclass(frozen=True)
class Replica:
    """The one replica that is being built."""

    pool: PoolId
    #: The stage's settings, or those of its prefill block, with `gpus` and `threads` filled in.
    settings: Any
    device: torch.device
    dtype: torch.dtype

    @property
    def shards(self) -> int:
        """How many GPUs its weights are split over."""
        return max(int(self.settings.gpus or 1), 1)

    @cached_property
    def kernels(self) -> Kernels:
        return load_kernels(self.device, self.dtype)

    def weight_dtype(self, checkpoint: Checkpoint, prefix: str) -> torch.dtype:
        """For weights that only kernels will use. The CPU's widen bfloat16 as they go, which loses nothing."""
        return torch.bfloat16 if self.device.type == "cpu" and checkpoint.stores_bfloat16(prefix) else self.dtype

    def load(self, checkpoint: Checkpoint, build: Callable[[], Any], prefix: str) -> Any:
        return checkpoint.load(build, prefix, self.device, self.weight_dtype(checkpoint, prefix))

    def graphs(self) -> Graphs:
        # A prefill pool takes no decode steps.
        wanted = self.settings.cuda_graphs and self.pool.role != "prefill"
        return Graphs.on(self.kernels, wanted, self.settings.max_requests)
