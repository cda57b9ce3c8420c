"""The same stages, workers and coordinator in one process, without Ray."""

from collections.abc import AsyncGenerator, AsyncIterable, Sequence
from typing import Any

from ray_omni.common.errors import Unavailable
from ray_omni.pipeline.channel import Channel
from ray_omni.pipeline.connector import InlineConnector, Parcel
from ray_omni.pipeline.control.coordinator import Coordinator
from ray_omni.pipeline.control.frontend import Frontend
from ray_omni.pipeline.protocol.events import Reply, collect
from ray_omni.pipeline.protocol.graph import INGRESS, Affinity
from ray_omni.pipeline.protocol.messages import Lease
from ray_omni.pipeline.protocol.request import Request
from ray_omni.pipeline.settings import Flow
from ray_omni.pipeline.worker.loop import Worker
from ray_omni.pipeline.worker.stage import Stage


class LocalPipeline(Coordinator):
    """One replica of each pool. Nothing moves until `start`, or until the caller turns the workers itself."""

    def __init__(self, frontend: Frontend, flow: Flow, stages: Sequence[Stage], device: str = "cpu") -> None:
        self._location = {"node": "local", "device": device}
        self.workers = {stage.pool: Worker(stage, self.connect(stage.pool)) for stage in stages}
        super().__init__(frontend, [stage.pool_id for stage in stages], flow, self, self.connect(INGRESS))

    async def generate(self, request: Request, more: AsyncIterable[str] | None = None) -> Reply:
        return await collect(self.stream(request, more))

    def start(self) -> None:
        for worker in self.workers.values():
            worker.start()

    def stop(self) -> None:
        for worker in self.workers.values():
            worker.stop()

    def connect(self, address: str) -> Channel:
        return Channel(address, InlineConnector(), self.transport)

    def transport(self, address: str, keys: list[str], parcel: Parcel) -> None:
        (self.channel if address == INGRESS else self.workers[address].channel).receive(keys, parcel)

    def lease(
        self, pool: str, key: str, ingress: str, alone: bool, is_bulk: bool, affinity: Affinity
    ) -> AsyncGenerator[Lease, None]:
        if self.workers[pool].fault:
            raise Unavailable(f"The {pool} is broken.")
        return self.workers[pool].lease(key, ingress, alone, is_bulk)

    async def reports(self, pool: str) -> list[dict[str, Any]]:
        worker = self.workers[pool]
        return [] if worker.fault else [worker.report() | self._location]
