"""Keeps a copy of a call off its ingress, so that the call can be resumed on another."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ray_omni.api.realtime.saved import CallState
from ray_omni.common.errors import Unavailable
from ray_omni.pipeline.control.call_store import CallStore

logger = logging.getLogger("ray_omni")

#: An event waits this long for the store. After that the call goes on, and its copy catches up later.
_PATIENCE_S = 0.25
#: An open call renews its copy this many times in each `flow.resume_timeout_s`.
_RENEWALS = 4


class Backup:
    def __init__(self, store: CallStore, token: str, key: str, owner: str, timeout_s: float) -> None:
        #: The session sets this, to give the call as it is now.
        self.snapshot: Callable[[], CallState] | None = None
        self._store = store
        self._token = token
        self._key = key
        self._owner = owner
        self._timeout_s = timeout_s
        #: The newest text that was given to `_write`.
        self._text: str | None = None
        #: That text and its lifetime in seconds, until they are sent to the store.
        self._unsent: tuple[str, float] | None = None
        self._writing: asyncio.Task[None] | None = None
        self._is_superseded = asyncio.Event()

    def wire(self, item_ids: list[str]) -> dict[str, Any]:
        return {"token": self._token, "timeout_s": self._timeout_s, "item_ids": item_ids}

    async def save(self, patience_s: float | None = _PATIENCE_S) -> None:
        """Call it before the client is told of a change, so that a crash cannot undo what the client knows."""
        text = self._as_text()
        if text != self._text:
            self._write(text, self._timeout_s * (1 + 1 / _RENEWALS))
        if self._writing and not self._writing.done():
            await asyncio.wait([self._writing], timeout=patience_s)

    async def renew_until_superseded(self) -> None:
        """This returns once the call has been resumed on another connection."""
        while not self._is_superseded.is_set():
            with suppress(TimeoutError):
                async with asyncio.timeout(self._timeout_s / _RENEWALS):
                    await self._is_superseded.wait()
            self._text = None
            await self.save()

    async def end(self, has_hung_up: bool) -> None:
        """Drop the copy, or keep it for the time that the client was told."""
        await self._write(self._as_text(), 0 if has_hung_up else self._timeout_s)
        self.snapshot = None

    def _as_text(self) -> str | None:
        assert self.snapshot
        return self.snapshot().to_json()

    def _write(self, text: str | None, seconds: float) -> asyncio.Task[None]:
        self._text = text
        # A call that is too large to save loses its old copy, which would resume it wrongly.
        self._unsent = (text, seconds) if text else ("", 0)
        self._writing = asyncio.create_task(self._send_newest(after=self._writing))
        return self._writing

    async def _send_newest(self, after: asyncio.Task[None] | None) -> None:
        """Only the newest text is sent, so a store that is slow builds up no backlog."""
        if after and not after.done():
            await asyncio.wait([after])
        if self._unsent is None or self._is_superseded.is_set():
            return
        text, seconds = self._unsent
        self._unsent = None
        try:
            if not await self._store.put(self._key, text, seconds, self._owner):
                self._is_superseded.set()
        except Unavailable as error:
            logger.warning("A call could not be saved: %s", error)
