"""A deployment's plan: where each replica goes, what Ray must be told so that it does, or why it cannot fit."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ray_omni.cluster.devices import CARDS_VARIABLE
from ray_omni.cluster.nodes import WHOLE, Demand, Node, Seat, free_cards
from ray_omni.cluster.placement import NoRoom, place
from ray_omni.engines.footprint import GIB
from ray_omni.models.family import Family
from ray_omni.pipeline.errors import ConfigError
from ray_omni.pipeline.protocol.graph import INGRESS, PoolId
from ray_omni.pipeline.settings import Placement

_NODE_ID = "ray.io/node-id"


@dataclass(frozen=True)
class GpuPlan:
    nodes: Sequence[Node]
    #: In the order in which to start them.
    seats: Sequence[Seat]

    def gpus(self, family: Family) -> dict[PoolId, float]:
        planned = {seat.demand.name: seat.demand.gpus or seat.gpus for seat in self.seats}
        return {pool.id: planned[name] for name, pool in family.pools.items()}

    def actor_options(self) -> dict[str, dict[str, Any]]:
        """By pool, in the order in which to start them."""
        demands = dict.fromkeys(seat.demand for seat in self.seats if seat.demand.name != INGRESS)
        on_gpus = [seat for seat in self.seats if seat.cards]
        # Where any whole GPU would do for any replica, Ray is left free to move them.
        is_free = all(seat.share == WHOLE and not self._too_small(seat) for seat in on_gpus)
        is_free = is_free and not any(node.is_mixed for node in self.nodes)
        return {d.name: {} if is_free else self._pinning([s for s in on_gpus if s.demand is d]) for d in demands}

    def _too_small(self, seat: Seat) -> list[Node]:
        fits = seat.demand.need * WHOLE / seat.share
        return [node for node in self.nodes if any(size < fits for size in node.cards.values())]

    def _pinning(self, seats: Sequence[Seat]) -> dict[str, Any]:
        if not seats:
            return {}
        planned, replicas = {seat.node for seat in seats}, seats[0].demand.placement.replicas
        unfit = {*self._too_small(seats[0]), *(node for node in self.nodes if node.is_mixed)} - planned
        # Replicas that are to share a card must not scatter over idle ones.
        may_roam = seats[0].share == WHOLE or replicas.max > replicas.min
        closed = {seat.node for seat in self.seats if seat.cards} if may_roam else {n for n in self.nodes if n.cards}
        options: dict[str, Any] = {}
        if barred := (closed | unfit) - planned:
            # It names the nodes to avoid, so that one that joins later can stand in for one that is lost.
            options = {"label_selector": _none_of(barred), "fallback_strategy": [{"label_selector": _none_of(unfit)}]}
        mixed = sorted({seat.node for seat in seats if seat.node.is_mixed}, key=lambda node: node.id)
        if cards := {n.id: [[card.id for card in s.cards] for s in seats if s.node is n] for n in mixed}:
            # Otherwise an import that asks whether there is a GPU would start CUDA on Ray's choice of card.
            variables = {CARDS_VARIABLE: json.dumps(cards), "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
            options["runtime_env"] = {"env_vars": variables}
        return options


def _none_of(nodes: set[Node]) -> dict[str, str]:
    return {_NODE_ID: f"!in({','.join(sorted(node.id for node in nodes))})"} if nodes else {}


def demands_of(family: Family, ingress: Placement, has_gpus: bool) -> list[Demand]:
    demands = [Demand(INGRESS, INGRESS, ingress)]
    for name, (pool, _, own) in family.pools.items():
        footprint = family.footprint(name) if has_gpus and own.gpus != 0 else None
        demands.append(Demand(name, pool.config_key, own, own.gpus if own.gpus or footprint else 0, footprint))
    return demands


def plan_gpus(family: Family, demands: Sequence[Demand], nodes: Sequence[Node]) -> GpuPlan:
    """Raises a ConfigError that says what would help."""
    thrifty = [replace(d, gpus=0) if d.gpus is None and d.footprint and d.footprint.suits_cpu else d for d in demands]
    try:
        try:
            return GpuPlan(nodes, place(demands, nodes))
        except NoRoom:
            return GpuPlan(nodes, place(thrifty, nodes))
    except NoRoom as refusal:
        demand, key = refusal.demand, refusal.key
        if key == "gpus":
            raise ConfigError(_explain(family, thrifty, nodes, demand)) from None
        wanted = "a place" if key == "max_replicas_per_node" else getattr(demand.placement, key)
        count = demand.placement.replicas.min
        message = f"no node has {wanted} free for {f'each of its {count} replicas' if count > 1 else 'it'}"
        raise ConfigError(f"{demand.key}.{key}: {message}, and the cluster cannot grow.") from None


def _explain(family: Family, demands: Sequence[Demand], nodes: Sequence[Node], refused: Demand) -> str:
    cards = [card for node in nodes for card in free_cards(node)]
    on_gpus = sorted((d for d in demands if d.gpus != 0), key=lambda d: -d.need)
    largest = max((card.size for card in cards), default=0)
    sizes = ", ".join(f"{card.size * card.free / WHOLE / GIB:.1f}" for card in cards)
    taken = sum(len(node.cards) - node.resources.get("GPU", 0) for node in nodes)
    have = f"Free GPU memory, by card: {sizes} GiB." if cards else "No GPU is free."
    have += f" Other work holds {taken:g} GPUs." if taken > 1e-6 else ""
    over = next((d for d in on_gpus if d.need > largest * min(d.gpus or 1, 1)), None) if cards else None
    demand = over or refused
    if over and over.need <= largest:
        cures = [f"{over.key}.gpus={math.ceil(over.need / largest * 100) / 100:g}", "leaving out every `gpus` key"]
        problem = f"the {over.name} needs {over.need / GIB:.1f} GiB, which is more than its share of any card."
    elif over:
        cures = [f"a card of {math.ceil(over.need / GIB)} GiB or more"]
        problem = f"the {over.name} needs {over.need / GIB:.1f} GiB on one card."
        pool = family.pools[over.name].id
        if type(family)(family.settings.with_pool_key("gpus", {pool: 2})).is_tensor_parallel(pool):
            split = ((n, family.footprint(over.name, gpus=n)) for n in (2, 4, 8))
            fitting = [n for n, footprint in split if footprint and footprint.need <= largest]
            cures += [f"{over.key}.gpus={n}, with {n} such cards for it on one node" for n in fitting[:1]]
            cures += (
                [] if family.checkpoint.json("config.json").get("quantization_config") else ["a quantised checkpoint"]
            )
    else:
        needs = ", ".join(f"{d.placement.replicas.min} x {d.need / GIB:.1f} for the {d.name}" for d in on_gpus)
        problem = f"no card has room left for the {demand.name}. The replicas need, in GiB: {needs}."
        cures = ["another card", *["fewer replicas"] * any(d.placement.replicas.min > 1 for d in on_gpus)]
        cures += ["leaving out every `gpus` key"] * any(d.gpus for d in on_gpus)
        cures.append(f"{demand.key}.gpus=0, which runs it on the CPU")
    if any(d.footprint and d.footprint.token_bytes for d in ([over] if over else on_gpus)):
        cures.append("a smaller kv_cache_tokens or max_requests, if little is missing")
    return f"{demand.key}.gpus: {problem} {have} What would help: {'; '.join(cures)}."
