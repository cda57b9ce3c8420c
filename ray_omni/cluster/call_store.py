"""The call store of a cluster. It is one small actor on the head node, which starts when it is first needed."""

import asyncio
from typing import Any

import ray
from ray import serve
from ray.exceptions import ActorDiedError, RayError

from ray_omni.common.errors import Unavailable
from ray_omni.pipeline.control.call_store import MemoryCallStore

#: This allows for the actor's start.
_TIMEOUT_S = 20


class ClusterCallStore:
    def __init__(self) -> None:
        self._name = f"calls-{serve.get_replica_context().app_name}"
        self._actor: Any = None

    async def put(self, key: str, text: str, seconds: float, owner: str = "") -> bool:
        return await self._call("put", key, text, seconds, owner)

    async def claim(self, key: str, owner: str = "") -> str | None:
        return await self._call("claim", key, owner)

    async def _call(self, method: str, *args: Any) -> Any:
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                self._actor = self._actor or await asyncio.to_thread(self._find_or_start)
                return await getattr(self._actor, method).remote(*args)
        except (RayError, TimeoutError) as error:
            if isinstance(error, ActorDiedError):
                self._actor = None
            raise Unavailable("The store of calls and client secrets does not answer. Try again shortly.") from error

    def _find_or_start(self) -> Any:
        store: Any = ray.remote(MemoryCallStore)
        return store.options(
            name=self._name,
            namespace="ray_omni",
            get_if_exists=True,
            # It must outlive the replica that starts it, and that replica's node.
            lifetime="detached",
            resources={"node:__internal_head__": 0.001},
            num_cpus=0,
            max_restarts=-1,
            enable_task_events=False,
        ).remote()
