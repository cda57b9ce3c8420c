"""Fills in the GPUs that a config leaves open, and refuses a placement that cannot fit."""

import logging
import math
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import click
import ray
import torch
from ray.exceptions import RaySystemError

from ray_omni.models.family import PoolSpec
from ray_omni.pipeline.errors import ConfigError
from ray_omni.pipeline.protocol.graph import PoolId
from ray_omni.pipeline.settings import Placement, Pool

Resources = dict[str, float]

#: Where nodes lack different things, the error names the last of these.
_KEYS_OF_FIT = ["accelerator_type", "resources", "max_replicas_per_node", "cpus", "gpus"]


def survey_cluster() -> tuple[list[Resources], bool]:
    """Each node's resources, and whether more nodes may come."""
    if ray.is_initialized():
        return [node["Resources"] for node in ray.nodes() if node["Alive"]], _can_grow()
    # `serve run` builds the application first, and only then joins a cluster or starts one.
    command = click.get_current_context(silent=True)
    try:
        ray.init(address=(command and command.params.get("address")) or "auto", logging_level=logging.ERROR)
    except ConnectionError:
        return [{"CPU": os.cpu_count() or 1, "GPU": torch.accelerator.device_count()}], False
    try:
        return survey_cluster()
    finally:
        ray.shutdown()


def _can_grow() -> bool:
    # KubeRay submits the application before its workers have joined.
    if "RAY_CLUSTER_NAME" in os.environ and "KUBERNETES_SERVICE_HOST" in os.environ:
        return True
    try:
        # Ray has no public way to ask whether an autoscaler is running.
        config = ray._private.state.state.get_cluster_config()
    except RaySystemError:  # Through Ray Client there is no telling.
        return True
    return bool(config) and any(
        group.max_count not in (0, 1) or group.max_count > group.min_count for group in config.node_group_configs
    )


def share_gpus(pools: Collection[PoolSpec], total: float) -> dict[PoolId, float]:
    """A GPU for each replica if there are enough. Failing that, for each of the largest stage's. The rest share one."""
    share = {pool.id: pool.stage.gpu_share for pool in pools}
    count = {pool.id: pool.settings.replicas.min for pool in pools}
    gpus = {pool.id: pool.settings.gpus for pool in pools if pool.settings.gpus is not None}
    free = max(total - sum(gpus[pool] * count[pool] for pool in gpus), 0)
    wanting = [pool for pool in share if pool not in gpus and share[pool]]
    largest = [pool for pool in wanting if share[pool] == max(share.values())]
    if free >= sum(count[pool] for pool in wanting):
        gpus |= dict.fromkeys(wanting, 1)
    elif free >= sum(count[pool] for pool in largest) + 1:
        gpus |= dict.fromkeys(largest, 1)
    sharing = [pool for pool in wanting if pool not in gpus]
    for pool in sharing:
        fraction = min(free, 1) * share[pool] / sum(share[other] * count[other] for other in sharing)
        gpus[pool] = math.floor(fraction * 1000 + 1e-6) / 1000
    return {pool: gpus.get(pool, 0) for pool in share}


def actor_options(placement: Placement) -> dict[str, Any]:
    options: dict[str, Any] = {"num_cpus": placement.cpus, "resources": dict(placement.resources)}
    if isinstance(placement, Pool):
        options["num_gpus"] = placement.gpus or 0
    if placement.accelerator_type:
        options["accelerator_type"] = placement.accelerator_type
    return options


class _Node:
    def __init__(self, resources: Resources) -> None:
        self.free = dict(resources)
        #: A fraction cannot span two GPUs.
        self.gpus = [1.0] * int(resources.get("GPU", 0))

    def lacks(self, placement: Placement, gpus: float, held: int) -> str | None:
        """The key that asks for more than this node has left, with `held` replicas of the same pool on it."""
        if held == placement.max_replicas_per_node:
            return "max_replicas_per_node"
        if placement.accelerator_type and f"accelerator_type:{placement.accelerator_type}" not in self.free:
            return "accelerator_type"
        if any(self.free.get(name, 0) < amount - 1e-6 for name, amount in placement.resources.items()):
            return "resources"
        if self.free.get("CPU", 0) < placement.cpus - 1e-6:
            return "cpus"
        return "gpus" if len(self._roomy(gpus)) < math.ceil(gpus) else None

    def take(self, placement: Placement, gpus: float) -> None:
        for name, amount in {**placement.resources, "CPU": placement.cpus}.items():
            self.free[name] = self.free.get(name, 0) - amount
        for index in self._roomy(gpus)[: math.ceil(gpus)]:
            self.gpus[index] -= min(gpus, 1)

    def _roomy(self, gpus: float) -> list[int]:
        return [index for index, left in enumerate(self.gpus) if left >= min(gpus, 1) - 1e-6]


def check_fit(placements: Mapping[str, Placement], nodes: Sequence[Resources]) -> None:
    """Place the fewest replicas allowed, the pickiest and largest first. `placements` are by their config keys."""
    cluster = [_Node(resources) for resources in nodes]
    gpus = {name: actor_options(placement).get("num_gpus", 0) for name, placement in placements.items()}
    pickiness = {name: len(p.resources) + bool(p.accelerator_type) for name, p in placements.items()}
    for name in sorted(placements, key=lambda name: (pickiness[name], gpus[name]), reverse=True):
        placement, held = placements[name], [0] * len(cluster)
        for number in range(1, placement.replicas.min + 1):
            lacking = [node.lacks(placement, gpus[name], count) for node, count in zip(cluster, held, strict=True)]
            if None not in lacking:
                key = max(map(str, lacking), key=_KEYS_OF_FIT.index)
                wanted = "a place" if key == "max_replicas_per_node" else getattr(placement, key)
                raise ConfigError(
                    f"{name}.{key}: no node has {wanted} left for replica {number} of "
                    f"{placement.replicas.min}. The cluster has {sum(len(node.gpus) for node in cluster)} GPUs on "
                    f"{len(cluster)} nodes, and cannot grow."
                )
            cluster[lacking.index(None)].take(placement, gpus[name])
            held[lacking.index(None)] += 1
