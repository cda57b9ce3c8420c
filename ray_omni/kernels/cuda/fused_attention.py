"""A layer's attention for a few tokens, in two launches where the separate operations take five."""

import torch
import triton
import triton.language as tl

from ray_omni.kernels.cuda.launch import launch
from ray_omni.kernels.cuda.products import TILE_ROWS, depth_step, two_products
from ray_omni.kernels.operands import BLOCK_SIZE, Batch, Linear, Norm

_BLOCK = tl.constexpr(BLOCK_SIZE)
#: Every program of `_attend_and_project` repeats its token's attention, which pays only for this few tokens.
_MOST_REPEATED_TOKENS = 4
#: It holds all the keys of a block at once, and then all the values.
_MOST_KEY_BYTES = 32 * 1024
#: The outputs of one of its programs.
_OUTPUTS = tl.constexpr(8)


def _tile_size(count: int) -> int:
    return max(triton.next_power_of_2(count), 16)


@triton.jit(do_not_specialize=["tokens"])
def _project_qkv(
    x: tl.tensor,
    gain: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    rotation: tl.tensor,
    head_gains: tl.tensor,
    slot_mapping: tl.tensor,
    cache: tl.tensor,
    query: tl.tensor,
    tokens: tl.tensor,
    eps: tl.tensor,
    head_eps: tl.tensor,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    PADDED: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Each program computes one head, as the two halves that the rotation mixes."""
    rows = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    head = tl.program_id(1)
    live = rows < tokens
    dims = tl.arange(0, PADDED)
    is_real = dims < HALF
    inside = live[:, None] & is_real[None, :]
    outputs = head * 2 * HALF + dims
    own = weight + outputs * WIDTH
    low, high = two_products(x + rows * WIDTH, live, gain, eps, own, is_real, own + HALF * WIDTH, is_real, WIDTH, STEP)
    if bias is not None:
        low += tl.load(bias + outputs, is_real, 0.0)[None, :]
        high += tl.load(bias + outputs + HALF, is_real, 0.0)[None, :]

    is_value = head >= HEADS + KV_HEADS
    if not is_value:
        if head_gains is not None:
            factor = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + head_eps)[:, None]
            gains = head_gains + tl.where(head < HEADS, 0, 2 * HALF) + dims
            low = low * factor * tl.load(gains, is_real, 0.0)[None, :]
            high = high * factor * tl.load(gains + HALF, is_real, 0.0)[None, :]
        angles = rotation + rows[:, None] * 2 * HALF + dims[None, :]
        cos = tl.load(angles, inside, 0.0)
        sin = tl.load(angles + HALF, inside, 0.0)
        rotated_low = low * cos - high * sin
        high = high * cos + low * sin
        low = rotated_low

    if head < HEADS:
        places = query + (rows[:, None] * HEADS + head) * 2 * HALF + dims[None, :]
        tl.store(places, low, inside)
        tl.store(places + HALF, high, inside)
    else:
        # A block of the cache has the values of each head, and then the keys.
        plane = tl.where(is_value, head - HEADS - KV_HEADS, head - HEADS + KV_HEADS)
        slots = tl.load(slot_mapping + rows, live, 0).to(tl.int64)[:, None]
        stored = cache + ((slots // _BLOCK * 2 * KV_HEADS + plane) * _BLOCK + slots % _BLOCK) * 2 * HALF + dims[None, :]
        tl.store(stored, low, inside)
        tl.store(stored + HALF, high, inside)


def project_qkv(
    x: torch.Tensor,
    norm: Norm,
    layer: Linear,
    rotation: torch.Tensor,
    head_norm: Norm | None,
    cache: torch.Tensor,
    slot_mapping: torch.Tensor,
) -> torch.Tensor:
    tokens, width = x.shape
    _, _, kv_heads, _, dim = cache.shape
    all_heads = layer.outputs // dim
    query = x.new_empty(tokens, all_heads - 2 * kv_heads, dim)
    head_gains, head_eps = (head_norm.gain, head_norm.eps) if head_norm else (None, 0.0)
    padded = _tile_size(dim // 2)
    # Wide heads take shorter steps, to fit in the 99 KB of shared memory that the smallest cards have.
    step = max(depth_step(x) * 32 // max(padded, 32), 16)
    sizes = {"WIDTH": width, "HEADS": query.shape[1], "KV_HEADS": kv_heads, "HALF": dim // 2, "PADDED": padded}
    tensors = (norm.gain, layer.weight, layer.bias, rotation, head_gains, slot_mapping, cache, query)
    grid = (triton.cdiv(tokens, TILE_ROWS.value), all_heads)
    launch(_project_qkv, grid, x, *tensors, tokens, norm.eps, head_eps, **sizes, STEP=step)
    return query


@triton.jit(do_not_specialize=["window"])
def _attend_and_project(
    query: tl.tensor,
    cache: tl.tensor,
    slot_mapping: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED_KEYS: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:
    """Each program attends with all the heads of one token, and adds a few outputs of the projection to its row.

    The token's whole sequence lies in one block, so its slot gives both that block and its position.
    """
    token = tl.program_id(1)
    slot = tl.load(slot_mapping + token)
    heads = tl.arange(0, PADDED_HEADS)[:, None]
    dims = tl.arange(0, PADDED_DIM)[None, :]
    in_query = (heads < HEADS) & (dims < DIM)
    queries = tl.load(query + (token * HEADS + heads) * DIM + dims, in_query, 0.0)

    # One product scores every head against the keys of every KV head. The mask then keeps each head's own.
    entries = tl.arange(0, PADDED_KEYS)
    distance = slot % _BLOCK - entries % _BLOCK
    is_seen = (distance >= 0) & (distance < window) & (entries < KV_HEADS * _BLOCK)
    values = cache + (slot // _BLOCK).to(tl.int64) * 2 * KV_HEADS * _BLOCK * DIM + entries[:, None] * DIM + dims
    live = is_seen[:, None] & (dims < DIM)
    keys = tl.load(values + KV_HEADS * _BLOCK * DIM, live, 0.0)
    scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
    own_kv_head = tl.minimum(heads, HEADS - 1) // (HEADS // KV_HEADS)
    scores = tl.where(is_seen[None, :] & (entries[None, :] // _BLOCK == own_kv_head), scores, -float("inf"))
    shares = tl.exp(scores - tl.max(scores, 1)[:, None])
    mixed = tl.dot(shares.to(keys.dtype), tl.load(values, live, 0.0), input_precision="ieee")
    mixed = mixed / tl.sum(shares, 1)[:, None]

    columns = tl.program_id(0) * _OUTPUTS + tl.arange(0, _OUTPUTS)
    inside = columns < WIDTH
    places = weight + columns[:, None, None] * HEADS * DIM + (heads * DIM + dims)[None, :, :]
    weights = tl.load(places, inside[:, None, None] & in_query[None, :, :], 0.0)
    y = tl.sum(tl.sum(weights.to(tl.float32) * mixed[None, :, :], 2), 1)
    own = out + token * WIDTH + columns
    tl.store(own, y + tl.load(own, inside), inside)


def can_attend_and_project(query: torch.Tensor, cache: torch.Tensor, batch: Batch, layer: Linear) -> bool:
    """Whether the sequences are as few and as short as those of the code predictor for one or two streams."""
    tokens, _, dim = query.shape
    key_bytes = _tile_size(cache.shape[2] * BLOCK_SIZE) * _tile_size(dim) * cache.itemsize
    is_small = tokens <= _MOST_REPEATED_TOKENS and key_bytes <= _MOST_KEY_BYTES
    return is_small and batch.block_table.shape[1] == 1 and layer.bias is None


def attend_and_project(
    query: torch.Tensor,
    cache: torch.Tensor,
    batch: Batch,
    scale: float,
    window: int | None,
    layer: Linear,
    add_to: torch.Tensor,
) -> torch.Tensor:
    tokens, heads, dim = query.shape
    kv_heads = cache.shape[2]
    sizes = {
        "WIDTH": layer.outputs,
        "HEADS": heads,
        "KV_HEADS": kv_heads,
        "DIM": dim,
        "PADDED_HEADS": _tile_size(heads),
        "PADDED_KEYS": _tile_size(kv_heads * BLOCK_SIZE),
        "PADDED_DIM": _tile_size(dim),
    }
    tensors = (cache, batch.slot_mapping, layer.weight, add_to)
    grid = (triton.cdiv(layer.outputs, _OUTPUTS.value), tokens)
    launch(_attend_and_project, grid, query, *tensors, window or BLOCK_SIZE, float(scale), **sizes, num_warps=8)
    return add_to
