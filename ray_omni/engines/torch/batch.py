"""What a step's kernels are told of its tokens: their places in the KV cache, and their rotations."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from ray_omni.engines.torch.transfer import upload_together
from ray_omni.kernels.operands import BLOCK_SIZE, Batch

#: A sequence's blocks, and the start and end of the positions that the step computes.
Extent = tuple[Sequence[int], int, int]


def paged_batch(extents: Sequence[Extent], device: torch.device, width: int | None = None) -> Batch:
    """A fixed `width` of the block table lets one graph serve every length."""
    block_table = np.zeros((len(extents), width or max(len(blocks) for blocks, _, _ in extents)), np.int32)
    slot_mapping = []
    for row, (blocks, start, end) in enumerate(extents):
        block_table[row, : len(blocks)] = blocks
        slot_mapping += [blocks[n // BLOCK_SIZE] * BLOCK_SIZE + n % BLOCK_SIZE for n in range(start, end)]
    counts = [end - start for _, start, end in extents]
    lengths = [end for _, _, end in extents]
    starts = [0, *accumulate(counts)]
    table, seq_lens, query_start, slots = upload_together(
        [block_table.ravel(), lengths, starts, slot_mapping], device, np.int32
    )
    return Batch(table.view(block_table.shape), seq_lens, query_start, slots, max(counts))


class Rotary:
    """A transformers rotary embedding, computed on the host, where it costs a device no launch."""

    def __init__(self, module: Any, mrope: bool) -> None:
        # The module is built again, so that it is on the host and in float32.
        module = type(module)(module.config)
        self._frequencies = module.inv_freq.numpy()
        self._scale = module.attention_scaling
        #: For each frequency, the axis of the position that it follows: time, row or column.
        self._axes = np.zeros(len(self._frequencies), int)
        if mrope:
            # One step along each axis in turn shows which frequencies follow it.
            _, sines = module(module.inv_freq, torch.eye(3)[:, None])
            self._axes = sines[0, :, : len(self._axes)].abs().argmax(0).numpy()

    def __call__(self, positions: np.ndarray) -> np.ndarray:
        """From float32 (3, tokens) to cosines and sines (tokens, 2, dim / 2)."""
        # The angles are rounded to float32, as they were in training.
        angles = (positions[self._axes].T * self._frequencies).astype(np.float64)
        rotation = np.empty((len(angles), 2, angles.shape[1]), np.float32)
        rotation[:, 0] = np.cos(angles) * self._scale
        rotation[:, 1] = np.sin(angles) * self._scale
        return rotation


def counted(positions: Any) -> np.ndarray:
    """Positions that are the same on all three axes, as those of text are."""
    return np.asarray([positions] * 3, np.float32).reshape(3, -1)
