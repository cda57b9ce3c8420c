"""A model of torch's CUDA caching allocator, which follows the tensors that are made on the meta device.

The rules and sizes are those of c10/cuda/CUDACachingAllocator.cpp and c10/core/AllocatorConfig.h.
"""

import weakref
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

MIB = 2**20
#: Every block is a multiple of this.
_GRAIN = 512


def _round_up(size, step):
    return -(-size // step) * step


@dataclass(eq=False)
class Segment:
    """Memory from the driver. It can be given back only once none of it is in use."""

    size: int
    #: Requests of up to 1 MiB have segments of their own.
    is_small: bool
    #: The size of each block that is in use, by its offset.
    blocks: dict = field(default_factory=dict)

    def gaps(self):
        """The size and the offset of each free block."""
        end = 0
        for offset, size in [*sorted(self.blocks.items()), (self.size, 0)]:
            if offset > end:
                yield offset - end, end
            end = offset + size


class CachingAllocator:
    def __init__(self):
        self.segments = []
        self.peak = 0

    @property
    def reserved(self):
        return sum(segment.size for segment in self.segments)

    def allocate(self, size):
        """Take the smallest free block that fits, or else a new segment. Returns the segment and the offset."""
        size = _round_up(size, _GRAIN)
        is_small = size <= MIB
        free = [
            (*gap, own) for own in self.segments if own.is_small == is_small for gap in own.gaps() if gap[0] >= size
        ]
        room, offset, segment = min(free, key=lambda block: block[0]) if free else self._grow(size, is_small)
        # A large block keeps a remainder that is too small to be split off.
        segment.blocks[offset] = size if is_small or room - size > MIB else room
        return segment, offset

    def empty_cache(self):
        self.segments = [segment for segment in self.segments if segment.blocks]

    def _grow(self, size, is_small):
        room = 2 * MIB if is_small else 20 * MIB if size < 10 * MIB else _round_up(size, 2 * MIB)
        self.segments.append(Segment(room, is_small))
        self.peak = max(self.peak, self.reserved)
        return room, 0, self.segments[-1]


class Following(TorchDispatchMode):
    """Gives each new meta tensor a block of the allocator, for as long as its storage lives."""

    def __init__(self, allocator):
        super().__init__()
        self._allocator = allocator
        self._seen = weakref.WeakSet()
        self._is_paused = False

    @contextmanager
    def paused(self):
        """For tensors that would be on the meta device on a real machine too."""
        was_paused, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = was_paused

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        for storage in (
            leaf.untyped_storage() for leaf in tree_leaves(result) if torch.is_tensor(leaf) and leaf.is_meta
        ):
            if storage not in self._seen:
                self._seen.add(storage)
                if storage.nbytes() and not self._is_paused:
                    segment, offset = self._allocator.allocate(storage.nbytes())
                    weakref.finalize(storage, segment.blocks.pop, offset)
        return result
