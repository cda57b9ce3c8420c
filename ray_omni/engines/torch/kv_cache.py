"""The memory behind the blocks: keys and values, and the hidden rows that a talker may want."""

import math

import torch

from ray_omni.engines.base import Prefilled
from ray_omni.engines.torch.blocks import BLOCK_SIZE, blocks_for
from ray_omni.engines.torch.decoder import Decoder
from ray_omni.engines.torch.scheduler import Seq
from ray_omni.pipeline.errors import ConfigError, HandoffError
from ray_omni.pipeline.settings import Pool

#: On a CPU the cache competes with everything else on the machine, so it is modest unless set.
_HOST_BYTES, _HOST_TOKENS = 1 << 30, 32768


def cache_blocks(pool: Pool, device: torch.device, token_bytes: int, context: int) -> int:
    """As many blocks as fit in what the weights have left of this replica's share of its device."""
    if pool.kv_cache_tokens:
        return blocks_for(pool.kv_cache_tokens)
    if device.type == "cpu":
        return blocks_for(min(_HOST_BYTES // token_bytes, _HOST_TOKENS))
    torch.accelerator.empty_cache()
    free, total = torch.accelerator.get_memory_info(device)
    share = total * min(pool.gpus or 1, 1) - torch.accelerator.memory_reserved(device)
    # What `memory_fraction` leaves over is for activations and graphs.
    room = min(share, free) - total * min(pool.gpus or 1, 1) * (1 - pool.memory_fraction)
    if room < token_bytes * BLOCK_SIZE * 16:
        raise ConfigError("gpus: the weights leave no room for a KV cache in this share of the device")
    return min(int(room // token_bytes) // BLOCK_SIZE, pool.max_requests * blocks_for(context))


class KvCache:
    def __init__(self, decoder: Decoder, pool: Pool, context: int, keep_rows: bool) -> None:
        layers, heads, dim = decoder.kv_shape
        row_width = decoder.width if keep_rows else 0
        token_bytes = (2 * math.prod(decoder.kv_shape) + row_width) * decoder.dtype.itemsize
        self.blocks = cache_blocks(pool, decoder.device, token_bytes, context)
        shape = (layers, self.blocks + 1, BLOCK_SIZE, 2 * heads, dim)
        self.kv = torch.empty(shape, dtype=decoder.dtype, device=decoder.device)
        self.layers = self.kv.unbind()
        self.rows = self.kv.new_empty((self.blocks + 1) * BLOCK_SIZE, row_width)
        self.clear([0])

    def clear(self, blocks: list[int]) -> None:
        """A mask hides a stale number but not a stale NaN, so a block starts as zeros."""
        if blocks:
            self.kv.index_fill_(1, torch.tensor(blocks, device=self.kv.device), 0)

    def read_rows(self, slots: list[int]) -> torch.Tensor:
        return self.rows.index_select(0, torch.tensor(slots, device=self.kv.device)).cpu()

    def export(self, seq: Seq) -> Prefilled:
        slots = self._slots(seq, 0, seq.computed)
        return {"kv": self.kv.flatten(1, 2).index_select(1, slots).cpu(), "rows": self.rows[slots].cpu()}

    def load(self, seq: Seq, end: int) -> None:
        """Fill in what the sequence has not computed, up to `end`, from what a prefill pool did."""
        assert seq.prefilled
        kv, rows = seq.prefilled["kv"], seq.prefilled["rows"]
        if end >= seq.length or kv.dtype != self.kv.dtype:
            raise HandoffError("The prefilled KV cache does not fit its prompt.")
        slots = self._slots(seq, seq.computed, end)
        self.kv.flatten(1, 2).index_copy_(1, slots, kv[:, seq.computed : end].to(self.kv.device))
        self.rows.index_copy_(0, slots, rows[seq.computed : end].to(self.kv.device))

    def _slots(self, seq: Seq, start: int, end: int) -> torch.Tensor:
        return torch.tensor([seq.slot(p) for p in range(start, end)], dtype=torch.long, device=self.kv.device)
