"""Reads the bodies of requests, within a limit on each one's size and time, and one budget for them all."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from starlette.types import Receive

from ray_omni.common.budget import Budget
from ray_omni.common.errors import Overloaded, ReadTimeout, TooLarge
from ray_omni.pipeline.settings import Flow

#: A body up to this size never waits for the budget.
_TINY_BYTES = 64 * 2**10
#: A body over this size leaves `_KEPT_SHARE` of the budget free, so that large uploads hold up no spoken question.
_LARGE_BYTES = 4 * 2**20
_KEPT_SHARE = 1 / 8
#: A client earns a second for each so many bytes, so one that sends a byte now and then still times out.
_BYTES_PER_SECOND = 2048
#: For each of `flow.max_requests`, this many bodies may be unfinished. Past that, the longest silent one is given up.
_UNFINISHED_PER_PLACE = 16


@dataclass
class _IncomingBody:
    #: Whether its sender's credentials have yet to be checked.
    is_unverified: bool
    pieces: deque[bytes] = field(default_factory=deque)
    size: int = 0
    #: Its share of the budget.
    share: int = 0


class Bodies:
    def __init__(self, budget: Budget, flow: Flow, max_body_bytes: int) -> None:
        self._budget = budget
        self._flow = flow
        self._max_body_bytes = max_body_bytes
        #: The timeout of each read that is waiting for its client, oldest first.
        self._reads: dict[asyncio.Timeout, None] = {}

    @asynccontextmanager
    async def read(
        self, declared_bytes: int, receive: Receive, is_unverified: bool
    ) -> AsyncIterator[deque[bytes] | None]:
        """Give the body's pieces, or None if the client has left. The body is counted until the block ends."""
        body = _IncomingBody(is_unverified)
        try:
            self._check_size(body, declared_bytes)
            if declared_bytes > _TINY_BYTES:
                await self._take_share(body, declared_bytes)
            is_whole = await self._receive_all(body, receive)
            if body.share > body.size:
                self._budget.give_back(body.share - body.size)
                body.share = body.size
            yield body.pieces if is_whole else None
        finally:
            body.pieces.clear()
            self._budget.give_back(body.share)

    async def _receive_all(self, body: _IncomingBody, receive: Receive) -> bool:
        now = asyncio.get_running_loop().time
        patience_s = self._flow.read_timeout_s
        deadline = now() + patience_s
        while True:
            message = await self._next_message(receive, deadline)
            if message["type"] != "http.request":
                return False
            piece = message.get("body", b"")
            body.pieces.append(piece)
            body.size += len(piece)
            self._check_size(body, body.size)
            if not message.get("more_body"):
                return True
            deadline = min(deadline + len(piece) / _BYTES_PER_SECOND, now() + patience_s)
            if body.size > _TINY_BYTES and not body.share:
                # A body of unknown length takes the most that it could need, since two that grew could deadlock.
                await self._take_share(body, self._max_body_bytes)
                deadline = now() + patience_s

    async def _next_message(self, receive: Receive, deadline: float) -> dict:
        if len(self._reads) >= _UNFINISHED_PER_PLACE * self._flow.max_requests:
            oldest = next(iter(self._reads))
            del self._reads[oldest]
            if not oldest.expired():
                oldest.reschedule(0)
        try:
            async with asyncio.timeout_at(deadline) as timeout:
                self._reads[timeout] = None
                try:
                    return dict(await receive())
                finally:
                    self._reads.pop(timeout, None)
        except TimeoutError:
            raise ReadTimeout("The body came too slowly (flow.read_timeout_s).") from None

    async def _take_share(self, body: _IncomingBody, share: int) -> None:
        flow = self._flow
        leave_free = _KEPT_SHARE * flow.max_upload_bytes if share > _LARGE_BYTES else 0
        is_full = Overloaded("Other uploads fill the server (flow.max_upload_bytes). Try again shortly.")
        if self._budget.waiting >= flow.max_requests and not self._budget.has_room(share, leave_free):
            raise is_full
        try:
            async with asyncio.timeout(flow.stall_timeout_s):
                await self._budget.take(share, leave_free)
        except TimeoutError:
            raise is_full from None
        body.share = share

    def _check_size(self, body: _IncomingBody, size: int) -> None:
        # Otherwise anyone could take up the budget, by making up a client secret.
        if body.is_unverified and size > _TINY_BYTES:
            raise TooLarge(f"A body that is sent with a client secret may have at most {_TINY_BYTES:,} bytes.")
        if size > self._max_body_bytes:
            raise TooLarge(f"The body is over {self._max_body_bytes:,} bytes (limits.max_body_bytes).")
