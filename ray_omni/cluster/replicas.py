"""The ingress's view of the stages' replicas, through Serve."""

import asyncio
from collections.abc import AsyncGenerator, Mapping
from typing import Any

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from ray_omni.cluster import transport
from ray_omni.models.family import PoolSpec
from ray_omni.pipeline.errors import StageLost
from ray_omni.pipeline.protocol.graph import Affinity
from ray_omni.pipeline.protocol.messages import Lease

#: Serve keeps a metric for each id that it routes by, so there must not be one for each conversation.
_CONVERSATION_BUCKETS = 4096
_REPORT_TIMEOUT_S = 5


class ServeReplicas:
    def __init__(self, handles: Mapping[str, DeploymentHandle], pools: Mapping[str, PoolSpec]) -> None:
        self._handles = {pool: handle.options(method_name="lease", stream=True) for pool, handle in handles.items()}
        self._sticky = {
            name for name, pool in pools.items() if pool.stage.caches_conversations and pool.settings.replicas.max > 1
        }
        self._app = serve.get_replica_context().app_name

    async def lease(
        self, pool: str, key: str, ingress: str, alone: bool, affinity: Affinity
    ) -> AsyncGenerator[Lease, None]:
        handle = self._handles[pool]
        conversation = str(affinity.conversation % _CONVERSATION_BUCKETS) if pool in self._sticky else ""
        # A first turn has no prefix anywhere, and goes where there is least load.
        if conversation and affinity.is_later_turn:
            handle = handle.options(multiplexed_model_id=conversation)
        call: Any = handle.remote(key, ingress, alone, conversation)
        try:
            async for lease in call:
                yield lease
        except (RayError, RayServeException) as error:
            raise StageLost(f"The {pool} was lost.") from error
        except BaseException:
            call.cancel()
            raise

    async def reports(self, pool: str) -> list[dict[str, Any]]:
        # Not through a handle, whose calls would queue behind the leases of a full replica.
        own = await asyncio.to_thread(transport.addresses, self._app, pool)
        reports = await asyncio.gather(*(transport.ask_report(name, _REPORT_TIMEOUT_S) for name in own))
        return [report for report in reports if report]
