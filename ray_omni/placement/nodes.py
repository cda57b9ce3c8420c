"""A cluster's free resources, what replicas ask of them, and where a plan puts each replica."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from ray_omni.engines.footprint import Footprint
from ray_omni.pipeline.settings import Placement

#: Shares of a GPU are counted in thousandths, so this is a whole GPU.
WHOLE = 1000
#: Ray's amounts are floats. Two that differ by less than this are equal.
EPSILON = 1e-6


@dataclass(frozen=True, eq=False)
class Node:
    id: str
    #: What is free, under Ray's names for resources.
    resources: dict[str, float]
    #: Each GPU's memory in bytes, by its id in CUDA_VISIBLE_DEVICES.
    cards: dict[str, int] = field(default_factory=dict)
    #: Whether all of its cards compute in bfloat16.
    has_bfloat16: bool = True

    @property
    def is_mixed(self) -> bool:
        """Whether the node's cards differ in size."""
        return len(set(self.cards.values())) > 1


@dataclass(frozen=True, eq=False)
class Demand:
    """What each replica of one deployment asks for."""

    name: str
    #: The key of the deployment's block in the config.
    key: str
    placement: Placement
    #: With None, the planner chooses the share.
    gpus: float | None = 0
    footprint: Footprint | None = None

    @property
    def need(self) -> float:
        """The least GPU memory that a replica can run in, in bytes."""
        return self.footprint.need if self.footprint else 0

    @property
    def replicas(self) -> int:
        """How many replicas must fit."""
        return self.placement.replicas.min

    @property
    def constraints(self) -> int:
        """How many things it asks of a node that not every node may have."""
        return len(self.placement.resources) + bool(self.placement.accelerator_type)


@dataclass(eq=False)
class Card:
    node: Node
    id: str
    #: The share of it that is not yet given out, in thousandths.
    free: int

    @property
    def size(self) -> int:
        return self.node.cards[self.id]


@dataclass
class Assignment:
    """Where one replica goes. It has no cards if it runs on the CPU."""

    demand: Demand
    node: Node
    cards: Sequence[Card] = ()
    #: Its share of each of its cards, in thousandths.
    share: int = 0

    @property
    def gpus(self) -> float:
        """What Ray is asked for."""
        return len(self.cards) if self.share == WHOLE else self.share / WHOLE

    @property
    def memory(self) -> float:
        """The bytes that it may use on each of its cards."""
        return min((card.size for card in self.cards), default=0) * self.share / WHOLE


def free_cards(node: Node) -> list[Card]:
    """Ray tells only the sum of what is free. It fills one card before it starts on the next."""
    left = round(node.resources.get("GPU", 0) * WHOLE)
    cards = []
    for name, size in node.cards.items():
        if left > 0 and size:
            cards.append(Card(node, name, min(left, WHOLE)))
        left -= WHOLE
    return cards


def lacking_key(node: Node, demands: Sequence[Demand], assignments: Sequence[Assignment]) -> str | None:
    """The config key by which these replicas ask for more than the node has left. GPUs are not considered here."""
    on_node = [assignment.demand for assignment in assignments if assignment.node is node]
    on_node += demands
    for demand in demands:
        wanted = demand.placement
        if wanted.accelerator_type and f"accelerator_type:{wanted.accelerator_type}" not in node.resources:
            return "accelerator_type"
        for name in wanted.resources:
            total = sum(other.placement.resources.get(name, 0) for other in on_node)
            if total > node.resources.get(name, 0) + EPSILON:
                return "resources"
        if on_node.count(demand) > (wanted.max_replicas_per_node or math.inf):
            return "max_replicas_per_node"
        total_cpus = sum(other.placement.cpus for other in on_node)
        if wanted.cpus and total_cpus > node.resources.get("CPU", 0) + EPSILON:
            return "cpus"
    return None
