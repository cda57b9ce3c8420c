"""A plan as a table for a person to read."""

from rich.table import Table

from ray_omni.cluster.gpu_plan import GpuPlan
from ray_omni.cluster.nodes import Seat
from ray_omni.engines.footprint import GIB
from ray_omni.pipeline.protocol.graph import INGRESS

#: A request's prompt and answer, for counting how many fit.
REQUEST_TOKENS = 2048


def plan_table(plan: GpuPlan, order: list[str]) -> Table:
    caption = f"Memory is in GiB on each card. A request is taken to have {REQUEST_TOKENS:,} tokens."
    table = Table("stage", "card", box=None, pad_edge=False, caption=caption, caption_justify="left")
    for heading in "gpus", "weights", "working", "KV cache", "tokens", "requests", "spare":
        table.add_column(heading, justify="right")
    seats = [seat for seat in plan.seats if seat.demand.name != INGRESS]
    for seat in sorted(seats, key=lambda seat: order.index(seat.demand.name)):
        table.add_row(seat.demand.name, *_cells(seat, names_nodes=len(plan.nodes) > 1))
    return table


def _cells(seat: Seat, names_nodes: bool) -> list[str]:
    if not seat.cards:
        return [f"{seat.demand.gpus:g} GPUs of a node to come" if seat.demand.gpus else "CPU"]
    node, ids = f"{seat.node.id[:8]}:" * names_nodes, ",".join(card.id for card in seat.cards)
    cells = [f"{node}{ids} ({seat.cards[0].size / GIB:.1f})", f"{seat.gpus:g}"]
    if not (footprint := seat.demand.footprint):
        return cells
    tokens, most = footprint.cache_tokens(seat.memory), getattr(seat.demand.placement, "max_requests", 1)
    cache = [f"{tokens * footprint.token_bytes / GIB:.2f}", f"{tokens:,}"] if tokens else ["", ""]
    requests = min(max(tokens // REQUEST_TOKENS, 1), most) if tokens else most
    sizes = (f"{size / GIB:.2f}" for size in (footprint.weights, footprint.working))
    return [*cells, *sizes, *cache, str(requests), f"{1 - footprint.need / seat.memory:.0%}"]
