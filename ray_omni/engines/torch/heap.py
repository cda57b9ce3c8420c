"""Keeps a model's first layout from lingering in host memory while its weights are rearranged."""

import ctypes
import platform

import torch

_trim = ctypes.CDLL(None).malloc_trim if platform.libc_ver()[0] == "glibc" else None
_WORTH_BYTES = 1 << 20


def before_copying(weight: torch.Tensor) -> None:
    """glibc keeps what earlier copies freed, in holes too small for the next, unless it is told to give them back."""
    if _trim and weight.is_cpu and weight.nbytes >= _WORTH_BYTES:
        _trim(0)
