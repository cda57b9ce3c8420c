"""Works out a stage's `Footprint` from its model's config. docs/gpus.md explains the bounds."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from ray_omni.engines.footprint import Footprint
from ray_omni.models.checkpoint import without_weights
from ray_omni.models.replica import Replica

#: Room for text and an answer, beyond a request's media.
TEXT_TOKENS = 4096
#: Logits in float32, and what sorting them takes.
_BYTES_PER_LOGIT = 32


def parameters(*builds: Callable[[], nn.Module]) -> int:
    return sum(parameter.numel() for build in builds for parameter in without_weights(build).parameters())


def layer_bytes(tokens: int, width: int, inner: int, dtype: torch.dtype) -> int:
    """A bound on what one transformer layer holds at once, with an attention that stores no scores."""
    return tokens * (12 * width + 3 * inner) * dtype.itemsize


def upsampling_bytes(frames: int, channels: int, rates: Sequence[int], dtype: torch.dtype) -> int:
    """A bound for a vocoder's convolutions, which halve their channels at each of these rates."""
    widest = max(channels * math.prod(rates[:level]) // 2**level for level in range(len(rates) + 1))
    return 8 * frames * widest * dtype.itemsize


def decoder_footprint(
    config: Any, replica: Replica, weights: int, media_tokens: int = 0, keeps_hidden_states: bool = False
) -> Footprint:
    """For a decoder with a KV cache. `media_tokens` is the most that one item adds to a prompt."""
    pool, size, width = replica.settings, replica.dtype.itemsize, config.hidden_size
    head = getattr(config, "head_dim", None) or width // config.num_attention_heads
    kv_heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    kv_width = 2 * config.num_hidden_layers * head * max(kv_heads // replica.shards, 1)
    inner = getattr(config, "intermediate_size", None) or 4 * width
    if experts := getattr(config, "num_experts_per_tok", None):
        expert = getattr(config, "moe_intermediate_size", inner)
        inner = max(inner, experts * (expert + width) + 2 * getattr(config, "shared_expert_intermediate_size", 0))
    # Graphs keep the memory of a decode step apart, for a batch that is padded to a power of two.
    tokens = pool.max_batch_tokens + 2 * pool.max_requests
    stepping = layer_bytes(tokens, max(width, head * config.num_attention_heads), inner, replica.dtype)
    stepping += pool.max_requests * config.vocab_size * _BYTES_PER_LOGIT
    context = config.max_position_embeddings
    return Footprint(
        weights,
        stepping,
        token_bytes=(kv_width + width * keeps_hidden_states) * size,
        least_tokens=pool.kv_cache_tokens or min(media_tokens + TEXT_TOKENS, context),
        most_tokens=pool.kv_cache_tokens or pool.max_requests * context,
        memory_fraction=pool.memory_fraction,
    )
