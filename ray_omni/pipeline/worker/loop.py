"""Runs a stage: reads its messages, steps it on a thread of its own, and sends what comes out."""

import asyncio
import logging
import os
import sys
import threading
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import msgspec
import torch

from ray_omni.pipeline.channel import Channel
from ray_omni.pipeline.faults import isolate, public_error
from ray_omni.pipeline.protocol.messages import (
    Abort,
    Chunk,
    Cleared,
    Credit,
    Failed,
    Finished,
    Job,
    Lease,
    Outbox,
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
class _Tenant:
    """An attempt that holds a lease here."""

    ingress: str
    release: Callable[[], object]
    end_probation: Callable[[], object]
    is_suspect: bool
    #: Messages that overtook the job. None once it has come.
    early: list[StageMessage] | None = field(default_factory=list)


class Worker:
    def __init__(self, stage: Stage, channel: Channel) -> None:
        self.stage = stage
        self.channel = channel
        #: What broke the stage, if anything has.
        self.fault: BaseException | None = None
        self._tenants: dict[str, _Tenant] = {}
        self._inbox: deque[StageMessage] = deque()
        self._send_buffer = SendBuffer()
        self._sent_at = 0.0
        self._wake = threading.Event()
        self._turn_began: float | None = None
        self._thread: threading.Thread | None = None
        self._stopping = False
        self._probation = asyncio.Lock()
        self._places = asyncio.Semaphore(stage.capacity or sys.maxsize)
        #: How many leases wait for a place.
        self.waiting = 0
        channel.deliver = self._deliver
        stage.send_now, stage.wake = channel.send, self._wake.set

    async def lease(self, key: str, ingress: str, alone: bool = False) -> AsyncGenerator[Lease, None]:
        """Hold a lease until an `Abort` comes or the call is cancelled.

        An `alone` lease waits until the one before it has ended or is `Cleared`.
        """
        soon, released = asyncio.get_running_loop().call_soon_threadsafe, asyncio.Event()
        with ExitStack() as probation, await self._take_place():
            if alone:
                await self._probation.acquire()
                probation.callback(self._probation.release)
            if self.fault or self._stopping:
                return
            has_suspects = alone and any(tenant.is_suspect for tenant in list(self._tenants.values()))
            self._tenants[key] = _Tenant(ingress, partial(soon, released.set), partial(soon, probation.close), alone)
            try:
                yield Lease(self.channel.address, self.stage.context, has_suspects)
                await released.wait()
            finally:
                self._deliver([Abort(key)])

    async def _take_place(self) -> ExitStack:
        self.waiting += 1
        try:
            await self._places.acquire()
        finally:
            self.waiting -= 1
        (place := ExitStack()).callback(self._places.release)
        return place

    def ingresses(self) -> set[str]:
        return {tenant.ingress for tenant in list(self._tenants.values())}

    def evict(self, ingress: str | None = None) -> None:
        """End the leases of one ingress, or all of them."""
        self._deliver([Abort(key) for key, tenant in list(self._tenants.items()) if ingress in (None, tenant.ingress)])

    def seconds_in_turn(self) -> float:
        began = self._turn_began
        return 0 if began is None else time.monotonic() - began

    def report(self) -> dict[str, Any]:
        return {
            "pid": os.getpid(),
            "leases": len(self._tenants),
            **({"capacity": self.stage.capacity, "waiting": self.waiting} if self.stage.capacity else {}),
            **self.stage.stats(),
            "link": dict(self.channel.counters),
        }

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
        now, moved = time.monotonic(), self.stage.runnable > 0
        if not moved or (now - self._sent_at) + (now - began) >= hold_s * self._send_buffer.patience:
            self._sent_at = now
            self._send(self._send_buffer.take())
        return moved

    def _run(self, threads: int | None) -> None:
        try:
            if threads:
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
            if isinstance(message, Abort) and (tenant := self._tenants.pop(message.key, None)):
                tenant.release()
        self._inbox.extend(messages)
        self._wake.set()

    def _read(self, message: StageMessage) -> None:
        tenant = self._tenants.get(message.key)
        if tenant is None:
            self.stage.abort(message.key)
        elif isinstance(message, Job):
            if tenant.early is not None:
                early, tenant.early = tenant.early, None
                self.stage.add(message, lambda params: msgspec.convert(params, self.stage.params_type))
                for held in early:
                    self._read(held)
        elif isinstance(message, Failed):
            self._send({tenant.ingress: [message]})
        elif isinstance(message, Cleared):
            tenant.end_probation()
        elif tenant.early is not None:
            tenant.early.append(message)
        elif isinstance(message, Chunk):
            self.stage.feed(message)
        elif isinstance(message, Credit):
            self.stage.add_credit(message)

    def _send(self, outbox: Outbox) -> None:
        messages = [message for some in outbox.values() for message in some]
        timings = {message.key: message.timings for message in messages if isinstance(message, Finished)}
        timings |= {message.key: task.timings for message in messages if (task := self.stage.tasks.get(message.key))}

        def send(address: str, some: Sequence[StageMessage]) -> None:
            seconds = self.channel.send(address, some)
            for key in timings.keys() & {message.key for message in some}:
                timings[key]["transfer_s"] += seconds

        # The next stage before the ingress, since it is what playback is waiting for.
        ingresses = self.ingresses()
        for address in sorted(outbox, key=ingresses.__contains__):
            isolate(outbox[address], partial(send, address), self._undeliverable)

    def _undeliverable(self, message: StageMessage, error: Exception) -> None:
        if tenant := self._tenants.get(message.key):
            task = self.stage.tasks.get(message.key)
            shown = public_error(error, "connector", task.job.request_id if task else message.key)
            self.channel.send(tenant.ingress, [Failed(message.key, self.stage.pool, shown.code, shown.message)])
