"""Says why a deployment does not fit, and what would help."""

import math
from collections.abc import Sequence

from ray_omni.engines.footprint import GIB
from ray_omni.parts.family import Family
from ray_omni.placement.nodes import EPSILON, WHOLE, Card, Demand, Node, free_cards
from ray_omni.placement.packing import NoRoom

_LEAVE_GPUS_OUT = "leaving out every `gpus` key"


def explain(refusal: NoRoom, family: Family, demands: Sequence[Demand], nodes: Sequence[Node]) -> str:
    if refusal.key == "gpus":
        return _explain_gpus(refusal.demand, family, demands, nodes)
    demand = refusal.demand
    wanted = "a place" if refusal.key == "max_replicas_per_node" else getattr(demand.placement, refusal.key)
    whom = f"each of its {demand.replicas} replicas" if demand.replicas > 1 else "it"
    return f"{demand.key}.{refusal.key}: no node has {wanted} free for {whom}, and the cluster cannot grow."


def _explain_gpus(refused: Demand, family: Family, demands: Sequence[Demand], nodes: Sequence[Node]) -> str:
    cards = [card for node in nodes for card in free_cards(node)]
    largest = max((card.size for card in cards), default=0)
    on_gpus = sorted((demand for demand in demands if demand.gpus != 0), key=lambda demand: -demand.need)
    # A stage that would not fit even alone is the real cause, whichever stage the search gave up on.
    too_large = [demand for demand in on_gpus if cards and demand.need > largest * min(demand.gpus or 1, 1)]

    if too_large:
        refused = too_large[0]
        involved = [refused]
        problem, cures = _too_large(refused, family, largest)
    else:
        involved = on_gpus
        problem, cures = _too_many(refused, on_gpus)
    if any(demand.footprint and demand.footprint.token_bytes for demand in involved):
        cures.append("a smaller kv_cache_tokens or max_requests, if little is missing")
    return f"{refused.key}.gpus: {problem} {_what_is_free(cards, nodes)} What would help: {'; '.join(cures)}."


def _too_large(demand: Demand, family: Family, largest_card: int) -> tuple[str, list[str]]:
    """The problem and its cures, for a stage that does not fit its share of any card."""
    needs = f"the {demand.name} needs {demand.need / GIB:.1f} GiB"
    if demand.need <= largest_card:
        share = math.ceil(demand.need / largest_card * 100) / 100
        return f"{needs}, which is more than its share of any card.", [f"{demand.key}.gpus={share:g}", _LEAVE_GPUS_OUT]

    cures = [f"a card of {math.ceil(demand.need / GIB)} GiB or more"]
    pool = family.pools[demand.name].id
    if family.with_gpus({pool: 2}).is_tensor_parallel(pool):
        for count in (2, 4, 8):
            footprint = family.footprint(demand.name, gpus=count)
            if footprint and footprint.need <= largest_card:
                cures.append(f"{demand.key}.gpus={count}, with {count} such cards for it on one node")
                break
        if not family.checkpoint.json("config.json").get("quantization_config"):
            cures.append("a quantised checkpoint")
    return f"{needs} on one card.", cures


def _too_many(refused: Demand, on_gpus: Sequence[Demand]) -> tuple[str, list[str]]:
    """The problem and its cures, where each stage would fit alone."""
    needs = ", ".join(f"{demand.replicas} x {demand.need / GIB:.1f} for the {demand.name}" for demand in on_gpus)
    cures = ["another card"]
    if any(demand.replicas > 1 for demand in on_gpus):
        cures.append("fewer replicas")
    if any(demand.gpus for demand in on_gpus):
        cures.append(_LEAVE_GPUS_OUT)
    cures.append(f"{refused.key}.gpus=0, which runs it on the CPU")
    return f"no card has room left for the {refused.name}. The replicas need, in GiB: {needs}.", cures


def _what_is_free(cards: Sequence[Card], nodes: Sequence[Node]) -> str:
    sizes = ", ".join(f"{card.size * card.free / WHOLE / GIB:.1f}" for card in cards)
    text = f"Free GPU memory, by card: {sizes} GiB." if cards else "No GPU is free."
    taken = sum(len(node.cards) - node.resources.get("GPU", 0) for node in nodes)
    if taken > EPSILON:
        text += f" Other work holds {taken:g} GPUs."
    return text
