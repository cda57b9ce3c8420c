"""The memory behind the blocks: keys and values, and the hidden states that a talker may want."""

import math

import torch

from ray_omni.common.errors import ConfigError, HandoffError
from ray_omni.engines.base import Prefilled
from ray_omni.engines.settings import EngineSettings
from ray_omni.engines.torch.blocks import BLOCK_SIZE, blocks_for
from ray_omni.engines.torch.decoder import Decoder, cache_shape
from ray_omni.engines.torch.scheduler import Seq
from ray_omni.engines.torch.transfer import upload

#: On a CPU the cache competes with everything else on the machine, so it is modest unless set.
_HOST_BYTES = 1 << 30
_HOST_TOKENS = 32768
#: The `memory_fraction` of a stage whose footprint is not known.
_FRACTION = 0.85


def cache_blocks(pool: EngineSettings, device: torch.device, token_bytes: int, context: int) -> int:
    """The size of a cache. On a GPU the plan has set it. Another accelerator gives what the weights have left."""
    if pool.kv_cache_tokens:
        return blocks_for(pool.kv_cache_tokens)
    if device.type == "cpu":
        return blocks_for(min(_HOST_BYTES // token_bytes, _HOST_TOKENS))
    torch.accelerator.empty_cache()
    free, total = torch.accelerator.get_memory_info(device)
    share = total * min(pool.gpus or 1, 1)
    unused = min(share - torch.accelerator.memory_reserved(device), free)
    # What `memory_fraction` leaves over is for activations and graphs.
    room = unused - share * (1 - (pool.memory_fraction or _FRACTION))
    if room < token_bytes * BLOCK_SIZE * 16:
        raise ConfigError("gpus: the weights leave no room for a KV cache in this share of the device")
    return min(int(room // token_bytes) // BLOCK_SIZE, pool.max_requests * blocks_for(context))


class KvCache:
    """It is never cleared, since no kernel looks at a slot that its sequence has not written."""

    def __init__(self, decoder: Decoder, pool: EngineSettings, context: int, keeps_hidden_states: bool) -> None:
        kernels = decoder.kernels
        state_width = decoder.width if keeps_hidden_states else 0
        token_bytes = (2 * math.prod(decoder.kv_shape) + state_width) * kernels.dtype.itemsize
        self.blocks = cache_blocks(pool, kernels.device, token_bytes, context)
        self.kv = kernels.empty(*cache_shape(decoder, self.blocks + 1))
        self.layers = self.kv.unbind()
        self.hidden_states = kernels.empty((self.blocks + 1) * BLOCK_SIZE, state_width)
        self._keys_and_values = kernels.keys_and_values(self.kv)

    def read_hidden_states(self, slots: list[int]) -> torch.Tensor:
        return self.hidden_states.index_select(0, upload(slots, self.kv.device)).cpu()

    def export(self, seq: Seq, end: int) -> Prefilled:
        """Copy a sequence's first positions to the host.

        The layout is (layers, positions, keys then values, dim), since the decode pool's kernels may have another.
        """
        slots = self._slots(seq, 0, end)
        kv = torch.cat([part[:, slots // BLOCK_SIZE, slots % BLOCK_SIZE] for part in self._keys_and_values], 2)
        return {"kv": kv.cpu(), "hidden_states": self.hidden_states[slots].cpu()}

    def load(self, seq: Seq, end: int) -> None:
        """Fill in what the sequence has not computed, up to `end`, from what a prefill pool did."""
        assert seq.prefilled
        if end >= seq.length:
            raise HandoffError("The prefilled KV cache does not fit its prompt.")
        slots = self._slots(seq, seq.computed, end)
        kv = seq.prefilled["kv"][:, seq.computed : end].to(self.kv)
        for part, given in zip(self._keys_and_values, kv.chunk(2, 2), strict=True):
            part[:, slots // BLOCK_SIZE, slots % BLOCK_SIZE] = given
        self.hidden_states[slots] = seq.prefilled["hidden_states"][seq.computed : end].to(self.hidden_states)

    def _slots(self, seq: Seq, start: int, end: int) -> torch.Tensor:
        return upload([seq.slot(position) for position in range(start, end)], self.kv.device)
