"""A cluster's free resources, and replicas that are placed on them on paper."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from ray_omni.engines.footprint import Footprint
from ray_omni.pipeline.settings import Placement

#: Shares of a GPU are counted in thousandths.
WHOLE = 1000


@dataclass(frozen=True, eq=False)
class Node:
    id: str
    #: What is free, by Ray's names.
    resources: dict[str, float]
    #: Each GPU's bytes, by its id in CUDA_VISIBLE_DEVICES.
    cards: dict[str, int] = field(default_factory=dict)

    @property
    def is_mixed(self) -> bool:
        return len(set(self.cards.values())) > 1


@dataclass(frozen=True, eq=False)
class Demand:
    """What each replica of one deployment asks for."""

    name: str
    #: Its block of the config.
    key: str
    placement: Placement
    #: None leaves them to the plan.
    gpus: float | None = 0
    footprint: Footprint | None = None

    @property
    def need(self) -> float:
        return self.footprint.need if self.footprint else 0

    @property
    def pickiness(self) -> int:
        return len(self.placement.resources) + bool(self.placement.accelerator_type)


@dataclass(eq=False)
class Card:
    node: Node
    id: str
    free: int

    @property
    def size(self) -> int:
        return self.node.cards[self.id]


@dataclass
class Seat:
    """Where one replica goes."""

    demand: Demand
    node: Node
    cards: Sequence[Card] = ()
    #: Of each of its cards.
    share: int = 0

    @property
    def gpus(self) -> float:
        return len(self.cards) if self.share == WHOLE else self.share / WHOLE

    @property
    def memory(self) -> float:
        return min((card.size for card in self.cards), default=0) * self.share / WHOLE


def free_cards(node: Node) -> list[Card]:
    """Ray tells only the sum of what is free. It fills one card before it starts on the next."""
    free = round(node.resources.get("GPU", 0) * WHOLE)
    cards = [Card(node, name, min(free - n * WHOLE, WHOLE)) for n, name in enumerate(node.cards)]
    return [card for card in cards if card.free > 0 and card.size]


def lacking_key(node: Node, demands: Sequence[Demand], seats: Sequence[Seat]) -> str | None:
    """The key by which these replicas ask for more than the node has left beside `seats`, GPUs apart."""
    held = [seat.demand for seat in seats if seat.node is node] + list(demands)
    counts = Counter(held)
    for demand in demands:
        own = demand.placement
        if own.accelerator_type and f"accelerator_type:{own.accelerator_type}" not in node.resources:
            return "accelerator_type"
        for name in own.resources:
            if sum(other.placement.resources.get(name, 0) for other in held) > node.resources.get(name, 0) + 1e-6:
                return "resources"
        if counts[demand] > (own.max_replicas_per_node or math.inf):
            return "max_replicas_per_node"
        if own.cpus and sum(other.placement.cpus for other in held) > node.resources.get("CPU", 0) + 1e-6:
            return "cpus"
    return None
