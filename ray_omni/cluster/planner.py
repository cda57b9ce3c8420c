"""Plans a deployment on the cluster that it is about to join."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from ray_omni.cluster import survey
from ray_omni.cluster.gpu_plan import GpuPlan, demands_of, plan_gpus
from ray_omni.cluster.nodes import Node, Seat
from ray_omni.engines.footprint import GIB
from ray_omni.models.family import Family
from ray_omni.pipeline.errors import ConfigError
from ray_omni.pipeline.settings import Placement

logger = logging.getLogger("ray_omni")


def plan_on(family: Family, ingress: Placement, nodes: Sequence[Node]) -> GpuPlan:
    return plan_gpus(family, demands_of(family, ingress, any(node.cards for node in nodes)), nodes)


def plan_on_cards(family: Family, gibibytes: Sequence[float]) -> GpuPlan:
    """On one node that has these cards, and whatever else the config asks for."""
    node = Node("", {"GPU": len(gibibytes)}, {str(n): int(size * GIB) for n, size in enumerate(gibibytes)})
    lifted: dict[str, object] = {"cpus": 0, "accelerator_type": None, "resources": {}, "max_replicas_per_node": None}
    demands = demands_of(family, Placement(), has_gpus=True)
    return plan_gpus(family, [replace(d, placement=d.placement.model_copy(update=lifted)) for d in demands], [node])


def plan_on_cluster(family: Family, ingress: Placement) -> GpuPlan:
    """On this machine, if there is none."""
    pools = family.pools.values()
    has_open_pools = any(pool.settings.gpus is None and pool.stage.footprint for pool in pools)
    with survey.joined_cluster() as is_joined:
        if not is_joined:
            return plan_on(family, ingress, [survey.this_machine()])
        can_grow = survey.can_grow()
        if can_grow and not has_open_pools:
            return _unchecked(family, ingress, has_gpus=False)
        found = survey.Survey(reads_cards=has_open_pools or any(pool.settings.gpus for pool in pools))
    for fault in found.faults:
        logger.warning("%s", fault)
    try:
        return plan_on(family, ingress, found.nodes(without=found.replaced or ()))
    except ConfigError as error:
        refusal = ConfigError(" ".join([str(error), *found.faults]))
    if can_grow:
        return _unchecked(family, ingress, has_gpus=any(node.cards for node in found.nodes(())))
    for name in found.applications if found.replaced is None else ():
        try:
            plan = plan_on(family, ingress, found.nodes(without=[name]))
        except ConfigError:
            continue
        logger.warning(
            "This fits only in place of the application %r. Under another name, it will wait for ever.", name
        )
        return plan
    raise refusal


def _unchecked(family: Family, ingress: Placement, has_gpus: bool) -> GpuPlan:
    """For nodes that are yet to come. Each replica checks its own share as it starts."""
    demands = [replace(d, gpus=1) if d.gpus is None else d for d in demands_of(family, ingress, has_gpus)]
    return GpuPlan([], [Seat(demand, Node("", {})) for demand in demands])
