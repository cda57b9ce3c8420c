"""What Ray must be told so that each replica goes where the plan put it."""

import json
from collections.abc import Sequence
from typing import Any

from ray_omni.cluster.devices import CARDS_VARIABLE
from ray_omni.pipeline.protocol.graph import INGRESS
from ray_omni.placement.nodes import WHOLE, Assignment, Node
from ray_omni.placement.planner import GpuPlan

_NODE_ID_LABEL = "ray.io/node-id"


def actor_options(plan: GpuPlan) -> dict[str, dict[str, Any]]:
    """The extra actor options of each pool, in the order in which to start the pools."""
    on_gpus = [assignment for assignment in plan.assignments if assignment.cards]
    is_free = _any_gpu_will_do(plan, on_gpus)
    options: dict[str, dict[str, Any]] = {}
    for demand in dict.fromkeys(assignment.demand for assignment in plan.assignments):
        if demand.name == INGRESS:
            continue
        own = [assignment for assignment in on_gpus if assignment.demand is demand]
        options[demand.name] = {} if is_free or not own else _node_options(plan, own) | _card_options(own)
    return options


def _any_gpu_will_do(plan: GpuPlan, on_gpus: Sequence[Assignment]) -> bool:
    """If every replica takes whole GPUs and fits all of them, Ray is left free to move the replicas."""
    if any(node.is_mixed for node in plan.nodes):
        return False
    return all(assignment.share == WHOLE and not _too_small_for(assignment, plan) for assignment in on_gpus)


def _too_small_for(assignment: Assignment, plan: GpuPlan) -> set[Node]:
    """The nodes that have a card on which this replica's share would not hold it."""
    least_size = assignment.demand.need * WHOLE / assignment.share
    return {node for node in plan.nodes if any(size < least_size for size in node.cards.values())}


def _node_options(plan: GpuPlan, assignments: Sequence[Assignment]) -> dict[str, Any]:
    """Keep one pool's replicas off the nodes that were not planned for them.

    The selector names the nodes to avoid, so that a node that joins later can stand in for one that is lost.
    """
    first = assignments[0]
    planned = {assignment.node for assignment in assignments}
    mixed = {node for node in plan.nodes if node.is_mixed}
    unfit = (_too_small_for(first, plan) | mixed) - planned

    replicas = first.demand.placement.replicas
    if first.share == WHOLE or replicas.max > replicas.min:
        # These may go to any node whose GPUs the plan does not use.
        avoided = {assignment.node for assignment in plan.assignments if assignment.cards}
    else:
        # Replicas that are to share a card must not scatter over idle ones.
        avoided = {node for node in plan.nodes if node.cards}
    avoided = (avoided | unfit) - planned
    if not avoided:
        return {}
    return {"label_selector": _none_of(avoided), "fallback_strategy": [{"label_selector": _none_of(unfit)}]}


def _card_options(assignments: Sequence[Assignment]) -> dict[str, Any]:
    """Ray cannot tell a node's cards apart. Where they differ, each replica is told its own, and claims them."""
    cards: dict[str, list[list[str]]] = {}
    for assignment in sorted(assignments, key=lambda assignment: assignment.node.id):
        if assignment.node.is_mixed:
            cards.setdefault(assignment.node.id, []).append([card.id for card in assignment.cards])
    if not cards:
        return {}
    # Without the second variable, an import that asks whether there is a GPU would start CUDA on Ray's choice of card.
    variables = {CARDS_VARIABLE: json.dumps(cards), "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
    return {"runtime_env": {"env_vars": variables}}


def _none_of(nodes: set[Node]) -> dict[str, str]:
    if not nodes:
        return {}
    ids = ",".join(sorted(node.id for node in nodes))
    return {_NODE_ID_LABEL: f"!in({ids})"}
