"""Plans a deployment on the cluster that it is about to join."""

import logging
from dataclasses import replace

from ray_omni.cluster import survey
from ray_omni.common.errors import ConfigError
from ray_omni.parts.family import Family
from ray_omni.pipeline.settings import Placement
from ray_omni.placement.nodes import Assignment, Node
from ray_omni.placement.planner import GpuPlan, demands_of, plan_on

logger = logging.getLogger("ray_omni")


def plan_on_cluster(family: Family, ingress: Placement) -> GpuPlan:
    """If there is no cluster, the plan is for this machine."""
    pools = family.pools.values()
    must_choose_gpus = any(pool.settings.gpus is None and pool.stage.footprint for pool in pools)
    with survey.joined_cluster() as is_joined:
        if not is_joined:
            return plan_on(family, ingress, [survey.this_machine()])
        can_grow = survey.can_grow()
        if can_grow and not must_choose_gpus:
            return _plan_for_nodes_to_come(family, ingress, has_gpus=False)
        cluster = survey.Survey(reads_cards=must_choose_gpus or any(pool.settings.gpus for pool in pools))
    for fault in cluster.faults:
        logger.warning("%s", fault)

    try:
        return plan_on(family, ingress, cluster.nodes(without=cluster.replaced or ()))
    except ConfigError as refusal:
        if can_grow:
            has_gpus = any(node.cards for node in cluster.nodes(without=()))
            return _plan_for_nodes_to_come(family, ingress, has_gpus)
        if cluster.replaced is None and (plan := _plan_as_replacement(family, ingress, cluster)):
            return plan
        raise ConfigError(" ".join([str(refusal), *cluster.faults])) from None


def _plan_as_replacement(family: Family, ingress: Placement, cluster: survey.Survey) -> GpuPlan | None:
    """`serve.run` does not tell the builder the application's name, so it may be about to replace any."""
    for name in cluster.applications:
        try:
            plan = plan_on(family, ingress, cluster.nodes(without=[name]))
        except ConfigError:
            continue
        message = "This fits only in place of the application %r. Under another name, it will wait for ever."
        logger.warning(message, name)
        return plan
    return None


def _plan_for_nodes_to_come(family: Family, ingress: Placement, has_gpus: bool) -> GpuPlan:
    """Each stage that wants a GPU gets a whole one. Each replica checks that it fits as it starts."""
    assignments = []
    for demand in demands_of(family, ingress, has_gpus):
        gpus = 1 if demand.gpus is None else demand.gpus
        assignments.append(Assignment(replace(demand, gpus=gpus), Node("", {})))
    return GpuPlan([], assignments)
