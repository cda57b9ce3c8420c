"""An amount, such as of bytes or of places, that tasks wait for a share of."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager


class Budget:
    """A share that fits goes ahead of earlier ones that do not. A share that is alone always fits."""

    def __init__(self, size: Callable[[], float]) -> None:
        self.used = 0
        self._size = size
        #: For each waiting task, its share, and how much of the budget it must leave free.
        self._waiting: dict[asyncio.Future[None], tuple[int, float]] = {}

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def has_room(self, share: int, leave_free: float = 0) -> bool:
        return not self.used or self.used + share + leave_free <= self._size()

    async def take(self, share: int, leave_free: float = 0) -> None:
        if self.has_room(share, leave_free):
            self.used += share
            return
        granted = asyncio.get_running_loop().create_future()
        self._waiting[granted] = (share, leave_free)
        try:
            await granted
        except asyncio.CancelledError:
            self._waiting.pop(granted, None)
            if not granted.cancelled():
                self.give_back(share)
            raise

    def give_back(self, share: int) -> None:
        self.used -= share
        for granted, (wanted, leave_free) in list(self._waiting.items()):
            if not granted.cancelled() and self.has_room(wanted, leave_free):
                del self._waiting[granted]
                self.used += wanted
                granted.set_result(None)

    @asynccontextmanager
    async def holding(self, share: int) -> AsyncIterator[None]:
        await self.take(share)
        try:
            yield
        finally:
            self.give_back(share)
