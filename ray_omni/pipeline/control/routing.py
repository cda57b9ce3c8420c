"""From a plan's stages and streams to the pools and edges of a deployment."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ray_omni.pipeline.protocol.graph import INGRESS, Plan, PoolId, StreamSpec


class Edge(NamedTuple):
    """A stream's way from one pool to another. Either end may be `INGRESS`."""

    source: str
    stream: StreamSpec
    target: str


class Routing:
    def __init__(self, plan: Plan, deployed: Sequence[PoolId]) -> None:
        #: The pools that have work in the plan, by name and in the family's order.
        self.pools = {str(pool): pool for pool in deployed if pool.stage in plan.work}
        self.edges = _edges(plan, self.pools.values())
        named = {end for edge in self.edges for end in (edge.source, edge.target)} | plan.work.keys()
        if unknown := named - self.pools.keys() - {INGRESS}:
            raise ValueError(f"The plan names {sorted(unknown)}, which is not deployed or has no work.")
        #: The streams that stages make for the caller.
        self.results = [stream.name for stream in plan.streams if stream.to_event and stream.source != INGRESS]
        #: The edges that pace each stream with a window. Journaling alone paces nothing.
        self.readers: dict[str, list[Edge]] = {}
        for edge in self.edges:
            if edge.stream.window and (edge.target != INGRESS or edge.stream.to_event):
                self.readers.setdefault(edge.stream.name, []).append(edge)

    def outputs(self, pool: str) -> list[Edge]:
        return [edge for edge in self.edges if edge.source == pool]

    def witnesses(self, pool: str) -> set[str]:
        """The streams that show the ingress a pool's progress: its own, or else those of the pools that it feeds."""
        edges = self.outputs(pool)
        own = {edge.stream.name for edge in edges if edge.target == INGRESS}
        return own or {name for edge in edges for name in self.witnesses(edge.target)}

    def inputs(self, pool: str) -> list[StreamSpec]:
        return [edge.stream for edge in self.edges if edge.target == pool]


def _edges(plan: Plan, pools: Iterable[PoolId]) -> list[Edge]:
    """The plan's streams, and one from each prefill pool that carries its KV cache to the stage's decode pool."""
    prefills = {pool.stage: pool for pool in pools if pool.role == "prefill"}
    edges = [Edge(str(pool), StreamSpec(pool.kv_stream, stage), stage) for stage, pool in prefills.items()]
    for stream in plan.streams:
        for stage in stream.targets:
            goes_to_prefill = stream.is_prompt and stage in prefills
            edges.append(Edge(stream.source, stream, str(prefills[stage]) if goes_to_prefill else stage))
        if stream.reaches_ingress:
            edges.append(Edge(stream.source, stream, INGRESS))
    return edges
