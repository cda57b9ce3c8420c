"""The same stages, hosts and coordinator in one process, without Ray."""

from collections.abc import AsyncGenerator, Mapping
from typing import Any

from ray_omni.pipeline.attempt import Affinity
from ray_omni.pipeline.connector import InlineConnector, Parcel
from ray_omni.pipeline.coordinator import Coordinator
from ray_omni.pipeline.errors import Unavailable
from ray_omni.pipeline.events import Reply, collect
from ray_omni.pipeline.frontend import Frontend
from ray_omni.pipeline.host import Grant, Host
from ray_omni.pipeline.link import Link
from ray_omni.pipeline.request import Request
from ray_omni.pipeline.routing import INGRESS
from ray_omni.pipeline.settings import Settings
from ray_omni.pipeline.stage import Stage


class LocalPipeline(Coordinator):
    """One replica of each pool. Nothing moves until `start`, or until the caller turns the hosts itself."""

    def __init__(self, frontend: Frontend, settings: Settings, stages: Mapping[str, Stage]) -> None:
        self.hosts = {pool: Host(stage, self.connect(pool)) for pool, stage in stages.items()}
        super().__init__(frontend, settings, self, self.connect(INGRESS))

    async def generate(self, request: Request) -> Reply:
        return await collect(self.stream(request))

    def start(self) -> None:
        for host in self.hosts.values():
            host.start()

    def stop(self) -> None:
        for host in self.hosts.values():
            host.stop()

    def connect(self, address: str) -> Link:
        return Link(address, InlineConnector(), self.post)

    def post(self, address: str, keys: list[str], parcel: Parcel) -> None:
        (self.link if address == INGRESS else self.hosts[address].link).receive(keys, parcel)

    def lease(self, pool: str, key: str, ingress: str, alone: bool, affinity: Affinity) -> AsyncGenerator[Grant, None]:
        if self.hosts[pool].fault:
            raise Unavailable(f"The {pool} is broken.")
        return self.hosts[pool].lease(key, ingress, alone)

    async def reports(self, pool: str) -> list[dict[str, Any]]:
        host = self.hosts[pool]
        return [] if host.fault else [{"node": "local", **host.report()}]
