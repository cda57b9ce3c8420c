"""The receiving end of a stream."""

from bisect import bisect_right
from typing import Any

import torch

from ray_omni.common.errors import HandoffError
from ray_omni.pipeline.protocol.messages import Chunk


class Stream:
    """Puts chunks in order: drops what it has, holds what came early, and ends only when it has the total."""

    def __init__(self, *, keep: bool = True) -> None:
        """Without `keep`, items are put in order and counted, but cannot be read later."""
        #: How many items have come with no gap before them.
        self.length = 0
        #: See `Chunk.origin`.
        self.origin = 0
        #: The first item that can still be read.
        self.start = 0
        self._keep = keep
        #: The items that are held, in the runs in which they came.
        self._pieces: list[Any] = []
        #: The offset of each run.
        self._starts: list[int] = []
        #: The chunks that wait for a gap before them to be filled.
        self._early: list[Chunk] = []
        #: The chunk that ends the stream, without its items, once it has come.
        self._last: Chunk | None = None

    @property
    def complete(self) -> bool:
        return self._last is not None and self._last.total == self.length

    @property
    def finish(self) -> str | None:
        return self._last.finish if self._last and self.complete else None

    def accept(self, chunk: Chunk) -> list[Any]:
        """Take a chunk, and return the runs of items that are new and in order."""
        if chunk.origin > self.length:
            self.origin = chunk.origin
            self.start = chunk.origin
            self.length = chunk.origin
        if chunk.total is not None:
            if self._last and self._last.total != chunk.total:
                raise HandoffError(f"The {chunk.stream} stream ended at both {self._last.total} and {chunk.total}.")
            self._last = Chunk(chunk.key, chunk.stream, chunk.total, [], chunk.finish, chunk.total)
        self._early.append(chunk)
        reach = max(self.length, *(held.offset + len(held.items) for held in self._early))
        if self._last and reach > self._last.offset:
            raise HandoffError(f"The {chunk.stream} stream has {reach} items but a total of {self._last.total}.")
        return self._take_in_order()

    def _take_in_order(self) -> list[Any]:
        self._early.sort(key=lambda held: held.offset, reverse=True)
        new = []
        while self._early and self._early[-1].offset <= self.length:
            chunk = self._early.pop()
            known = self.length - chunk.offset
            # Slicing a tensor in the object store is slow, so it is done only if some of the items are known.
            items = chunk.items[known:] if known else chunk.items
            if len(items):
                new.append(items)
                if self._keep:
                    self._starts.append(self.length)
                    self._pieces.append(items)
                self.length += len(items)
        return new

    def forget_early(self) -> None:
        """A new attempt may fill a gap differently, so nothing beyond the gap still holds."""
        self._early.clear()
        if not self.complete:
            self._last = None

    def discard(self, end: int) -> None:
        """Free the items before `end`, so that a stream of any length takes constant memory."""
        if end <= self.start:
            return
        self.start = min(end, self.length)
        spent = len(self._starts) if self.start == self.length else bisect_right(self._starts, self.start) - 1
        del self._starts[:spent]
        del self._pieces[:spent]

    def take(self, most: int | None = None) -> Any:
        """Read the next items, and discard them."""
        items = self.read(self.start, None if most is None else self.start + most)
        self.discard(self.start + len(items))
        return items

    def read(self, start: int = 0, end: int | None = None) -> Any:
        """Items as a list or a tensor, whichever was sent. An empty range is an empty list."""
        end = self.length if end is None else min(end, self.length)
        if start >= end:
            return []
        assert start >= self.start, "these items were discarded"
        parts = []
        for index in range(bisect_right(self._starts, start) - 1, bisect_right(self._starts, end - 1)):
            offset = self._starts[index]
            parts.append(self._pieces[index][max(start - offset, 0) : end - offset])
        if isinstance(parts[0], torch.Tensor):
            return torch.cat(parts)
        return [item for part in parts for item in part]
