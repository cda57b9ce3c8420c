"""Runs a stage: reads its messages, steps it on a thread of its own, and sends what comes out."""

import asyncio
import logging
import math
import os
import sys
import threading
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

import msgspec
import torch

from ray_omni.pipeline.channel import Channel
from ray_omni.pipeline.faults import isolate, public_error
from ray_omni.pipeline.protocol.messages import (
    BULK_SHARE,
    Abort,
    Chunk,
    Cleared,
    Credit,
    Failed,
    Finished,
    Job,
    Lease,
    MakeWay,
    Outbox,
    Pause,
    StageMessage,
)
from ray_omni.pipeline.worker.send_buffer import SendBuffer
from ray_omni.pipeline.worker.stage import Stage

logger = logging.getLogger("ray_omni")

#: How often a stage looks again at requests that could not move, since time alone can make one urgent.
_TICK_S = 0.05
#: How long output may wait to share a message with the next step's.
_HOLD_S = 0.04


@dataclass
class _Leaseholder:
    """An attempt that holds a lease here."""

    ingress: str
    #: Ends the lease. It can be called from any thread.
    release: Callable[[], object]
    #: Lets the next request on probation in. It can be called from any thread.
    end_probation: Callable[[], object]
    #: Whether it came on probation.
    is_suspect: bool
    #: The messages that arrived before its job. This is None once the job has come.
    early: list[StageMessage] | None = field(default_factory=list)


