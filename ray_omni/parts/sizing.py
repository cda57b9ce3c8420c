"""Works out a stage's `Footprint` from its model's config. docs/gpus.md explains the bounds."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from ray_omni.engines.footprint import Footprint
from ray_omni.engines.settings import EngineSettings
from ray_omni.loading.checkpoint import without_weights
from ray_omni.parts.replica import Replica

#: Room in the KV cache for a prompt's text and its answer, beyond the request's media.
TEXT_TOKENS = 4096
#: A logit in float32, and the memory that sorting it takes.
_BYTES_PER_LOGIT = 32


def parameters(*builds: Callable[[], nn.Module]) -> int:
    """Count the parameters of the modules that these functions build, without allocating them."""
    return sum(parameter.numel() for build in builds for parameter in without_weights(build).parameters())


def layer_bytes(tokens: int, width: int, inner: int, dtype: torch.dtype) -> int:
    """A bound on the activations of one transformer layer, with an attention that stores no scores."""
    return tokens * (12 * width + 3 * inner) * dtype.itemsize


def upsampling_bytes(frames: int, channels: int, rates: Sequence[int], dtype: torch.dtype) -> int:
    """A bound for a vocoder's convolutions, which halve their channels as they upsample by each of these rates."""
    values_per_frame = [channels * math.prod(rates[:level]) // 2**level for level in range(len(rates) + 1)]
    return 8 * frames * max(values_per_frame) * dtype.itemsize


def decoder_footprint(
    config: Any,
    replica: Replica[EngineSettings],
    weights: int,
    other_tokens: int = 0,
    keeps_hidden_states: bool = False,
) -> Footprint:
    """The footprint of a decoder with a KV cache. `other_tokens` is the most that a request has besides text."""
    pool = replica.settings
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads

    kv_heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    values_per_token = 2 * config.num_hidden_layers * head_dim * max(kv_heads // replica.shards, 1)
    if keeps_hidden_states:
        values_per_token += config.hidden_size

    # Graphs keep their inputs and outputs apart, for a batch that is padded to a power of two.
    step_tokens = pool.max_batch_tokens + 2 * pool.max_requests
    width = max(config.hidden_size, head_dim * config.num_attention_heads)
    activations = layer_bytes(step_tokens, width, _mlp_width(config), replica.dtype)
    logits = pool.max_requests * config.vocab_size * _BYTES_PER_LOGIT

    context = config.max_position_embeddings
    return Footprint(
        weights,
        activations + logits,
        token_bytes=values_per_token * replica.dtype.itemsize,
        least_tokens=pool.kv_cache_tokens or min(other_tokens + TEXT_TOKENS, context),
        most_tokens=pool.kv_cache_tokens or pool.max_requests * context,
        memory_fraction=pool.memory_fraction,
    )


def _mlp_width(config: Any) -> int:
    """How many values a token has inside the widest MLP, or inside all the experts that it is sent to."""
    dense = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
    experts = getattr(config, "num_experts_per_tok", None)
    if not experts:
        return dense
    routed = experts * (getattr(config, "moe_intermediate_size", dense) + config.hidden_size)
    shared = 2 * getattr(config, "shared_expert_intermediate_size", 0)
    return max(dense, routed + shared)
