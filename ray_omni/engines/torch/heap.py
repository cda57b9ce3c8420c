"""Tells glibc when to give freed host memory back, and when to keep it."""

import ctypes
import platform

import torch

_libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_WORTH_BYTES = 1 << 20
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def before_copying(weight: torch.Tensor, to: torch.device) -> None:
    """glibc keeps what earlier copies freed, in holes too small for the next, unless it is told to give them back."""
    if _libc and to.type == "cpu" and weight.nbytes >= _WORTH_BYTES:
        _libc.malloc_trim(0)


def after_loading() -> None:
    """Give back what loading freed. From now on keep a step's buffers, which cost more to fault in than to fill."""
    if _libc:
        _libc.malloc_trim(0)
        # The upper bounds of glibc's own dynamic thresholds.
        _libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        _libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)


def give_back() -> None:
    """Return to the system the pages of whatever has been freed."""
    if _libc:
        _libc.malloc_trim(0)


def keep_no_large_buffer() -> None:
    """Map each large buffer by itself, so that it can grow without a copy, and goes back to the system once freed."""
    if _libc:
        _libc.mallopt(_M_MMAP_THRESHOLD, _WORTH_BYTES)
