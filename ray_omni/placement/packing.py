"""Puts replicas on nodes and cards, once it is settled which stages share cards."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ray_omni.placement.nodes import EPSILON, WHOLE, Assignment, Card, Demand, Node, free_cards, lacking_key

#: Stages that share a card first get this many times their need. The rest of the card goes to their KV caches.
HEADROOM = 1.15
#: Where nodes lack different things, the error names the one that is last here, since that node came closest.
_KEYS_OF_FIT = ["accelerator_type", "resources", "max_replicas_per_node", "cpus", "gpus"]


class Group(NamedTuple):
    """Deployments that share cards."""

    demands: Sequence[Demand]
    #: How many cards their replicas are spread over.
    cards: int


class NoRoom(Exception):
    """A replica of `demand` fits nowhere, for want of what its config `key` asks for."""

    def __init__(self, demand: Demand, key: str = "gpus") -> None:
        self.demand = demand
        self.key = key


def pack(
    nodes: Sequence[Node],
    fixed: Sequence[Demand],
    groups: Sequence[Group],
    on_cpus: Sequence[Demand],
    prefers_large: bool,
) -> list[Assignment]:
    """Place those whose `gpus` the config has `fixed`, then the `groups`, and then those with no GPU.

    Within each of these, the replicas that are hardest to place go first.
    """
    packer = _Packer(nodes)
    for demand in sorted(fixed, key=lambda demand: (-demand.constraints, -_least_card_size(demand))):
        for _ in range(demand.replicas):
            packer.add_fixed(demand, prefers_large)
    for group in sorted(groups, key=_difficulty, reverse=True):
        packer.add_group(group)
    for demand in sorted(on_cpus, key=lambda demand: (-demand.constraints, -demand.placement.cpus)):
        for _ in range(demand.replicas):
            packer.add_on_cpu(demand)

    assignments = sorted(packer.assignments, key=_start_order)
    for node in nodes:
        _choose_cards_as_ray_will(node, assignments)
    return assignments


class _Packer:
    def __init__(self, nodes: Sequence[Node]) -> None:
        self.assignments: list[Assignment] = []
        self._nodes = nodes
        self._cards = [card for node in nodes for card in free_cards(node)]

    def add_on_cpu(self, demand: Demand) -> None:
        self.assignments.append(Assignment(demand, self._nodes_that_suit([demand])[0]))

    def add_fixed(self, demand: Demand, prefers_large: bool) -> None:
        """Place one replica on the fullest cards that can take it. Several cards must be on one node."""
        gpus = demand.gpus or 0
        count = math.ceil(gpus)
        share = math.ceil(min(gpus, 1) * WHOLE - EPSILON)
        nodes = self._nodes_that_suit([demand])

        def can_take_it(card: Card) -> bool:
            return card.node in nodes and card.free >= share and card.size * share >= demand.need * WHOLE

        cards = [card for card in self._cards if can_take_it(card)]
        cards.sort(key=lambda card: (card.free, -card.size if prefers_large else card.size))
        for node in (card.node for card in cards):
            chosen = [card for card in cards if card.node is node][:count]
            if len(chosen) == count:
                for card in chosen:
                    card.free -= share
                self.assignments.append(Assignment(demand, node, chosen, share))
                return
        raise NoRoom(demand)

    def add_group(self, group: Group) -> None:
        """Put the same mix of replicas on one card after another, and then divide each card among them."""
        unplaced = Counter({demand: demand.replicas for demand in group.demands})
        per_card = Counter({demand: math.ceil(demand.replicas / group.cards) for demand in group.demands})
        first_new = len(self.assignments)
        used: list[Card] = []
        while unplaced:
            replicas = list((unplaced & per_card).elements())
            unplaced -= per_card
            card = self._roomiest_card(replicas, besides=used)
            used.append(card)
            self.assignments += [Assignment(demand, card.node, [card]) for demand in replicas]

        # All replicas of a deployment have the same share, so it follows from the smallest and the fullest card.
        size = min(card.size for card in used)
        free = min(card.free for card in used)
        shares = _divide_card(list(per_card.elements()), size, free)
        for assignment in self.assignments[first_new:]:
            assignment.share = shares[assignment.demand]
            assignment.cards[0].free -= assignment.share

    def _roomiest_card(self, replicas: Sequence[Demand], besides: Sequence[Card]) -> Card:
        nodes = self._nodes_that_suit(replicas)
        cards = [card for card in self._cards if card.free and card.node in nodes and card not in besides]
        if not cards:
            raise NoRoom(replicas[0])
        return max(cards, key=lambda card: card.size * card.free)

    def _nodes_that_suit(self, replicas: Sequence[Demand]) -> list[Node]:
        """The nodes that have all that these replicas ask for together, GPUs apart."""
        lacking = {node: lacking_key(node, replicas, self.assignments) for node in self._nodes}
        suitable = [node for node, key in lacking.items() if key is None]
        if not suitable:
            keys = [key for key in lacking.values() if key]
            raise NoRoom(replicas[0], max(keys, key=_KEYS_OF_FIT.index, default="gpus"))
        return suitable


def _least_card_size(demand: Demand) -> float:
    """The smallest card on which a fixed share holds a replica."""
    return demand.need / min(demand.gpus or 1, 1)


def _difficulty(group: Group) -> tuple[int, float]:
    return max(demand.constraints for demand in group.demands), sum(demand.need for demand in group.demands)


def _divide_card(replicas: Sequence[Demand], size: int, free: int) -> dict[Demand, int]:
    """Each deployment's share of a card of `size` bytes, of which `free` thousandths are free."""
    least = {demand: max(math.ceil(demand.need * WHOLE / size), 1) for demand in replicas}
    total = sum(least[demand] for demand in replicas)
    if total > free:
        raise NoRoom(replicas[-1])
    headroom = min(free / total, HEADROOM)

    # The rest is divided so that every KV cache gains the same number of tokens. With no cache, it goes by need.
    weights = {demand: demand.footprint.token_bytes if demand.footprint else 0 for demand in replicas}
    if not any(weights.values()):
        weights = least
    total_weight = sum(weights[demand] for demand in replicas)
    rest = free - headroom * total
    return {demand: int(headroom * least[demand] + rest * weights[demand] / total_weight + 1e-9) for demand in replicas}


def _start_order(assignment: Assignment) -> tuple[bool, bool, float, float]:
    """Fractions of a GPU start first, then whole GPUs, and then the replicas with none.

    Ray gives a fraction the fullest card that has room, so the large fractions go before the small ones.
    """
    return not assignment.cards, assignment.share == WHOLE, -assignment.gpus, -assignment.demand.need


def _choose_cards_as_ray_will(node: Node, assignments: Sequence[Assignment]) -> None:
    """Check that Ray's own choice of cards leaves room for every replica, and put that choice in the plan.

    On a node whose cards differ, each replica swaps Ray's choice for the plan's, so the plan's cards stay.
    """
    cards = free_cards(node)
    for assignment in assignments:
        if assignment.node is not node or not assignment.cards:
            continue
        with_room = [card for card in cards if card.free >= assignment.share]
        chosen = sorted(with_room, key=lambda card: card.free)[: len(assignment.cards)]
        if len(chosen) < len(assignment.cards):
            raise NoRoom(assignment.demand)
        for card in chosen:
            card.free -= assignment.share
        if not node.is_mixed:
            assignment.cards = chosen
