"""Memory for weights, on large pages. A decode step reads every weight once, and reads them a sixth faster from those.

NumPy asks Linux for large pages for any array of 4 MiB or more, and torch does not.
"""

import threading

import numpy as np
import torch

_CACHE_LINE = 64
#: Weights between these two sizes share a block, since one alone would not fill enough pages.
_SHARED_BYTES = range(2**17, 2**23)
_BLOCK_BYTES = 2**26


def _allocate(size: int) -> np.ndarray:
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    return memory[start : start + size]


class _Blocks:
    """Hands out the pieces of one block after another. A block is freed with the last of its pieces."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._rest = _allocate(0)

    def take(self, size: int) -> np.ndarray:
        with self._lock:
            if len(self._rest) < size:
                self._rest = _allocate(_BLOCK_BYTES)
            piece = self._rest[:size]
            self._rest = self._rest[size + -size % _CACHE_LINE :]
            return piece


_blocks = _Blocks()


def copy_to_large_pages(x: torch.Tensor) -> torch.Tensor:
    """A contiguous copy, which starts at a cache line."""
    memory = _blocks.take(x.nbytes) if x.nbytes in _SHARED_BYTES else _allocate(x.nbytes)
    return torch.from_numpy(memory).view(x.dtype).view(x.shape).copy_(x)
