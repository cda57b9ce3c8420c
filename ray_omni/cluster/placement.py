"""Places every replica on a node and its GPUs, and works out the shares that a config leaves open."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import product

from ray_omni.cluster.nodes import WHOLE, Card, Demand, Node, Seat, free_cards, lacking_key

#: Where nodes lack different things, the error names the last of these.
_KEYS_OF_FIT = ["accelerator_type", "resources", "max_replicas_per_node", "cpus", "gpus"]
#: Stages that share a card first get this many times their need. The rest goes to their KV caches.
_COMFORT = 1.15

#: Deployments that share cards, and over how many cards their replicas are spread.
_Group = tuple[list[Demand], int]


class NoRoom(Exception):
    def __init__(self, demand: Demand, key: str = "gpus") -> None:
        self.demand, self.key = demand, key


def place(demands: Sequence[Demand], nodes: Sequence[Node]) -> list[Seat]:
    """Seats for the fewest replicas allowed, in the order in which to start them.

    Of the layouts that fit, it prefers the most cards in use, then no tight squeeze, then room for the largest stages.
    """
    fixed = sorted((d for d in demands if d.gpus), key=lambda d: (-d.pickiness, -d.need / min(d.gpus or 1, 1)))
    unset = sorted((d for d in demands if d.gpus is None), key=lambda d: -d.need)
    on_cpus = sorted((d for d in demands if d.gpus == 0), key=lambda d: (-d.pickiness, -d.placement.cpus))
    best: tuple[tuple[float, ...], list[Seat]] | None = None
    refusals, cards = [], sum(len(free_cards(node)) for node in nodes)
    # A stage that shares nothing shows best what is lacking, so that layout is tried even if it cannot fit.
    first, *others = sorted(_groupings(unset), key=lambda groups: (-_spread(groups), -len(groups)))
    for groups in [first, *(groups for groups in others if _spread(groups) <= cards)]:
        if best and best[0][0] > _spread(groups) + sum(
            d.placement.replicas.min * math.ceil(d.gpus or 0) for d in fixed
        ):
            break
        for prefers_large in (True, False) if fixed else (True,):
            try:
                seats = _Seating(nodes).fill(fixed, prefers_large, groups, on_cpus)
            except NoRoom as refusal:
                refusals.append(refusal)
                continue
            score = _score(seats)
            best = best if best and best[0] >= score else (score, seats)
    if not best:
        raise next((refusal for refusal in refusals if refusal.key != "gpus"), refusals[0])
    return best[1]


def _score(seats: Sequence[Seat]) -> tuple[float, ...]:
    on_gpus = sorted((seat for seat in seats if seat.cards), key=lambda seat: -seat.demand.need)
    is_comfortable = all(seat.memory >= _COMFORT * seat.demand.need * 0.98 for seat in on_gpus)
    return len({card for seat in seats for card in seat.cards}), is_comfortable, *(seat.memory for seat in on_gpus)


def _spread(groups: Sequence[_Group]) -> int:
    return sum(cards for _, cards in groups)


def _partitions(demands: Sequence[Demand]) -> Iterator[list[list[Demand]]]:
    if not demands:
        yield []
        return
    for parts in _partitions(demands[1:]):
        yield [[demands[0]], *parts]
        yield from ([[demands[0], *part], *parts[:n], *parts[n + 1 :]] for n, part in enumerate(parts))


def _groupings(demands: Sequence[Demand]) -> Iterator[list[_Group]]:
    def spreads(part: Sequence[Demand]) -> set[int]:
        counts = [demand.placement.replicas.min for demand in part]
        return {math.ceil(count / each) for count in counts for each in range(1, count + 1)}

    for parts in _partitions(demands):
        yield from (list(zip(parts, spread, strict=True)) for spread in product(*map(spreads, parts)))


def _split_card(replicas: Sequence[Demand], size: int, free: int) -> dict[Demand, int]:
    least = {demand: max(math.ceil(demand.need * WHOLE / size), 1) for demand in replicas}
    if (total := sum(least[demand] for demand in replicas)) > free:
        raise NoRoom(replicas[-1])
    caches = {demand: demand.footprint.token_bytes if demand.footprint else 0 for demand in replicas}
    weights = caches if any(caches.values()) else least
    comfort, weight = min(free / total, _COMFORT), sum(weights[demand] for demand in replicas)
    rest = free - comfort * total
    return {demand: int(comfort * least[demand] + rest * weights[demand] / weight + 1e-9) for demand in replicas}


class _Seating:
    def __init__(self, nodes: Sequence[Node]) -> None:
        self._nodes = nodes
        self._cards = [card for node in nodes for card in free_cards(node)]
        self._seats: list[Seat] = []

    def fill(
        self, fixed: Sequence[Demand], prefers_large: bool, groups: Sequence[_Group], on_cpus: Sequence[Demand]
    ) -> list[Seat]:
        for demand in fixed:
            for _ in range(demand.placement.replicas.min):
                self._seat_fixed(demand, prefers_large)
        for group in sorted(groups, key=lambda g: (-max(d.pickiness for d in g[0]), -sum(d.need for d in g[0]))):
            self._seat_group(*group)
        for demand in on_cpus:
            for _ in range(demand.placement.replicas.min):
                self._seats.append(Seat(demand, self._suiting([demand], self._nodes)[0]))
        # Ray gives a fraction the fullest card that has room, so the large ones go first. All go before whole
        # GPUs, which any node would take.
        self._seats.sort(key=lambda seat: (not seat.cards, seat.share == WHOLE, -seat.gpus, -seat.demand.need))
        for node in self._nodes:
            self._replay(node)
        return self._seats

    def _suiting(self, demands: Sequence[Demand], nodes: Sequence[Node]) -> list[Node]:
        lacking = {node: lacking_key(node, demands, self._seats) for node in nodes}
        if None not in lacking.values():
            raise NoRoom(demands[0], max(map(str, lacking.values()), key=_KEYS_OF_FIT.index, default="gpus"))
        return [node for node, key in lacking.items() if key is None]

    def _seat_fixed(self, demand: Demand, prefers_large: bool) -> None:
        count, share = math.ceil(demand.gpus or 0), math.ceil(min(demand.gpus or 0, 1) * WHOLE - 1e-6)
        nodes = self._suiting([demand], self._nodes)
        cards = [
            c for c in self._cards if c.node in nodes and c.free >= share and c.size * share >= demand.need * WHOLE
        ]
        cards.sort(key=lambda card: (card.free, -card.size if prefers_large else card.size))
        for card in cards:
            if len(taken := [other for other in cards if other.node is card.node][:count]) == count:
                for own in taken:
                    own.free -= share
                self._seats.append(Seat(demand, card.node, taken, share))
                return
        raise NoRoom(demand)

    def _seat_group(self, demands: Sequence[Demand], spread: int) -> None:
        left, start = Counter({demand: demand.placement.replicas.min for demand in demands}), len(self._seats)
        pattern = Counter({demand: math.ceil(count / spread) for demand, count in left.items()})
        taken: list[Card] = []
        while replicas := list((left & pattern).elements()):
            left -= pattern
            cards = [card for card in self._cards if card.free and card not in taken]
            nodes = self._suiting(replicas, self._nodes)
            if not (cards := [card for card in cards if card.node in nodes]):
                raise NoRoom(replicas[0])
            taken.append(card := max(cards, key=lambda card: card.size * card.free))
            self._seats += [Seat(demand, card.node, [card]) for demand in replicas]
        # All replicas of a deployment have one share, so it follows from the poorest card.
        shares = _split_card(list(pattern.elements()), min(c.size for c in taken), min(c.free for c in taken))
        for seat in self._seats[start:]:
            seat.share = shares[seat.demand]
            seat.cards[0].free -= seat.share

    def _replay(self, node: Node) -> None:
        """Choose the node's cards as Ray will. Where they differ in size, only Ray's count of them matters."""
        cards = free_cards(node)
        for seat in (seat for seat in self._seats if seat.node is node and seat.cards):
            roomy = sorted((card for card in cards if card.free >= seat.share), key=lambda card: card.free)
            if len(chosen := roomy[: len(seat.cards)]) < len(seat.cards):
                raise NoRoom(seat.demand)
            for card in chosen:
                card.free -= seat.share
            seat.cards = seat.cards if node.is_mixed else chosen
