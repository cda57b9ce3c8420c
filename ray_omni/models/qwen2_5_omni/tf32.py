"""Runs the DiT's float32 products on a GPU's tensor cores, if that leaves its result as good as unchanged."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ray_omni.kernels import Kernels
from ray_omni.kernels.reference import Step
from ray_omni.parts.verification import decibels

#: How far below the mel spectrogram its error must be. Sound in float32 is held to the same.
LEAST_DECIBELS = 40


@contextmanager
def _tensor_cores() -> Iterator[None]:
    before = torch.backends.cuda.matmul.allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before


def in_tf32(solve: Step, example: tuple[torch.Tensor, ...], kernels: Kernels) -> Step:
    """`solve` in TF32. If that is too far from float32 on the example, `solve` itself, and a fallback is reported."""
    fast = _tensor_cores()(solve)
    exact, rounded = (step(*example)[0].cpu().numpy() for step in (solve, fast))
    level = decibels(exact, rounded)
    if level >= LEAST_DECIBELS:
        return fast
    kernels.report_fallback("TF32 products", ValueError(f"their error is only {level:.0f} dB below the spectrogram"))
    return solve
