"""Text in pieces from the caller of a handle. Serve would send each to any ingress, so they go to one by its name."""

import asyncio
import uuid
from collections.abc import AsyncIterable, AsyncIterator, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from ray_omni.cluster import transport

#: While this many pieces are unread, the caller waits.
_MOST_UNREAD = 64
_RETRY_S = 0.05
_SEND_TIMEOUT_S = 60


class InboxAddress(NamedTuple):
    replica: str
    inbox: str


class PieceInbox:
    """An async iterable of what one caller sends."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._received = 0
        self._pieces: asyncio.Queue[list[Any]] = asyncio.Queue()

    def offer(self, number: int, piece: list[Any]) -> bool:
        """Take the next piece if there is room, from any thread, and say whether that piece has been taken.

        `piece` holds one text, or none at the end. Ray may deliver a call twice, so each piece has its number.
        """
        if number == self._received and self._pieces.qsize() < _MOST_UNREAD:
            self._received += 1
            self._loop.call_soon_threadsafe(self._pieces.put_nowait, piece)
        return number < self._received

    async def __aiter__(self) -> AsyncIterator[str]:
        while piece := await self._pieces.get():
            yield piece[0]


_inboxes: dict[str, PieceInbox] = {}


@contextmanager
def open_inbox(replica: str) -> Iterator[tuple[InboxAddress, PieceInbox]]:
    transport.publish(offer_piece=_offer)
    address = InboxAddress(replica, uuid.uuid4().hex)
    _inboxes[address.inbox] = PieceInbox()
    try:
        yield address, _inboxes[address.inbox]
    finally:
        del _inboxes[address.inbox]


async def send_pieces(address: InboxAddress, pieces: AsyncIterable[str]) -> None:
    """Send each piece and then the end. It stops early if the request is over."""
    number = 0

    async def send(*piece: str) -> bool:
        call = (address.replica, _SEND_TIMEOUT_S, "offer_piece", address.inbox, number, list(piece))
        while (taken := await transport.ask(*call)) is False:  # noqa: ASYNC110
            await asyncio.sleep(_RETRY_S)
        return bool(taken)

    async for piece in pieces:
        if not await send(piece):
            return
        number += 1
    await send()


def _offer(name: str, number: int, piece: list[Any]) -> bool | None:
    inbox = _inboxes.get(name)
    return inbox.offer(number, piece) if inbox else None
