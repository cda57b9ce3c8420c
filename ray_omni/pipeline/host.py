"""Runs a stage: takes its mail, steps it on a thread of its own, and sends what comes out."""

import asyncio
import logging
import os
import threading
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from ray_omni.pipeline.faults import isolate, public_error
from ray_omni.pipeline.link import Link
from ray_omni.pipeline.messages import Abort, Chunk, Credit, Failed, Finished, Job, Note, Outbox
from ray_omni.pipeline.stage import Stage
from ray_omni.pipeline.unsent import Unsent

logger = logging.getLogger("ray_omni")

#: How often a stage looks again at requests that could not move, since time alone can make one urgent.
_TICK_S = 0.05
_HOLD_S = 0.04


@dataclass(frozen=True)
class Grant:
    """A place for one attempt in one replica."""

    address: str
    context: int | None


@dataclass
class _Place:
    ingress: str
    release: Callable[[], object]
    #: Notes that overtook the job. None once it has come.
    early: list[Note] | None = field(default_factory=list)


class Host:
    def __init__(self, stage: Stage, link: Link) -> None:
        self.stage = stage
        self.link = link
        #: What broke the stage, if anything has.
        self.fault: BaseException | None = None
        self._places: dict[str, _Place] = {}
        self._inbox: deque[Note] = deque()
        self._unsent = Unsent()
        self._sent_at = 0.0
        self._wake = threading.Event()
        self._turn_began: float | None = None
        self._thread: threading.Thread | None = None
        self._stopping = False
        self._quarantine = asyncio.Lock()
        link.deliver = self._deliver
        stage.send_now = link.send

    async def lease(self, key: str, ingress: str, alone: bool = False) -> AsyncGenerator[Grant, None]:
        """Hold a place until an `Abort` comes or the call is cancelled. Only one `alone` lease is held at a time."""
        loop, released = asyncio.get_running_loop(), asyncio.Event()
        async with self._quarantine if alone else nullcontext():
            if self.fault or self._stopping:
                return
            self._places[key] = _Place(ingress, lambda: loop.call_soon_threadsafe(released.set))
            try:
                yield Grant(self.link.address, self.stage.context)
                await released.wait()
            finally:
                self._deliver([Abort(key)])

    def ingresses(self) -> set[str]:
        return {place.ingress for place in list(self._places.values())}

    def evict(self, ingress: str | None = None) -> None:
        """End the leases of one ingress, or all of them."""
        self._deliver([Abort(key) for key, place in list(self._places.items()) if ingress in (None, place.ingress)])

    def seconds_in_turn(self) -> float:
        began = self._turn_began
        return 0 if began is None else time.monotonic() - began

    def report(self) -> dict[str, Any]:
        return {"pid": os.getpid(), "leases": len(self._places), **self.stage.stats(), "link": dict(self.link.counters)}

    def start(self, threads: int | None = None) -> None:
        self._thread = threading.Thread(target=self._run, args=(threads,), name=self.stage.pool, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping = True
        self.evict()
        if self._thread:
            self._thread.join(5)
        self.stage.close()
        self.link.close()

    @torch.inference_mode()
    def turn(self, hold_s: float = 0) -> bool:
        """Read all the mail, step once and send. Returns whether any request could move.

        A message costs as much as a small step, so output waits for the next step's if both can leave within `hold_s`,
        or somewhat longer in a stream that is well under way.
        """
        while self._inbox:
            self._read(self._inbox.popleft())
        began = time.monotonic()
        self._unsent.add(self.stage.step())
        now, moved = time.monotonic(), self.stage.runnable > 0
        if not moved or (now - self._sent_at) + (now - began) >= hold_s * self._unsent.patience:
            self._sent_at = now
            self._send(self._unsent.take())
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

    def _deliver(self, notes: list[Note]) -> None:
        for note in notes:
            if isinstance(note, Abort) and (place := self._places.pop(note.key, None)):
                place.release()
        self._inbox.extend(notes)
        self._wake.set()

    def _read(self, note: Note) -> None:
        place = self._places.get(note.key)
        if place is None:
            self.stage.abort(note.key)
        elif isinstance(note, Job):
            if place.early is not None:
                early, place.early = place.early, None
                self.stage.add(note)
                for held in early:
                    self._read(held)
        elif isinstance(note, Failed):
            self._send({place.ingress: [note]})
        elif place.early is not None:
            place.early.append(note)
        elif isinstance(note, Chunk):
            self.stage.feed(note)
        elif isinstance(note, Credit):
            self.stage.grant(note)

    def _send(self, outbox: Outbox) -> None:
        notes = [note for some in outbox.values() for note in some]
        timings = {note.key: note.timings for note in notes if isinstance(note, Finished)}
        timings |= {note.key: task.timings for note in notes if (task := self.stage.tasks.get(note.key))}

        def post(address: str, some: Sequence[Note]) -> None:
            seconds = self.link.send(address, list(some))
            for key in timings.keys() & {note.key for note in some}:
                timings[key]["transfer_s"] += seconds

        # The next stage before the ingress, since it is what a listener is waiting for.
        ingresses = self.ingresses()
        for address in sorted(outbox, key=ingresses.__contains__):
            isolate(outbox[address], partial(post, address), self._undeliverable)

    def _undeliverable(self, note: Note, error: Exception) -> None:
        if place := self._places.get(note.key):
            task = self.stage.tasks.get(note.key)
            shown = public_error(error, "connector", task.job.request_id if task else note.key)
            self.link.send(place.ingress, [Failed(note.key, self.stage.pool, shown.code, shown.message)])
