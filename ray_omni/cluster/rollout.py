"""Whether a deployment's new replicas can start before its old ones stop."""

from collections.abc import Iterable, Mapping
from typing import Any

import ray

from ray_omni.cluster import ray_internals
from ray_omni.pipeline.settings import Placement

_PLAIN_OPTIONS = {"num_cpus", "num_gpus", "resources", "accelerator_type"}


def rolls(placement: Placement, actor_options: Mapping[str, Any]) -> bool:
    """Serve would wait for ever for room that is not there, so in doubt an old replica stops first."""
    if placement.rolling is not None:
        return placement.rolling
    return not placement.max_replicas_per_node and has_room(actor_options, _free_resources())


def has_room(options: Mapping[str, Any], nodes: Iterable[Mapping[str, float]]) -> bool:
    """For one more replica, given what each node has free."""
    gpus = options.get("num_gpus", 0)
    # A replica that shares a GPU or is tied to nodes has only the place that was planned for it.
    if gpus % 1 or options.keys() - _PLAIN_OPTIONS:
        return False
    needs = {"CPU": options["num_cpus"], "GPU": gpus, **options["resources"]}
    if kind := options.get("accelerator_type"):
        needs[f"accelerator_type:{kind}"] = 0.001  # As Ray asks for it.
    return any(all(free.get(name, 0) >= amount for name, amount in needs.items()) for free in nodes)


def _free_resources() -> list[Mapping[str, float]]:
    """With no cluster to ask, there is room only for a replica that reserves nothing."""
    free = ray_internals.free_resources() if ray.is_initialized() else None
    return [{}] if free is None else list(free.values())
