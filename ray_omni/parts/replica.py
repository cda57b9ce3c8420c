"""What a stage's builder is told about the replica that it builds."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, TypeVar

import torch
from torch import nn

from ray_omni.engines.footprint import Footprint
from ray_omni.engines.settings import GraphSettings
from ray_omni.engines.torch.decoder import layer_matrices
from ray_omni.engines.torch.graphs import Graphs
from ray_omni.kernels import Kernels, load_kernels
from ray_omni.loading.checkpoint import Checkpoint
from ray_omni.pipeline.protocol.graph import PoolId
from ray_omni.pipeline.settings import Pool

S_co = TypeVar("S_co", bound=Pool, covariant=True)
M = TypeVar("M", bound=nn.Module)


@dataclass(frozen=True)
class Replica(Generic[S_co]):
    pool: PoolId
    #: The stage's settings, or those of its prefill block, with `gpus` and `threads` filled in.
    settings: S_co
    device: torch.device
    dtype: torch.dtype
    #: The memory that was planned for the replica, if it is on a GPU.
    footprint: Footprint | None = None

    @property
    def shards(self) -> int:
        """How many GPUs the weights are split over."""
        return max(int(self.settings.gpus or 1), 1)

    @property
    def threads(self) -> int:
        return self.settings.threads or 1

    @cached_property
    def kernels(self) -> Kernels:
        return load_kernels(self.device, self.dtype)

    def weight_dtype(self, checkpoint: Checkpoint, prefix: str) -> torch.dtype:
        """The dtype in which to hold weights that only the kernels will use.

        The CPU kernels widen bfloat16 as they read it. So weights that are stored in it lose nothing by staying so.
        """
        if self.device.type == "cpu" and checkpoint.stores_bfloat16(prefix):
            return torch.bfloat16
        return self.dtype

    def load(self, checkpoint: Checkpoint, build: Callable[[], M], prefix: str) -> M:
        """Build a module for the kernels, with the checkpoint's tensors whose names begin with `prefix`.

        The matrices of its decoders' layers are read later, by the `FusedDecoder` that takes those layers.
        """
        dtype = self.weight_dtype(checkpoint, prefix)
        return checkpoint.load(build, prefix, self.device, dtype, leave_unread=layer_matrices)

    def graphs(self: "Replica[GraphSettings]") -> Graphs:
        return Graphs.on(self.kernels, self.settings.cuda_graphs, self.settings.max_requests)
