"""How a model declares a stage, and the pools of replicas that follow from it."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ray_omni.engines.footprint import Footprint
from ray_omni.parts.replica import Replica
from ray_omni.pipeline.protocol.graph import PoolId
from ray_omni.pipeline.settings import Pool, Splittable
from ray_omni.pipeline.worker.stage import Stage

_MOST_THREADS = 8


@dataclass(frozen=True)
class StageSpec:
    name: str
    #: The stage's block of the config.
    settings: Pool
    build: Callable[[Replica], Stage]
    #: Works out from config files alone what a replica would take of a GPU. Without it, the planner gives no GPU.
    footprint: Callable[[Replica], Footprint] | None = None
    #: The share of a machine's cores that a replica uses by default.
    core_share: float = 0.25
    #: Whether a conversation's later turns should return to the replica that has cached its prefix.
    caches_conversations: bool = False

    def pools(self) -> list["PoolSpec"]:
        """A stage has one pool, and another before it if its block has a `prefill` block."""
        main = PoolSpec(PoolId(self.name), self, self.settings)
        if isinstance(self.settings, Splittable) and self.settings.prefill:
            return [PoolSpec(PoolId(self.name, "prefill"), self, self.settings.prefill), main]
        return [main]


class PoolSpec(NamedTuple):
    id: PoolId
    stage: StageSpec
    settings: Pool

    def threads_here(self) -> int:
        """How many threads a replica on this machine computes with."""
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return self.settings.threads or min(max(1, int(cores * self.stage.core_share)), _MOST_THREADS)
