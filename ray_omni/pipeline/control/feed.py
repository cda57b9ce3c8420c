"""The ingress as the source of a stream."""

import asyncio
from collections.abc import AsyncIterable, Callable
from typing import Any

from ray_omni.pipeline.control.journal import Journal
from ray_omni.pipeline.protocol.graph import EndOfInput
from ray_omni.pipeline.protocol.messages import Chunk


class Feed:
    """Takes one of a plan's inputs into the journal, from where each attempt sends it. It outlasts the attempts."""

    def __init__(self, name: str, source: AsyncIterable[list[Any] | EndOfInput], journal: Journal) -> None:
        #: The current attempt sets this, to be called whenever the stream has grown or ended.
        self.on_change: Callable[[], None] = lambda: None
        self._name = name
        self._source = source
        self._journal = journal
        self._has_room = asyncio.Event()
        self._limit = 0
        self._task: asyncio.Task[None] | None = None

    def allow(self, limit: int) -> None:
        """Read the source until the stream has this many items."""
        self._limit = limit
        self._has_room.set()
        if not self._task:
            self._task = asyncio.create_task(self._run())

    def end(self, finish: str = "stop") -> None:
        """End the stream where it is, whatever more the source has."""
        self.close()
        stream = self._journal.streams[self._name]
        if not stream.complete:
            self._journal.accept(Chunk("", self._name, stream.length, [], finish, stream.length))
            self.on_change()

    def close(self) -> None:
        if self._task:
            self._task.cancel()

    async def _run(self) -> None:
        stream = self._journal.streams[self._name]
        try:
            async for items in self._source:
                if isinstance(items, EndOfInput):
                    self.end(items.finish)
                    return
                self._journal.accept(Chunk("", self._name, stream.length, items))
                self.on_change()
                while stream.length >= self._limit:
                    self._has_room.clear()
                    await self._has_room.wait()
            self.end()
        except Exception as error:
            self._journal.tell(error)  # The source is the caller's own code, so the caller gets its error.
