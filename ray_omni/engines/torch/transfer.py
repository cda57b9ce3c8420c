"""Copies between the host and a device that do not make the host wait."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch


def upload(values: Any, device: torch.device, dtype: type[np.generic] = np.int64) -> torch.Tensor:
    tensor = torch.from_numpy(np.asarray(values, dtype))
    return tensor if device.type == "cpu" else move(tensor, device)


def move(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    # From ordinary memory, a copy first waits for all that the GPU has queued.
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


class Download:
    """Starts copying to the host. Work that is queued later does not delay it."""

    def __init__(self, *tensors: torch.Tensor) -> None:
        is_cuda = tensors[0].is_cuda
        self._copies = [tensor.to("cpu", non_blocking=is_cuda) for tensor in tensors]
        self._done = torch.cuda.current_stream(tensors[0].device).record_event() if is_cuda else None

    def wait(self) -> Sequence[torch.Tensor]:
        if self._done:
            self._done.synchronize()
        return self._copies
