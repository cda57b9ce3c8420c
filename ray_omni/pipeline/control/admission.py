"""Which requests an ingress takes, when their media may be prepared, and how it stops."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass

from ray_omni.common.budget import Budget
from ray_omni.common.errors import OmniError, Overloaded, Unavailable
from ray_omni.pipeline.control.calls import OpenCalls
from ray_omni.pipeline.control.priority import in_call
from ray_omni.pipeline.settings import Flow

#: How many requests have their media prepared at once. With two, one large video holds up nobody.
_PREPARERS = 2
_DRAIN_POLL_S = 0.05
#: Parked requests hold only their journals. For each of `flow.max_requests`, this many of them are not counted.
_PARKED_PER_PLACE = 8


@dataclass(eq=False)
class Ticket:
    """One admitted request."""

    #: The size of its decoded media and their features. It keeps them to its end, so that it can be tried again.
    media_bytes: int = 0


#: This is set by a caller that admits a request before it builds it, so that the request is not counted twice.
current_ticket: ContextVar[Ticket | None] = ContextVar("current_ticket", default=None)
#: This is set for speculative work, such as a draft answer. If the work is cancelled before the event is set, it is
#: not counted or logged.
confirmation: ContextVar[asyncio.Event | None] = ContextVar("confirmation", default=None)


def shutting_down() -> Unavailable:
    return Unavailable("The server is shutting down. Try again shortly.")


class Admission:
    def __init__(self, flow: Flow) -> None:
        self.on_refusal: Callable[[OmniError], None] = lambda error: None
        #: This is set when a drain is over. Whatever is still open must then end.
        self.closed = asyncio.Event()
        self.calls = OpenCalls(flow)
        #: The bytes of the bodies that are being read, or whose requests are running.
        self.uploads = Budget(lambda: flow.max_upload_bytes)
        self._flow = flow
        self._is_draining = False
        #: The requests whose replies are not yet wholly sent. They hold media, and a drain waits for them.
        self._open: set[Ticket] = set()
        #: Those of them that count against `flow.max_requests`.
        self._in_flight: set[Ticket] = set()
        #: Those of these that wait for their callers, and hold no place in any stage.
        self._parked: set[Ticket] = set()
        #: Those whose media are being decoded.
        self._preparing: set[Ticket] = set()
        #: Those that wait for a turn to decode, in order of arrival.
        self._waiting: dict[Ticket, asyncio.Event] = {}

    @property
    def in_flight(self) -> int:
        uncounted = min(len(self._parked), _PARKED_PER_PLACE * self._flow.max_requests)
        return len(self._in_flight) - uncounted

    @property
    def media_bytes(self) -> int:
        return sum(ticket.media_bytes for ticket in self._open)

    def status(self) -> dict[str, int]:
        return {
            "in_flight": self.in_flight,
            "parked": len(self._parked),
            "calls": len(self.calls),
            "max_calls": self.calls.limit,
            "media_bytes": self.media_bytes,
            "upload_bytes": self.uploads.used,
            "call_bytes": self.calls.held_bytes,
        }

    def check_open(self) -> None:
        if self._is_draining:
            raise shutting_down()

    def check(self) -> None:
        """Refuse a request that `admit` would refuse, without taking a place."""
        try:
            self.check_open()
            # A call has been admitted as a whole, so other work never gets its turns refused.
            if self.in_flight >= self._flow.max_requests and not in_call.get():
                raise Overloaded("Too many requests are in flight. Try again shortly.")
        except OmniError as error:
            self.on_refusal(error)
            raise

    @contextmanager
    def admit(self) -> Iterator[Ticket]:
        """Hold a place for the length of the block. A request that already has one keeps it."""
        if ticket := current_ticket.get():
            if self.closed.is_set():
                raise shutting_down()
            yield ticket
            return
        self.check()
        ticket = Ticket()
        self._open.add(ticket)
        self._in_flight.add(ticket)
        try:
            yield ticket
        finally:
            self._open.remove(ticket)
            self.finish(ticket)

    def finish(self, ticket: Ticket) -> None:
        """Give up the request's place now: a client may send its next request the moment this one's reply ends."""
        self._in_flight.discard(ticket)
        self._parked.discard(ticket)
        self.end_preparing(ticket)

    @contextmanager
    def parked(self, ticket: Ticket) -> Iterator[None]:
        """Lend the request's place to others for the length of the block. It gets that back, whatever the load."""
        self._parked.add(ticket)
        try:
            yield
        finally:
            self._parked.discard(ticket)

    async def begin_preparing(self, ticket: Ticket) -> None:
        """Wait for a turn, and for the others' media to be within the budget.

        A request that has begun never waits again, so none can deadlock, and the last to begin may pass the budget.
        """
        if ticket in self._preparing:
            return
        if in_call.get() and len(self._preparing) < 2 * _PREPARERS:
            self._preparing.add(ticket)  # A call does not queue behind files. Its media have a budget of their own.
            return
        turn = asyncio.Event()
        self._waiting[ticket] = turn
        self._give_turns()
        try:
            async with asyncio.timeout(self._flow.stall_timeout_s):
                await turn.wait()
        except TimeoutError:
            raise Overloaded("Other requests' media fill the server (flow.max_media_bytes). Try again.") from None
        finally:
            self._waiting.pop(ticket, None)
        if self.closed.is_set():
            raise shutting_down()

    def end_preparing(self, ticket: Ticket) -> None:
        self._preparing.discard(ticket)
        self._give_turns()

    async def drain(self, timeout_s: float) -> None:
        """Refuse new requests, and give the open ones this long to end."""
        self._is_draining = True
        await self.until_empty(timeout_s)
        self.closed.set()
        for turn in self._waiting.values():
            turn.set()

    async def until_empty(self, timeout_s: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while self._open:  # noqa: ASYNC110
                    await asyncio.sleep(_DRAIN_POLL_S)

    def _give_turns(self) -> None:
        while self._waiting and len(self._preparing) < _PREPARERS and self.media_bytes < self._flow.max_media_bytes:
            ticket = next(iter(self._waiting))
            self._preparing.add(ticket)
            self._waiting.pop(ticket).set()
