"""Texts that must outlive an ingress replica for a short time: saved calls, and the terms of client secrets."""

import asyncio
import time
from typing import NamedTuple, Protocol

from cachetools import TLRUCache

#: Past this many characters in all, the texts that were used longest ago are dropped.
_MOST_CHARACTERS = 256 * 2**20
#: What an entry costs beside its text.
_ENTRY_CHARACTERS = 512
_SWEEP_PERIOD_S = 1


class CallStore(Protocol):
    """A text has an owner, so that a call which has moved to another connection cannot be saved by the old one."""

    async def put(self, key: str, text: str, seconds: float, owner: str = "") -> bool:
        """Keep a text for so long. It returns False, and does nothing, if the key has another owner."""

    async def claim(self, key: str, owner: str = "") -> str | None:
        """Become the key's owner, and get its text. It is None if there is no such key."""


class _StoredText(NamedTuple):
    text: str
    owner: str
    #: When it is dropped, on the monotonic clock.
    expires: float


class MemoryCallStore:
    def __init__(self) -> None:
        self._texts: TLRUCache[str, _StoredText] = TLRUCache(
            _MOST_CHARACTERS,
            ttu=lambda key, stored, now: stored.expires,
            getsizeof=lambda stored: len(stored.text) + _ENTRY_CHARACTERS,
        )
        self._sweeper: asyncio.Task[None] | None = None

    async def put(self, key: str, text: str, seconds: float, owner: str = "") -> bool:
        stored = self._texts.get(key)
        if stored and stored.owner != owner:
            return False
        self._texts.pop(key, None)
        self._texts[key] = _StoredText(text, owner, time.monotonic() + seconds)
        if not self._sweeper or self._sweeper.done():
            self._sweeper = asyncio.create_task(self._sweep())
        return True

    async def claim(self, key: str, owner: str = "") -> str | None:
        stored = self._texts.get(key)
        if not stored:
            return None
        self._texts[key] = stored._replace(owner=owner)
        return stored.text

    async def _sweep(self) -> None:
        """The cache would otherwise hold an expired conversation until it is next used."""
        while self._texts:
            await asyncio.sleep(_SWEEP_PERIOD_S)
            self._texts.expire()
