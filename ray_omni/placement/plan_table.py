"""A plan as a table for a person to read."""

from rich.table import Table

from ray_omni.engines.footprint import GIB, Footprint
from ray_omni.pipeline.protocol.graph import INGRESS
from ray_omni.placement.nodes import Assignment
from ray_omni.placement.planner import GpuPlan

#: To count how many requests fit, each is taken to have this many tokens in its prompt and its answer.
REQUEST_TOKENS = 2048


def plan_table(plan: GpuPlan, order: list[str]) -> Table:
    """`order` has the pools' names, as the rows are to have them."""
    caption = f"Memory is in GiB on each card. A request is taken to have {REQUEST_TOKENS:,} tokens."
    table = Table("stage", "card", box=None, pad_edge=False, caption=caption, caption_justify="left")
    for heading in ("gpus", "weights", "working", "KV cache", "tokens", "requests", "spare"):
        table.add_column(heading, justify="right")
    of_stages = [assignment for assignment in plan.assignments if assignment.demand.name != INGRESS]
    for assignment in sorted(of_stages, key=lambda assignment: order.index(assignment.demand.name)):
        cells = _place_cells(assignment, names_node=len(plan.nodes) > 1)
        if assignment.cards and assignment.demand.footprint:
            cells += _memory_cells(assignment, assignment.demand.footprint)
        table.add_row(assignment.demand.name, *cells)
    return table


def _place_cells(assignment: Assignment, names_node: bool) -> list[str]:
    if not assignment.cards:
        gpus = assignment.demand.gpus
        return [f"{gpus:g} GPUs of a node to come" if gpus else "CPU"]
    node = f"{assignment.node.id[:8]}:" if names_node else ""
    ids = ",".join(card.id for card in assignment.cards)
    return [f"{node}{ids} ({assignment.cards[0].size / GIB:.1f})", f"{assignment.gpus:g}"]


def _memory_cells(assignment: Assignment, footprint: Footprint) -> list[str]:
    requests = getattr(assignment.demand.placement, "max_requests", 1)
    cache = ["", ""]
    if tokens := footprint.cache_tokens(assignment.memory):
        cache = [f"{tokens * footprint.token_bytes / GIB:.2f}", f"{tokens:,}"]
        requests = min(requests, max(tokens // REQUEST_TOKENS, 1))
    spare = 1 - footprint.need / assignment.memory
    return [f"{footprint.weights / GIB:.2f}", f"{footprint.working / GIB:.2f}", *cache, str(requests), f"{spare:.0%}"]
