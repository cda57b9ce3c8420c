"""One try at taking a request through its stages."""

import asyncio
import math
import sys
import time
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from contextlib import aclosing
from functools import partial
from typing import Any, Literal, Protocol

from ray_omni.common.errors import StageLost, TimedOut, Unavailable, error_from_code
from ray_omni.pipeline.control.feed import Feed
from ray_omni.pipeline.control.journal import STAGE_TOTALS, Journal
from ray_omni.pipeline.control.routing import Edge, Routing
from ray_omni.pipeline.control.tracing import Visit
from ray_omni.pipeline.protocol.graph import INGRESS, Affinity, StreamSpec
from ray_omni.pipeline.protocol.messages import (
    Abort,
    Chunk,
    Cleared,
    Credit,
    Failed,
    Finished,
    Idle,
    Job,
    Lease,
    MakeWay,
    Pause,
    Priority,
    Progress,
    Replay,
    StageMessage,
)

#: Leases outlive their attempt by a moment, and the event loop holds tasks only weakly.
_holders: set[asyncio.Task[None]] = set()
#: A lease whose `Abort` was lost is ended after this long, by the costlier way of cancelling its call.
_RELEASE_S = 2
#: Probation ends after this many new chunks. The first ones may be only what the crashed replica had made and not sent.
_CHUNKS_TO_CLEAR = 3


class ReplicaSet(Protocol):
    """The ingress's view of the stages' replicas."""

    def lease(
        self, pool: str, key: str, ingress: str, alone: bool, is_bulk: bool, affinity: Affinity
    ) -> AsyncGenerator[Lease, None]:
        """`Worker.lease` on one replica of the pool. May raise `StageLost`."""

    async def reports(self, pool: str) -> list[dict[str, Any]]:
        """`Worker.report` of each replica that can serve."""


