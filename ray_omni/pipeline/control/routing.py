"""From a plan's stages and streams to the pools and edges of a deployment."""

from collections.abc import Sequence
from typing import NamedTuple

from ray_omni.pipeline.protocol.graph import INGRESS, Plan, PoolId, StreamSpec


class Edge(NamedTuple):
    """Its ends are pools' names, or `INGRESS`."""

    source: str
    stream: StreamSpec
    target: str


class Routing:
    def __init__(self, plan: Plan, deployed: Sequence[PoolId]) -> None:
        #: By name, in the family's order.
        self.pools = {str(pool): pool for pool in deployed if pool.stage in plan.work}
        prefills = {pool.stage: pool for pool in self.pools.values() if pool.role == "prefill"}
        self.edges = [Edge(str(pool), StreamSpec(pool.kv_stream, pool.stage), pool.stage) for pool in prefills.values()]
        for stream in plan.streams:
            targets = [str(prefills.get(stage, stage)) if stream.is_prompt else stage for stage in stream.targets]
            if stream.reaches_ingress:
                targets.append(INGRESS)
            self.edges += [Edge(stream.source, stream, target) for target in targets]
        ends = {end for edge in self.edges for end in (edge.source, edge.target)}
        if strangers := (ends | plan.work.keys()) - self.pools.keys() - {INGRESS}:
            raise ValueError(f"The plan names {sorted(strangers)}, which is not deployed or has no work.")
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
        """The nearest streams by which the ingress sees that a pool makes progress."""
        edges = self.outputs(pool)
        own = {edge.stream.name for edge in edges if edge.target == INGRESS}
        return own or {name for edge in edges for name in self.witnesses(edge.target)}

    def inputs(self, pool: str) -> list[StreamSpec]:
        return [edge.stream for edge in self.edges if edge.target == pool]
