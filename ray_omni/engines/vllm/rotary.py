"""Gives vLLM rotary positions that are not whole numbers, as Qwen3-Omni's videos have at most frame rates.

vLLM carries positions as int32, counts on from the prompt's last, and looks each rotation up in a table. So a
position's fraction travels in the high bits of that integer, where counting leaves it alone. Before each step the table
is filled with that step's own rotations, and the layers are given their rows in place of positions.
"""

from typing import Any

import torch

#: The low bits hold the whole part. vLLM's own table for Qwen3-Omni ends at the same position.
_WHOLE_BITS = 18
MOST_POSITIONS = 2**_WHOLE_BITS
#: The other 13 bits of a positive int32 count these parts of a position, which is float32's own step at 1,024.
_FRACTIONS = 2**13


def pack_positions(positions: torch.Tensor) -> torch.Tensor:
    steps = (positions.double() * _FRACTIONS).round().long()
    return steps % _FRACTIONS << _WHOLE_BITS | steps // _FRACTIONS


def unpack_positions(packed: torch.Tensor) -> torch.Tensor:
    return packed % MOST_POSITIONS + (packed >> _WHOLE_BITS) / _FRACTIONS


class StepRotations:
    """Replaces the table of a vLLM `MRotaryEmbedding`, which all of a model's layers share."""

    def __init__(self, rotary: Any, max_tokens: int) -> None:
        device = rotary.cos_sin_cache.device
        self._frequencies = rotary._compute_inv_freq(rotary.scaling_factor or rotary.base).to(device)
        self._scale = rotary.mscale
        # vLLM's own positions have a spare column too. Its compiled code expects rows that are not contiguous.
        self._rows = torch.arange(3 * (max_tokens + 1), device=device).view(3, -1)
        rotary.cos_sin_cache = rotary.cos_sin_cache.new_zeros(self._rows.numel(), rotary.rotary_dim)
        self._table = rotary.cos_sin_cache.view(*self._rows.shape, -1)

    def fill(self, packed: torch.Tensor) -> torch.Tensor:
        """Write the rotations for packed positions (3, tokens), and return their rows. A graph can replay this."""
        tokens = packed.shape[1]
        angles = unpack_positions(packed)[..., None] * self._frequencies
        self._table[:, :tokens] = torch.cat([angles.cos(), angles.sin()], -1) * self._scale
        return self._rows[:, :tokens]
