"""Attention over a paged KV cache, in plain torch and with no host synchronisation."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F

from ray_omni.engines.torch.blocks import BLOCK_SIZE


class Attend(Protocol):
    def __call__(
        self, layer: int, query: torch.Tensor, kv: torch.Tensor, scale: float, window: int | None = None
    ) -> torch.Tensor:
        """Remember `kv` (tokens, 2 * kv heads, dim) and attend `query` (tokens, heads, dim). Gives (tokens, width)."""


def attend(query: torch.Tensor, kv: torch.Tensor, mask: torch.Tensor | None, scale: float) -> torch.Tensor:
    """`query` is (rows * steps, heads, dim), `kv` (rows, length, 2 * kv heads, dim), `mask` (rows, steps, length)."""
    rows, _, heads, dim = kv.shape
    keys, values = kv.transpose(1, 2).chunk(2, 1)
    steps, heads = query.shape[0] // rows, heads // 2
    # Query heads that share a KV head become extra query rows, so that the cache is never repeated.
    if steps == 1:
        mask = None if mask is None else mask[:, None]
        mixed = F.scaled_dot_product_attention(query.view(rows, heads, -1, dim), keys, values, mask, scale=scale)
        return mixed.reshape(rows, -1)
    folded = query.view(rows, steps, heads, -1, dim).permute(0, 2, 3, 1, 4).flatten(2, 3)
    mask = None if mask is None else mask.repeat(1, folded.shape[2] // steps, 1)[:, None]
    mixed = F.scaled_dot_product_attention(folded, keys, values, mask, scale=scale)
    return mixed.unflatten(2, (-1, steps)).permute(0, 3, 1, 2, 4).reshape(rows * steps, -1)


def additive_mask(allowed: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return torch.zeros_like(allowed, dtype=dtype).masked_fill_(~allowed, -torch.inf)


class Group(NamedTuple):
    """Sequences that compute the same number of steps."""

    #: (rows, blocks), padded with block 0.
    table: torch.Tensor
    #: (rows, steps): each query's index in its sequence.
    indices: torch.Tensor


class PagedAttention:
    """The `Attend` of one step. Its tokens are the groups' rows, in order."""

    def __init__(self, cache: Sequence[torch.Tensor], groups: Sequence[Group]) -> None:
        self._cache = cache
        self._groups = groups
        self._blocks = [group.table.flatten() for group in groups]
        self._sizes = [group.indices.numel() for group in groups]
        self._masks: dict[int | None, list[torch.Tensor]] = {}
        slots = [g.table.gather(1, g.indices // BLOCK_SIZE) * BLOCK_SIZE + g.indices % BLOCK_SIZE for g in groups]
        self.slots = torch.cat([slot.flatten() for slot in slots])

    def __call__(
        self, layer: int, query: torch.Tensor, kv: torch.Tensor, scale: float, window: int | None = None
    ) -> torch.Tensor:
        cache = self._cache[layer]
        heads, dim = kv.shape[1:]
        cache.view(-1, heads, dim).index_copy_(0, self.slots, kv)
        if window not in self._masks:
            self._masks[window] = [self._mask(group, window, kv.dtype) for group in self._groups]
        queries = query.split(self._sizes) if len(self._sizes) > 1 else [query]
        outputs = [
            attend(part, cache.index_select(0, blocks).view(mask.shape[0], -1, heads, dim), mask, scale)
            for part, blocks, mask in zip(queries, self._blocks, self._masks[window], strict=True)
        ]
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    @staticmethod
    def _mask(group: Group, window: int | None, dtype: torch.dtype) -> torch.Tensor:
        back = group.indices[..., None] - torch.arange(group.table.shape[1] * BLOCK_SIZE, device=group.table.device)
        return additive_mask(back >= 0 if window is None else (back >= 0) & (back < window), dtype)
