"""Copies between the host and a device that do not make the host wait."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch

#: Each vector starts at a multiple of this many values. Triton builds a kernel anew for an address that is not aligned.
_ALIGNMENT = 16


def upload(values: Any, device: torch.device, dtype: type[np.generic] = np.int64) -> torch.Tensor:
    tensor = torch.from_numpy(np.asarray(values, dtype))
    return tensor if device.type == "cpu" else move(tensor, device)


def upload_together(vectors: Sequence[Any], device: torch.device, dtype: type[np.generic]) -> list[torch.Tensor]:
    """Upload several vectors in one copy."""
    if device.type == "cpu":
        return [upload(vector, device, dtype) for vector in vectors]
    starts = [0, *accumulate(math.ceil(len(vector) / _ALIGNMENT) * _ALIGNMENT for vector in vectors)]
    places = [slice(start, start + len(vector)) for start, vector in zip(starts, vectors, strict=False)]
    joined = np.zeros(starts[-1], dtype)
    for place, vector in zip(places, vectors, strict=True):
        joined[place] = vector
    on_device = upload(joined, device, dtype)
    return [on_device[place] for place in places]


def move(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    # From ordinary memory, a copy first waits for all that the GPU has queued.
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


class Download:
    """Starts copying to the host. Work that is queued later does not delay it."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=tensor.is_cuda)
        self._done = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def wait(self) -> torch.Tensor:
        if self._done:
            self._done.synchronize()
        return self._copy
