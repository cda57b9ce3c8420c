"""Tells vLLM how much of a GPU is its own."""

from typing import Any

from ray_omni.engines.base import EngineSpec
from ray_omni.engines.footprint import PROCESS_BYTES


def memory_arguments(spec: EngineSpec, card_bytes: int, state_bytes: int) -> dict[str, Any]:
    """`state_bytes` is the size of one position's hidden state, which is kept outside vLLM's cache."""
    assert spec.footprint
    footprint = spec.footprint
    fraction = min(spec.pool.gpus or 1, 1)
    share = card_bytes * fraction
    tokens = footprint.cache_tokens(share)
    cache = tokens * (footprint.token_bytes - state_bytes)
    if fraction < 1:
        # vLLM would measure what is free, which a neighbour that is loading changes.
        return {"gpu_memory_utilization": (footprint.weights + cache) / card_bytes, "kv_cache_memory_bytes": cache}
    # Alone on its cards, it measures its weights and its steps better than we can work them out.
    budget = min(footprint.weights + cache + footprint.stepping, share - PROCESS_BYTES - tokens * state_bytes)
    return {"gpu_memory_utilization": budget / card_bytes}
