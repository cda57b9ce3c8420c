"""The ingress's view of the stages' replicas, through Serve."""

import asyncio
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing, nullcontext
from functools import partial
from typing import Any

from ray import serve
from ray.serve.handle import DeploymentHandle

from ray_omni.cluster import transport
from ray_omni.cluster.lease_calls import LeaseRequest
from ray_omni.cluster.liveness import CHECK_PERIOD_S, Liveness
from ray_omni.cluster.open_calls import PoolCalls
from ray_omni.cluster.periodic import repeat
from ray_omni.common.budget import Budget
from ray_omni.parts.stage_spec import PoolSpec
from ray_omni.pipeline.protocol.graph import Affinity
from ray_omni.pipeline.protocol.messages import BULK_SHARE, Lease

_REPORT_TIMEOUT_S = 5
#: How long a turn waits to learn where its conversation is.
_SEARCH_TIMEOUT_S = 0.5


class ServeReplicas:
    def __init__(self, handles: Mapping[str, DeploymentHandle], pools: Mapping[str, PoolSpec], ingresses: int) -> None:
        """`ingresses` is how many ingress replicas share the stages' places."""
        self._app = serve.get_replica_context().app_name
        self._liveness = {pool: Liveness(self._app, pool) for pool in pools}
        self._calls = {pool: PoolCalls(pool, handles[pool], self._liveness[pool]) for pool in pools}
        several = [name for name, pool in pools.items() if pool.settings.replicas.max > 1]
        self._sticky = {name for name in several if pools[name].stage.caches_conversations}
        self._checks = [asyncio.create_task(repeat(CHECK_PERIOD_S, self._liveness[name].check)) for name in several]
        self._bulk_places = {name: Budget(partial(self._bulk_limit, pool, ingresses)) for name, pool in pools.items()}
        on_this_loop = asyncio.get_running_loop().call_soon_threadsafe
        transport.publish(
            lease_granted=lambda pool, *args: on_this_loop(self._calls[pool].on_granted, *args),
            lease_ended=lambda pool, *args: on_this_loop(self._calls[pool].on_ended, *args),
        )

    async def lease(
        self, pool: str, key: str, ingress: str, alone: bool, is_bulk: bool, affinity: Affinity
    ) -> AsyncGenerator[Lease, None]:
        # Bulk requests wait here. In Serve's queue, they would be ahead of any call that came after them.
        async with self._bulk_places[pool].holding(1) if is_bulk else nullcontext():
            affinity = affinity if pool in self._sticky else Affinity()
            # A first turn has no prefix anywhere, and goes where there is least load.
            homes = await self._find(self._liveness[pool], affinity.previous_turn) if affinity.previous_turn else []
            request = LeaseRequest(key, alone, is_bulk, affinity.turn)
            async with aclosing(self._calls[pool].lease(ingress, request, homes)) as leases:
                async for lease in leases:
                    yield lease

    def _bulk_limit(self, pool: PoolSpec, ingresses: int) -> float:
        replicas = max(len(self._liveness[str(pool.id)].responsive), 1)
        return BULK_SHARE * pool.settings.max_requests * replicas / ingresses

    async def reports(self, pool: str) -> list[dict[str, Any]]:
        # Not through a handle, whose calls would queue behind the leases of a full replica.
        own = await transport.find_addresses(self._app, pool)
        own = [address for address in own if address not in self._liveness[pool].silent]
        reports = await asyncio.gather(*(transport.ask_report(name, _REPORT_TIMEOUT_S) for name in own))
        return [report for report in reports if report]

    async def _find(self, liveness: Liveness, turn: int) -> list[str]:
        """The replicas are asked, since the turn may have come through another ingress a moment ago."""
        addresses = list(liveness.responsive)
        found = await asyncio.gather(*(transport.ask(name, _SEARCH_TIMEOUT_S, "has_turn", turn) for name in addresses))
        return [address for address, has_it in zip(addresses, found, strict=True) if has_it]
