"""Notices a replica that has gone silent, long before Serve or Ray would give it up."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from ray_omni.cluster import transport

CHECK_PERIOD_S = 0.5
#: Checks are counted rather than seconds, so that a stall of the ingress itself accuses nobody.
_CHECKS_TO_SILENCE = 6


class Liveness:
    """Pings the replicas of one pool. A ping is answered beside the stage's step, however long that is."""

    def __init__(self, app: str, pool: str) -> None:
        #: The replicas that have long not answered, while another does.
        self.silent: set[str] = set()
        self._app = app
        self._pool = pool
        self._known: set[str] = set()
        #: The unanswered ping to each replica.
        self._pings: dict[str, asyncio.Task[Any]] = {}
        #: For how many checks each of those has been unanswered.
        self._missed: Counter[str] = Counter()
        #: The calls that are being watched, each with its replica's address if that is known.
        self._waits: dict[asyncio.Timeout, str | None] = {}

    @property
    def responsive(self) -> set[str]:
        return self._known - self.silent

    async def check(self) -> None:
        has_spare = False
        for address in [address for address, ping in self._pings.items() if ping.done()]:
            if self._pings.pop(address).result():
                has_spare = True
            del self._missed[address]
        # With nowhere to go a request is better off waiting, and a stall of all replicas is no fault of one.
        if has_spare:
            self._missed.update(self._pings.keys())
        before = self.silent
        self.silent = {address for address, count in self._missed.items() if count >= _CHECKS_TO_SILENCE}
        for wait, held_at in list(self._waits.items()):
            if held_at in self.silent or (held_at is None and self.silent != before):
                del self._waits[wait]
                wait.reschedule(0)
        self._known = set(await transport.find_addresses(self._app, self._pool))
        for address in self._known - self._pings.keys():
            self._pings[address] = asyncio.create_task(transport.ask_report(address, None))

    @asynccontextmanager
    async def watching(self, address: str | None) -> AsyncIterator[None]:
        """Raises TimeoutError once the replica is silent.

        A call that has no address yet may be on its way to any replica, so it ends whenever `silent` changes.
        """
        async with asyncio.timeout(None) as wait:
            self._waits[wait] = address
            try:
                yield
            finally:
                self._waits.pop(wait, None)
