"""Plans where a deployment's replicas go, on nodes that are known."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ray_omni.common.errors import ConfigError
from ray_omni.engines.footprint import GIB
from ray_omni.parts.family import Family
from ray_omni.pipeline.protocol.graph import INGRESS, PoolId
from ray_omni.pipeline.settings import Placement
from ray_omni.placement.nodes import Assignment, Demand, Node
from ray_omni.placement.packing import NoRoom
from ray_omni.placement.refusals import explain
from ray_omni.placement.search import place


@dataclass(frozen=True)
class GpuPlan:
    nodes: Sequence[Node]
    #: One for each replica, in the order in which to start them.
    assignments: Sequence[Assignment]

    def gpus(self, family: Family) -> dict[PoolId, float]:
        """Each pool's `gpus`: what the config says, or else the share that was chosen for it."""
        planned = {own.demand.name: own.demand.gpus or own.gpus for own in self.assignments}
        return {pool.id: planned[name] for name, pool in family.pools.items()}


def plan_on(family: Family, ingress: Placement, nodes: Sequence[Node]) -> GpuPlan:
    """Raises a `ConfigError` that says what would help, if the deployment does not fit."""
    has_gpus = any(node.cards for node in nodes)
    plan = _plan(family, demands_of(family, ingress, has_gpus), nodes)
    for assignment in plan.assignments:
        if assignment.cards and not assignment.node.has_bfloat16:
            family.check_needs_no_bfloat16(assignment.demand.name)
    return plan


def plan_on_cards(family: Family, gibibytes: Sequence[float]) -> GpuPlan:
    """Plan on one node that has cards of these sizes. Whatever else the config asks of a node is taken to be there."""
    cards = {str(number): int(size * GIB) for number, size in enumerate(gibibytes)}
    node = Node("", {"GPU": len(cards)}, cards)
    demands = [
        replace(demand, placement=demand.placement.model_copy(update=_NO_CONSTRAINTS))
        for demand in demands_of(family, Placement(), has_gpus=True)
    ]
    return _plan(family, demands, [node])


_NO_CONSTRAINTS: dict[str, object] = {
    "cpus": 0,
    "accelerator_type": None,
    "resources": {},
    "max_replicas_per_node": None,
}


def demands_of(family: Family, ingress: Placement, has_gpus: bool) -> list[Demand]:
    demands = [Demand(INGRESS, INGRESS, ingress)]
    for name, pool in family.pools.items():
        gpus = pool.settings.gpus
        footprint = family.footprint(name) if has_gpus and gpus != 0 else None
        if gpus is None and not footprint:
            gpus = 0
        demands.append(Demand(name, pool.id.config_key, pool.settings, gpus, footprint))
    return demands


def _plan(family: Family, demands: Sequence[Demand], nodes: Sequence[Node]) -> GpuPlan:
    try:
        return GpuPlan(nodes, place(demands, nodes))
    except NoRoom:
        demands = [_on_cpu_if_it_suits(demand) for demand in demands]
    try:
        return GpuPlan(nodes, place(demands, nodes))
    except NoRoom as refusal:
        raise ConfigError(explain(refusal, family, demands, nodes)) from None


def _on_cpu_if_it_suits(demand: Demand) -> Demand:
    """A stage that is fast enough on a CPU makes way for the others, unless the config gives it a GPU."""
    if demand.gpus is None and demand.footprint and demand.footprint.suits_cpu:
        return replace(demand, gpus=0)
    return demand
