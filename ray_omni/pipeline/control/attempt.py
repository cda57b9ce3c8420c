"""One try at taking a request through its stages."""

import asyncio
import sys
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

from ray_omni.pipeline.control.journal import Journal
from ray_omni.pipeline.control.routing import INGRESS, Edge
from ray_omni.pipeline.errors import StageLost, TimedOut, Unavailable, error_from_code
from ray_omni.pipeline.protocol.messages import (
    ANSWER,
    AUDIO,
    Abort,
    Chunk,
    Credit,
    Failed,
    Finished,
    Job,
    Progress,
    StageMessage,
)
from ray_omni.pipeline.worker.loop import Lease

#: Leases outlive their attempt by a moment, and the event loop holds tasks only weakly.
_holders: set[asyncio.Task[None]] = set()


class Affinity(NamedTuple):
    """Which conversation a request belongs to, so that it can return to the replica that has its prefix."""

    conversation: int = 0
    is_later_turn: bool = False


class ReplicaSet(Protocol):
    """The ingress's view of the stages' replicas."""

    def lease(self, pool: str, key: str, ingress: str, alone: bool, affinity: Affinity) -> AsyncGenerator[Lease, None]:
        """`Worker.lease` on one replica of the pool. May raise `StageLost`."""

    async def reports(self, pool: str) -> list[dict[str, Any]]:
        """`Worker.report` of each replica that can serve."""


class Attempt:
    def __init__(
        self,
        key: str,
        edges: list[Edge],
        journal: Journal,
        windows: dict[str, int],
        address: str,
        send: Callable[[str, StageMessage], None],
    ) -> None:
        self.key = key
        self.pools = list(dict.fromkeys(edge.source for edge in edges))
        self.leases: dict[str, Lease] = {}
        self.mailbox: asyncio.Queue[StageMessage] = asyncio.Queue()
        #: The pool whose replica died under this attempt, if one did.
        self.crashed: str | None = None
        self._edges = edges
        self._journal = journal
        self._windows = windows
        self._address = address
        self._send = send
        self._held: dict[str, asyncio.Task[None]] = {}
        self._started = False
        self._finished: set[str] = set()
        self._satisfied: set[str] = set()
        self._used: Counter[str] = Counter()
        # The ingress logs codes as they come, so only the vocoder paces them.
        self._limits = {
            edge: windows[edge.stream]
            for edge in edges
            if edge.stream in windows and (edge.target != INGRESS or edge.stream in (ANSWER, AUDIO))
        }

    async def take_leases(
        self, replicas: ReplicaSet, alone: Iterable[str], affinity: Affinity, timeout_s: float
    ) -> None:
        """One order for all requests rules out deadlock. Last stage first keeps the thinker free for text."""
        for pool in reversed(self.pools):
            granted: asyncio.Future[None] = asyncio.get_running_loop().create_future()
            lease = replicas.lease(pool, self.key, self._address, pool in alone, affinity)
            holder = self._held[pool] = asyncio.create_task(self._hold(pool, lease, granted))
            _holders.add(holder)
            holder.add_done_callback(_holders.discard)
            done, _ = await asyncio.wait([granted, holder], timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
            if not done:
                raise Unavailable(f"No {pool} replica had room for {timeout_s:g} s.")
            if holder.done() or self.crashed:
                raise StageLost(f"The {pool} was lost.")

    def address_job(self, job: Job, pool: str) -> Job:
        """The job with its key, its routes and its first credit."""
        routes: dict[str, list[str]] = {}
        for edge in self._edges:
            if edge.source == pool:
                target = self._address if edge.target == INGRESS else self.leases[edge.target].address
                routes.setdefault(edge.stream, []).append(target)
        if pool == "talker":
            routes[AUDIO] = [self._address]
        inputs = [edge.stream for edge in self._edges if edge.target == pool]
        for edge in self._limits:
            self._limits[edge] = self._allowance(edge)
        return replace(
            job,
            key=self.key,
            ingress=self._address,
            routes=routes,
            inputs=inputs,
            limits={edge.stream: limit for edge, limit in self._limits.items() if edge.source == pool},
            report_every=min((self._quantum(name) for name in inputs if name in self._windows), default=1),
        )

    async def follow(self, stall_timeout_s: float) -> None:
        """Log what the stages send, until all have finished."""
        self._started = True
        self.give_credit()
        while self._held:
            try:
                async with asyncio.timeout(stall_timeout_s):
                    message = await self.mailbox.get()
            except TimeoutError:
                raise TimedOut(f"The request made no progress for {stall_timeout_s:g} s.") from None
            self._read(message)
            if self._finished:
                for pool in [pool for pool in self._held if self._is_spent(pool)]:
                    self._release(pool)

    def give_credit(self) -> None:
        for edge, limit in self._limits.items():
            allowance = self._allowance(edge)
            if self._started and edge.source in self._held and allowance - limit >= self._quantum(edge.stream):
                self._limits[edge] = allowance
                self._send(self.leases[edge.source].address, Credit(self.key, {edge.stream: allowance}))

    def close(self) -> None:
        for pool in list(self._held):
            self._release(pool)

    def _read(self, message: StageMessage) -> None:
        if isinstance(message, Chunk):
            self._journal.accept(message)
        elif isinstance(message, Failed):
            raise error_from_code(message.code, message.message, message.param)
        elif isinstance(message, Progress):
            self._used[message.pool] = max(self._used[message.pool], message.used)
            if message.has_all_input:
                self._satisfied.add(message.pool)
            self.give_credit()
        elif isinstance(message, Finished):
            self._finished.add(message.pool)
            self._satisfied.add(message.pool)
            self._journal.record_stage(message.pool, message.timings)
            self.give_credit()

    def _quantum(self, stream: str) -> int:
        return max(1, self._windows[stream] // 4)

    def _allowance(self, edge: Edge) -> int:
        if edge.target in self._finished:
            return sys.maxsize
        read = self._journal.taken[edge.stream] if edge.target == INGRESS else self._used[edge.target]
        return read + self._windows[edge.stream]

    def _is_spent(self, pool: str) -> bool:
        """A stage's objects die with it, so its lease lasts until all its output has been read."""
        return pool in self._finished and all(
            self._journal.streams[edge.stream].complete if edge.target == INGRESS else edge.target in self._satisfied
            for edge in self._edges
            if edge.source == pool
        )

    def _release(self, pool: str) -> None:
        holder = self._held.pop(pool)
        if grant := self.leases.get(pool):
            self._send(grant.address, Abort(self.key))
        else:
            holder.cancel()

    async def _hold(self, pool: str, lease: AsyncGenerator[Lease, None], granted: asyncio.Future[None]) -> None:
        try:
            async with aclosing(lease):
                async for grant in lease:
                    self.leases[pool] = grant
                    granted.set_result(None)
        except StageLost:
            pass
        if pool in self._held and pool in self.leases:
            self.crashed = self.crashed or pool
            self.mailbox.put_nowait(Failed(self.key, pool, StageLost.code, f"The {pool} was lost."))
