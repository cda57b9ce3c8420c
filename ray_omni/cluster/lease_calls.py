"""The Serve calls that hold leases, as a stage's replica sees them. `cluster/open_calls.py` is the ingress's side.

Serve counts, limits, routes and drains requests by these calls. But a call takes milliseconds to make, and a request
needs one for each stage before any work can start. So a call stays open when its lease ends, and the ingress can ask
for the next lease in it with one message. A replica keeps such spare calls only while it has room for them.
"""

import asyncio
import math
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import astuple
from typing import Any, NamedTuple

from ray_omni.cluster import transport
from ray_omni.pipeline.protocol.messages import Lease
from ray_omni.pipeline.worker.loop import Worker

#: A spare call ends after this long.
_SPARE_S = 60
#: While more than this share of a replica's places are taken, it has no spare call. So none keeps a request waiting.
_ROOMY_SHARE = 0.75


class LeaseRequest(NamedTuple):
    #: These are for `Worker.lease`.
    key: str
    alone: bool
    is_bulk: bool
    #: See `Affinity.turn`.
    turn: int


class LeaseCalls:
    def __init__(self, worker: Worker, max_requests: int, on_request: Callable[[LeaseRequest], None]) -> None:
        self._worker = worker
        self._pool = worker.stage.pool
        self._on_request = on_request
        self._most_calls = _ROOMY_SHARE * max_requests
        self._loop = asyncio.get_running_loop()
        self._open_calls = 0
        #: By the key of its last lease, what each spare call waits for. None ends the call.
        self._spares: dict[str, asyncio.Future[LeaseRequest | None]] = {}
        transport.publish(lease_again=self._on_lease_again)

    @property
    def may_keep_spares(self) -> bool:
        """Whether any call is open that is spare, or could become so."""
        return bool(self._open_calls and self._most_calls)

    async def serve(self, ingress: str, request: LeaseRequest) -> AsyncGenerator[Lease, None]:
        """One Serve call. It yields its first lease, and tells the ingress of the later ones by messages."""
        self._open_calls += 1
        try:
            self._make_room()
            async with aclosing(self._lease(ingress, request)) as leases:
                async for lease in leases:
                    yield lease
            while later := await self._next_request(ingress, request.key):
                request = later
                async with aclosing(self._lease(ingress, request)) as leases:
                    async for lease in leases:
                        transport.post(ingress, "lease_granted", self._pool, request.key, astuple(lease))
        finally:
            self._open_calls -= 1

    def keep_no_spares(self) -> None:
        """End the spare calls, and every later call with its lease. Serve's drain waits for them all."""
        self._most_calls = 0
        self._make_room()

    def _lease(self, ingress: str, request: LeaseRequest) -> AsyncGenerator[Lease, None]:
        self._on_request(request)
        return self._worker.lease(request.key, ingress, request.alone, request.is_bulk)

    async def _next_request(self, ingress: str, key: str) -> LeaseRequest | None:
        if self._open_calls > self._most_calls or self._worker.fault:
            return None
        wanted = self._loop.create_future()
        self._spares[key] = wanted
        timer = self._loop.call_later(_SPARE_S, self._wake, key, None)
        try:
            transport.post(ingress, "lease_ended", self._pool, key)
            return await wanted
        finally:
            timer.cancel()
            self._spares.pop(key, None)

    def _make_room(self) -> None:
        surplus = math.ceil(self._open_calls - self._most_calls)
        for key in list(self._spares)[: max(surplus, 0)]:
            self._wake(key, None)

    def _on_lease_again(self, key: str, request: Sequence[Any]) -> None:
        self._loop.call_soon_threadsafe(self._wake, key, LeaseRequest(*request))

    def _wake(self, key: str, request: LeaseRequest | None) -> None:
        """A request for a call that has just ended is dropped. The ingress sees that end, and makes a new call."""
        wanted = self._spares.pop(key, None)
        if wanted and not wanted.done():
            wanted.set_result(request)
