"""Tries the ways in which stages can share cards, and keeps the best that fits."""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

from ray_omni.placement.nodes import Assignment, Demand, Node, free_cards
from ray_omni.placement.packing import HEADROOM, Group, NoRoom, pack

#: Shares are rounded to thousandths, so a stage that has this much of its headroom counts as having all of it.
_ROUNDING = 0.98


class _Score(NamedTuple):
    """How good a layout is. The fields are compared in order, and more is better."""

    cards_in_use: int
    all_have_headroom: bool
    #: Each replica's memory, from the stage that needs most to the one that needs least.
    memories: tuple[float, ...]


def place(demands: Sequence[Demand], nodes: Sequence[Node]) -> list[Assignment]:
    """Place the fewest replicas that the config allows, in the order in which to start them. Raises `NoRoom`."""
    fixed = [demand for demand in demands if demand.gpus]
    on_cpus = [demand for demand in demands if demand.gpus == 0]
    unset = [demand for demand in demands if demand.gpus is None]
    most_fixed_cards = sum(demand.replicas * math.ceil(demand.gpus or 0) for demand in fixed)

    best: list[Assignment] | None = None
    refusals = []
    for groups in _groupings_to_try(unset, nodes):
        if best is not None and _score(best).cards_in_use > most_fixed_cards + _card_count(groups):
            break  # This grouping and all later ones use fewer cards than the best.
        # The stages whose share is fixed can take the large cards or the small ones, and either may be better.
        for prefers_large in [True, False] if fixed else [True]:
            try:
                layout = pack(nodes, fixed, groups, on_cpus, prefers_large)
            except NoRoom as refusal:
                refusals.append(refusal)
                continue
            if best is None or _score(layout) > _score(best):
                best = layout
    if best is None:
        # A lack of something other than GPUs is reported first, since no sharing of cards would mend it.
        raise next((refusal for refusal in refusals if refusal.key != "gpus"), refusals[0])
    return best


def _score(layout: Sequence[Assignment]) -> _Score:
    on_gpus = [assignment for assignment in layout if assignment.cards]
    on_gpus.sort(key=lambda assignment: -assignment.demand.need)
    cards = {card for assignment in on_gpus for card in assignment.cards}
    all_have_headroom = all(own.memory >= HEADROOM * own.demand.need * _ROUNDING for own in on_gpus)
    return _Score(len(cards), all_have_headroom, tuple(assignment.memory for assignment in on_gpus))


def _groupings_to_try(demands: Sequence[Demand], nodes: Sequence[Node]) -> list[list[Group]]:
    """The groupings that have enough cards, from those that use the most cards to those that use the fewest.

    The first one, in which nothing shares, is always kept. If nothing fits, its refusal shows best what is lacking.
    """
    largest_first = sorted(demands, key=lambda demand: -demand.need)
    unshared, *others = sorted(_groupings(largest_first), key=lambda groups: (-_card_count(groups), -len(groups)))
    available = sum(len(free_cards(node)) for node in nodes)
    return [unshared, *(groups for groups in others if _card_count(groups) <= available)]


def _card_count(groups: Sequence[Group]) -> int:
    return sum(group.cards for group in groups)


def _groupings(demands: Sequence[Demand]) -> Iterator[list[Group]]:
    """Every way to divide the deployments into groups, with every useful number of cards for each group."""
    for partition in _partitions(demands):
        for card_counts in product(*map(_useful_card_counts, partition)):
            yield [Group(members, cards) for members, cards in zip(partition, card_counts, strict=True)]


def _useful_card_counts(members: Sequence[Demand]) -> set[int]:
    """The numbers of cards that some member needs if it puts one replica on each, or two, and so on."""
    return {math.ceil(demand.replicas / per_card) for demand in members for per_card in range(1, demand.replicas + 1)}


def _partitions(demands: Sequence[Demand]) -> Iterator[list[list[Demand]]]:
    if not demands:
        yield []
        return
    first, *rest = demands
    for partition in _partitions(rest):
        yield [[first], *partition]
        for index, members in enumerate(partition):
            yield [[first, *members], *partition[:index], *partition[index + 1 :]]
