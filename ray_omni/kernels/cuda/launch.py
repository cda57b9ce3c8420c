"""Launching a Triton kernel.

A kernel is built anew for each value of its constants. Those are the model's sizes and a few tile shapes, all of which
the warm-up reaches. Whatever changes from step to step is left unspecialised.
"""

from typing import Any

import torch


def launch(kernel: Any, grid: tuple[int, ...], first: torch.Tensor, *arguments: Any, **constants: Any) -> None:
    # Triton uses the calling thread's current device, whichever the tensors are on.
    with torch.cuda.device_of(first):
        kernel[grid](first, *arguments, **constants)
