"""Notices a socket that has gone quiet."""

import asyncio
import time

from ray_omni.common.errors import ReadTimeout


class IdleWatch:
    """A timer for each message would cost more than most messages do, so this one wakes only when its time is up."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._last_used = time.monotonic()

    def touch(self) -> None:
        self._last_used = time.monotonic()

    async def expired(self) -> ReadTimeout:
        """Wait until the socket has been unused for too long, and give the error to tell its client."""
        while (left_s := self._last_used + self._timeout_s - time.monotonic()) > 0:  # noqa: ASYNC110
            await asyncio.sleep(left_s)
        return ReadTimeout(f"The connection was unused for {self._timeout_s:g} s (flow.idle_timeout_s).")
