"""The GPU memory of the code predictor and of code2wav."""

import math
from collections.abc import Callable
from typing import Any

from torch import nn

from ray_omni.engines.footprint import Footprint
from ray_omni.engines.torch.blocks import BLOCK_SIZE, blocks_for
from ray_omni.models.shared.qwen3_codec.code2wav import BATCH_FRAMES
from ray_omni.parts.replica import Replica
from ray_omni.parts.sizing import layer_bytes, parameters, upsampling_bytes


def predictor_bytes(config: Any, replica: Replica) -> int:
    """Each batch size has a small KV cache of its own, and together they have at most four times the rows."""
    rows = 4 * replica.settings.max_requests
    width = config.num_key_value_heads * config.head_dim
    cache = rows * 2 * BLOCK_SIZE * 2 * config.num_hidden_layers * width * replica.dtype.itemsize
    return cache + layer_bytes(rows, config.hidden_size, config.intermediate_size, replica.dtype)


def code2wav_footprint(config: Any, build: Callable[[], nn.Module], replica: Replica) -> Footprint:
    size = replica.dtype.itemsize
    head = config.hidden_size // config.num_attention_heads
    width = config.num_key_value_heads * getattr(config, "head_dim", head)
    # A request carries a ring of keys and values, and the convolutions' last inputs, which are far less than a frame.
    ring = (blocks_for(config.sliding_window) + 1) * BLOCK_SIZE * 2 * config.num_hidden_layers * width * size
    columns = math.prod(config.upsampling_ratios)
    frame = upsampling_bytes(columns, config.decoder_dim, config.upsample_rates, replica.dtype)
    # A step copies it in and out of its graph, and the graphs' memory is apart from the rest.
    carried = 8 * replica.settings.max_requests * (ring + frame // 8)
    return Footprint(parameters(build) * size, carried + BATCH_FRAMES * frame)