class Worker:
    def __init__(self, stage: Stage, channel: Channel) -> None:
        self.stage = stage
        self.channel = channel
        #: What broke the stage, if anything has.
        self.fault: BaseException | None = None
        self._holders: dict[str, _Leaseholder] = {}
        self._inbox: deque[StageMessage] = deque()
        self._send_buffer = SendBuffer()
        self._sent_at = 0.0
        self._wake = threading.Event()
        self._turn_began: float | None = None
        self._thread: threading.Thread | None = None
        self._stopping = False
        #: The one request that is on probation here holds this lock.
        self._probation = asyncio.Lock()
        self._places = asyncio.Semaphore(stage.capacity or sys.maxsize)
        self._bulk_places = asyncio.Semaphore(math.ceil(BULK_SHARE * (stage.capacity or sys.maxsize)))
        #: How many leases wait for a place.
        self.waiting = 0
        channel.deliver = self._deliver
        stage.send_now = channel.send
        stage.wake = self._wake.set

    async def lease(
        self, key: str, ingress: str, alone: bool = False, is_bulk: bool = False
    ) -> AsyncGenerator[Lease, None]:
        """Hold a lease until an `Abort` comes or the call is cancelled.

        An `alone` lease waits until the one before it has ended or is `Cleared`.
        """
        on_this_loop = asyncio.get_running_loop().call_soon_threadsafe
        released = asyncio.Event()
        with ExitStack() as places, ExitStack() as probation:
            if is_bulk:
                await self._take_place(self._bulk_places, places)
            await self._take_place(self._places, places)
            if alone:
                await self._probation.acquire()
                probation.callback(self._probation.release)
            if self.fault or self._stopping:
                return
            has_suspects = alone and any(holder.is_suspect for holder in list(self._holders.values()))
            self._holders[key] = _Leaseholder(
                ingress,
                release=partial(on_this_loop, released.set),
                end_probation=partial(on_this_loop, probation.close),
                is_suspect=alone,
            )
            try:
                yield Lease(self.channel.address, self.stage.context, has_suspects)
                await released.wait()
            finally:
                self._deliver([Abort(key)])

    async def _take_place(self, places: asyncio.Semaphore, held: ExitStack) -> None:
        self.waiting += 1
        try:
            await places.acquire()
            held.callback(places.release)
        finally:
            self.waiting -= 1

    def ingresses(self) -> set[str]:
        return {holder.ingress for holder in list(self._holders.values())}

    def evict(self, ingress: str | None = None) -> None:
        """End the leases of one ingress, or all of them."""
        self._deliver([Abort(key) for key, holder in list(self._holders.items()) if ingress in (None, holder.ingress)])

    def seconds_in_turn(self) -> float:
        """How long the stage has been in its current step, or 0 between steps."""
        began = self._turn_began
        return 0 if began is None else time.monotonic() - began

    def report(self) -> dict[str, Any]:
        report: dict[str, Any] = {"pid": os.getpid(), "leases": len(self._holders)}
        if self.stage.capacity:
            report |= {"capacity": self.stage.capacity, "waiting": self.waiting}
        return report | self.stage.stats() | {"link": dict(self.channel.counters)}

    def start(self, threads: int | None = None) -> None:
        self._thread = threading.Thread(target=self._run, args=(threads,), name=self.stage.pool, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping = True
        self.evict()
        if self._thread:
            self._thread.join(5)
        self.stage.close()
        self.channel.close()

    @torch.inference_mode()
    def turn(self, hold_s: float = 0) -> bool:
        """Read every message, step once and send. Returns whether any request could move.

        A message costs as much as a small step, so output waits for the next step's if both can leave within `hold_s`,
        or somewhat longer in a stream that is well under way.
        """
        while self._inbox:
            self._read(self._inbox.popleft())
        began = time.monotonic()
        self._send_buffer.add(self.stage.step())
        now = time.monotonic()
        moved = self.stage.has_moved
        # The next step is taken to last as long as this one did.
        wait_if_held = (now - self._sent_at) + (now - began)
        if not moved or wait_if_held >= hold_s * self._send_buffer.patience:
            self._sent_at = now
            self._send(self._send_buffer.take())
        return moved

    def _run(self, threads: int | None) -> None:
        try:
            if threads:
                # A thread's first use of torch takes the number that any thread set last, so that use comes first.
                torch.get_num_threads()
                torch.set_num_threads(threads)
            while not self._stopping:
                self._wake.clear()
                self._turn_began = time.monotonic()
                moved = self.turn(_HOLD_S)
                self._turn_began = None
                if not moved:
                    self._wake.wait(_TICK_S if self.stage.tasks else None)
        except BaseException as error:
            logger.exception("The %s is broken.", self.stage.pool)
            self.fault = error
            self.evict()

    def _deliver(self, messages: list[StageMessage]) -> None:
        for message in messages:
            if isinstance(message, Abort) and (holder := self._holders.pop(message.key, None)):
                holder.release()
        self._inbox.extend(messages)
        self._wake.set()

    def _read(self, message: StageMessage) -> None:
        holder = self._holders.get(message.key)
        if holder is None:
            self.stage.abort(message.key)
        elif isinstance(message, Job):
            if holder.early is not None:
                early = holder.early
                holder.early = None
                self.stage.add(message, lambda params: msgspec.convert(params, self.stage.params_type))
                for held in early:
                    self._read(held)
        elif isinstance(message, Failed):
            self._send({holder.ingress: [message]})
        elif isinstance(message, Cleared):
            holder.end_probation()
        elif holder.early is not None:
            holder.early.append(message)
        elif isinstance(message, Chunk):
            self.stage.feed(message)
        elif isinstance(message, Credit):
            self.stage.add_credit(message)
        elif isinstance(message, Pause):
            self.stage.pause(message)
        elif isinstance(message, MakeWay):
            self.stage.make_way(message)

    def _send(self, outbox: Outbox) -> None:
        # Each request is charged for the time of its sends. A finished one's timings are in its `Finished` message.
        timings = {}
        for message in chain.from_iterable(outbox.values()):
            if task := self.stage.tasks.get(message.key):
                timings[message.key] = task.timings
            elif isinstance(message, Finished):
                timings[message.key] = message.timings

        def send(address: str, messages: Sequence[StageMessage]) -> None:
            seconds = self.channel.send(address, messages)
            for key in timings.keys() & {message.key for message in messages}:
                timings[key]["transfer_s"] += seconds

        # The next stage is served before the ingress, since playback is waiting for that stage.
        ingresses = self.ingresses()
        for address in sorted(outbox, key=ingresses.__contains__):
            isolate(outbox[address], partial(send, address), self._undeliverable)

    def _undeliverable(self, message: StageMessage, error: Exception) -> None:
        if holder := self._holders.get(message.key):
            task = self.stage.tasks.get(message.key)
            shown = public_error(error, "connector", task.job.request_id if task else message.key)
            self.channel.send(holder.ingress, [Failed(message.key, self.stage.pool, shown.code, shown.message)])