def _quantum(stream: StreamSpec) -> int:
    """The least progress or credit that is worth a message."""
    return max(1, (stream.window or 0) // 4)


class Attempt:
    def __init__(
        self,
        key: str,
        priority: Priority,
        routing: Routing,
        journal: Journal,
        feeds: Mapping[str, Feed],
        address: str,
        send: Callable[[str, StageMessage], None],
    ) -> None:
        self.key = key
        self.leases: dict[str, Lease] = {}
        #: The stages' messages. A None says only that more input has come.
        self.inbox: asyncio.Queue[StageMessage | None] = asyncio.Queue()
        #: The pool whose replica died under this attempt, if one did.
        self.crashed: str | None = None
        #: The coordinator sets this to `Suspicion.probation` before the leases are taken.
        self.probation: dict[str, bool] = {}
        #: For each pool on probation, how many new chunks have shown its progress.
        self._new_chunks: Counter[str] = Counter()
        self._priority = priority
        self._routing = routing
        self._journal = journal
        self._feeds = feeds
        self._address = address
        self._send = send
        #: For each pool whose lease is not yet released, the task that keeps its call open.
        self._held: dict[str, asyncio.Task[None]] = {}
        self._running = False
        #: When each pool was given its job.
        self._began: dict[str, float] = {}
        #: The timings of each pool that has finished its job.
        self._finished: dict[str, Mapping[str, float]] = {}
        self._has_all_input: set[str] = set()
        #: How many items each pool has consumed of each stream.
        self._consumed: Counter[tuple[str, str]] = Counter()
        #: For each stream that a stage makes, the credit that the stage has been sent.
        self._credit: Counter[str] = Counter()
        #: For each stream that the ingress feeds, how many items have been sent. The end counts as one more.
        self._input_sent: Counter[str] = Counter()
        #: Each pool's latest report that the request cannot move there.
        self._idle: dict[str, Idle] = {}

    async def take_leases(self, replicas: ReplicaSet, affinity: Affinity, timeout_s: float) -> None:
        """Take a lease on one replica of each pool, from the last stage to the first.

        Any one order for all requests rules out deadlock. With this one, a request that waits for a late stage holds no
        place in the early ones.
        """
        is_bulk = self._priority == "bulk"
        for pool in reversed(self._routing.pools):
            granted: asyncio.Future[None] = asyncio.get_running_loop().create_future()
            lease = replicas.lease(pool, self.key, self._address, pool in self.probation, is_bulk, affinity)
            holder = asyncio.create_task(self._hold(pool, lease, granted))
            self._held[pool] = holder
            _holders.add(holder)
            holder.add_done_callback(_holders.discard)
            done, _ = await asyncio.wait([granted, holder], timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
            if not done:
                raise Unavailable(f"No {pool} replica had room for {timeout_s:g} s.")
            if holder.done() or self.crashed:
                raise StageLost(f"The {pool} was lost.")

    def job(self, pool: str, request_id: str, params: Any) -> Job:
        """The pool's job: its routes, its first credit, and what the journal holds from earlier attempts."""
        self._began[pool] = time.time()
        journaled = self._journal.streams
        inputs = self._routing.inputs(pool)
        job = Job(self.key, request_id, self._address, params, inputs=[stream.name for stream in inputs])
        job.priority = self._priority
        job.report_every = {stream.name: _quantum(stream) for stream in inputs if stream.window}
        job.delivered = {name: stream.length for name, stream in journaled.items() if stream.length}
        for _, stream, target in self._routing.outputs(pool):
            name = stream.name
            address = self._address if target == INGRESS else self.leases[target].address
            job.routes.setdefault(name, []).append(address)
            if name in self._routing.readers:
                job.limits[name] = self._limit(name)
                self._credit[name] = job.limits[name]
            if stream.journaled and target == INGRESS and (journaled[name].length or journaled[name].complete):
                job.replays[name] = Replay(journaled[name].read(), journaled[name].finish)
        return job

    async def follow(self, stall_timeout_s: float) -> Literal["finished", "idle"]:
        """Record what the stages send, until all have finished, or until only the caller can make them go on."""
        self._running = True
        for name, feed in self._feeds.items():
            feed.on_change = partial(self._input_came, name)
        for name in {*self._routing.readers, *self._feeds}:
            self.give_credit(name)
        while not self._is_over():
            try:
                async with asyncio.timeout(stall_timeout_s):
                    message = await self.inbox.get()
            except TimeoutError:
                raise TimedOut(f"The request made no progress for {stall_timeout_s:g} s.") from None
            self._read(message)
            if self._finished:
                self._wind_down()
            if self._idle and self._waits_for_caller():
                return "idle"
        return "finished"

    def give_credit(self, name: str) -> None:
        """Let a stream's source go on, as far as its readers now allow."""
        if not self._running:
            return
        if name in self._feeds:
            self._send_input(name)
        elif readers := self._routing.readers.get(name):
            source, stream, _ = readers[0]
            limit = self._limit(name)
            if source in self._held and limit - self._credit[name] >= _quantum(stream):
                self._credit[name] = limit
                self._send(self.leases[source].address, Credit(self.key, {name: limit}))

    def pause(self, seconds: float) -> None:
        self._tell_stages(Pause(self.key, seconds))

    def make_way(self, seconds: float) -> None:
        self._tell_stages(MakeWay(self.key, seconds))

    def close(self) -> None:
        self._running = False
        for pool in list(self._held):
            self._release(pool)

    def visits(self, number: int) -> Iterator[Visit]:
        """Each pool's part so far, given which attempt this is."""
        for pool, began in self._began.items():
            timings = self._finished.get(pool, {})
            outcome = "finished" if timings else "stopped"
            yield Visit(
                pool,
                self.leases[pool].address,
                attempt=number,
                start=timings.get("start", began),
                end=timings.get("end", time.time()),
                first_output=timings.get("first_output"),
                outcome="lost" if pool == self.crashed else outcome,
                totals={name: timings[name] for name in STAGE_TOTALS if name in timings},
            )

    def _tell_stages(self, message: StageMessage) -> None:
        if self._running:
            for pool in self._held:
                self._send(self.leases[pool].address, message)

    def _waits_for_caller(self) -> bool:
        """Whether every stage is idle with nothing on its way to it, while the caller has input to give or to take."""
        working = self._held.keys() - self._finished.keys()
        if not working or not working <= self._idle.keys():
            return False
        for pool in working:
            if any(limit < self._credit[name] for name, limit in self._idle[pool].limits.items()):
                return False
        if any(self._received(edge) < self._sent(edge) for edge in self._routing.edges):
            return False
        streams = self._journal.streams
        return self._journal.has_unread_events or not all(streams[name].complete for name in self._feeds)

    def _sent(self, edge: Edge) -> float:
        """How many items have left by an edge, as of its source's `Idle`. It is infinite if that has finished."""
        if edge.source == INGRESS:
            return self._input_sent[edge.stream.name]
        if edge.source in self._finished:
            return math.inf
        return self._idle[edge.source].sent.get(edge.stream.name, 0)

    def _received(self, edge: Edge) -> float:
        """How many items have arrived by an edge, as of its target's `Idle`. It is infinite if all have."""
        if edge.target == INGRESS:
            stream = self._journal.streams[edge.stream.name]
            return math.inf if stream.complete else stream.length
        if edge.target in self._finished:
            return math.inf
        return self._idle[edge.target].received.get(edge.stream.name, math.inf)

    def _wind_down(self) -> None:
        """Release the leases that are no longer needed, and end any input that no longer matters."""
        for pool in list(self._held):
            if self._is_spent(pool):
                self._release(pool)
        # Once the caller has every result, more input could change nothing, and earlier stages would wait for it.
        if all(self._journal.streams[name].complete for name in self._routing.results):
            for feed in self._feeds.values():
                feed.end()

    def _is_over(self) -> bool:
        """An attempt is over when all its leases are released. If it has no stage, its input is the whole answer."""
        if self._routing.pools:
            return not self._held
        return all(self._journal.streams[name].complete for name in self._feeds)

    def _read(self, message: StageMessage | None) -> None:
        if isinstance(message, Chunk):
            known = self._journal.streams[message.stream].length
            self._journal.accept(message)
            if self.probation and message.offset + len(message.items) > known:
                self._count_progress(message.stream)
        elif isinstance(message, Failed):
            raise error_from_code(message.code, message.message, message.param)
        elif isinstance(message, Progress):
            if message.has_all_input:
                self._has_all_input.add(message.pool)
            for name, count in message.consumed.items():
                self._consumed[message.pool, name] = max(self._consumed[message.pool, name], count)
                self.give_credit(name)
        elif isinstance(message, Idle):
            self._idle[message.pool] = message
        elif isinstance(message, Finished):
            self._finished[message.pool] = message.timings
            self._has_all_input.add(message.pool)
            self._journal.record_stage(message.pool, message.timings)
            for stream in self._routing.inputs(message.pool):
                self.give_credit(stream.name)

    def _count_progress(self, stream: str) -> None:
        """Count a new chunk for each pool on probation whose progress it shows."""
        for pool, can_end in list(self.probation.items()):
            if can_end and not self.crashed and stream in self._routing.witnesses(pool):
                self._new_chunks[pool] += 1
                if self._new_chunks[pool] == _CHUNKS_TO_CLEAR:
                    del self.probation[pool]
                    self._send(self.leases[pool].address, Cleared(self.key))

    def _limit(self, name: str) -> int:
        """How far a stream's source may go, which is a window ahead of its slowest reader."""
        return min(map(self._allowance, self._routing.readers.get(name, ())), default=sys.maxsize)

    def _allowance(self, edge: Edge) -> int:
        _, stream, target = edge
        if target in self._finished or not stream.window:
            return sys.maxsize
        read = self._journal.taken[stream.name] if target == INGRESS else self._consumed[target, stream.name]
        return read + stream.window

    def _input_came(self, name: str) -> None:
        self.give_credit(name)
        self.inbox.put_nowait(None)

    def _send_input(self, name: str) -> None:
        """Every attempt sends the ingress's streams from their start, which is how they are replayed."""
        stream = self._journal.streams[name]
        limit = self._limit(name)
        self._feeds[name].allow(limit)
        start = self._input_sent[name]
        end = min(stream.length, limit)
        is_last = stream.complete and end == stream.length
        sent = end + 1 if is_last else end
        if sent <= start:
            return
        self._input_sent[name] = sent

        chunk = Chunk(self.key, name, start, stream.read(start, end))
        if is_last:
            chunk.finish = "stop"
            chunk.total = end
        for edge in self._routing.outputs(INGRESS):
            if edge.stream.name == name and edge.target in self._held:
                self._send(self.leases[edge.target].address, chunk)

    def _is_spent(self, pool: str) -> bool:
        """A stage's objects die with it, so its lease lasts until all its output has been read."""
        return pool in self._finished and all(map(self._has_arrived, self._routing.outputs(pool)))

    def _has_arrived(self, edge: Edge) -> bool:
        if edge.target == INGRESS:
            return self._journal.streams[edge.stream.name].complete
        return edge.target in self._has_all_input

    def _release(self, pool: str) -> None:
        holder = self._held.pop(pool)
        if lease := self.leases.get(pool):
            self._send(lease.address, Abort(self.key))
            timer = asyncio.get_running_loop().call_later(_RELEASE_S, holder.cancel)
            holder.add_done_callback(lambda _: timer.cancel())
        else:
            holder.cancel()

    async def _hold(self, pool: str, call: AsyncGenerator[Lease, None], granted: asyncio.Future[None]) -> None:
        """The call stays open while the replica holds the request. If it ends unreleased, the replica has died."""
        try:
            async with aclosing(call):
                async for lease in call:
                    self.leases[pool] = lease
                    granted.set_result(None)
        except StageLost:
            pass
        if pool in self._held and pool in self.leases:
            self.crashed = self.crashed or pool
            self.inbox.put_nowait(Failed(self.key, pool, StageLost.code, f"The {pool} was lost."))
