"""Attention over the paged cache, in place. No launch's shape depends on the lengths, so one graph serves all."""

import torch
import triton
import triton.language as tl

from ray_omni.kernels.cuda.launch import launch
from ray_omni.kernels.operands import BLOCK_SIZE, Batch, Norm

_BLOCK = tl.constexpr(BLOCK_SIZE)
_NO_WINDOW = 1 << 30


@triton.jit
def _rotate_and_store(
    qkv: tl.tensor,
    rotation: tl.tensor,
    gains: tl.tensor,
    slot_mapping: tl.tensor,
    cache: tl.tensor,
    query: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """Each program norms and rotates one head of one token. The program of a key's head also caches its value."""
    token = tl.program_id(0)
    head = tl.program_id(1)
    dims = tl.arange(0, PADDED)
    inside = dims < DIM
    partner_dims = (dims + DIM // 2) % DIM
    source = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * DIM
    x = tl.load(source + dims, inside, 0.0).to(tl.float32)
    partner = tl.load(source + partner_dims, inside, 0.0).to(tl.float32)
    if gains is not None:
        gain = gains + tl.where(head < HEADS, 0, DIM)
        factor = tl.rsqrt(tl.sum(x * x) / DIM + eps)
        x = x * factor * tl.load(gain + dims, inside)
        partner = partner * factor * tl.load(gain + partner_dims, inside)
    if rotation is not None:
        angles = rotation + token * DIM + dims % (DIM // 2)
        x = x * tl.load(angles) + tl.where(dims < DIM // 2, -partner, partner) * tl.load(angles + DIM // 2)
    if head < HEADS:
        tl.store(query + (token * HEADS + head) * DIM + dims, x, inside)
    else:
        slot = tl.load(slot_mapping + token).to(tl.int64)
        value = cache + ((slot // _BLOCK * 2 * KV_HEADS + head - HEADS) * _BLOCK + slot % _BLOCK) * DIM + dims
        tl.store(value, tl.load(source + KV_HEADS * DIM + dims, inside), inside)
        tl.store(value + KV_HEADS * _BLOCK * DIM, x, inside)


def rotate_and_store(
    qkv: torch.Tensor, rotation: torch.Tensor | None, norm: Norm | None, cache: torch.Tensor, slot_mapping: torch.Tensor
) -> torch.Tensor:
    tokens, heads, dim = qkv.shape
    kv_heads = cache.shape[2]
    query = qkv.new_empty(tokens, heads - 2 * kv_heads, dim)
    gains, eps = (norm.gain, norm.eps) if norm else (None, 0.0)
    sizes = {"HEADS": query.shape[1], "KV_HEADS": kv_heads, "DIM": dim, "PADDED": triton.next_power_of_2(dim)}
    grid = (tokens, heads - kv_heads)
    launch(_rotate_and_store, grid, qkv, rotation, gains, slot_mapping, cache, query, eps, **sizes, num_warps=1)
    return query


@triton.jit(do_not_specialize=["table_width", "window"])
def _paged_attention(
    query: tl.tensor,
    cache: tl.tensor,
    block_table: tl.tensor,
    seq_lens: tl.tensor,
    query_start: tl.tensor,
    out: tl.tensor,
    table_width: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    sinks: tl.tensor,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """A program takes a tile of the queries that share one sequence's KV head, and keeps a running softmax."""
    start = tl.program_id(0) * QUERIES
    head = tl.program_id(1)
    seq = tl.program_id(2)
    first_token = tl.load(query_start + seq)
    count = tl.load(query_start + seq + 1) - first_token
    if start < count * GROUP:
        past = tl.load(seq_lens + seq) - count
        dims = tl.arange(0, PADDED)[None, :]
        # Rows past the end repeat the last query, and are not stored.
        numbers = start + tl.arange(0, QUERIES)
        rows = tl.minimum(numbers, count * GROUP - 1)[:, None]
        places = (((first_token + rows // GROUP) * KV_HEADS + head) * GROUP + rows % GROUP) * DIM + dims
        queries = tl.load(query + places, dims < DIM, 0.0)
        positions = past + rows // GROUP
        end = past + tl.minimum((start + QUERIES - 1) // GROUP + 1, count)
        peak = tl.full([QUERIES], -1e30, tl.float32)
        total = tl.zeros([QUERIES], tl.float32)
        mixed = tl.zeros([QUERIES, PADDED], tl.float32)
        if sinks is not None:
            # The running softmax starts as if it had seen the sink's key.
            peak = tl.load(sinks + head * GROUP + numbers % GROUP)
            total += 1.0
        for first in range(tl.maximum(past + start // GROUP - window + 1, 0), end, KEYS):
            key_positions = first + tl.arange(0, KEYS)
            blocks = tl.load(block_table + seq * table_width + key_positions // _BLOCK, key_positions < end, 0).to(
                tl.int64
            )
            values = cache + (((blocks * 2 * KV_HEADS + head) * _BLOCK + key_positions % _BLOCK) * DIM)[:, None] + dims
            live = (key_positions < end)[:, None] & (dims < DIM)
            keys = tl.load(values + KV_HEADS * _BLOCK * DIM, live, 0.0)
            scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
            distance = positions - key_positions[None, :]
            if softcap is not None:
                scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)  # This is tanh, which Triton lacks.
            scores = tl.where((distance >= 0) & (distance < window), scores, -float("inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights = tl.exp(scores - new_peak[:, None])
            rescale = tl.exp(peak - new_peak)
            added = tl.dot(weights.to(keys.dtype), tl.load(values, live, 0.0), input_precision="ieee")
            peak = new_peak
            total = total * rescale + tl.sum(weights, 1)
            mixed = mixed * rescale[:, None] + added
        tl.store(out + places, mixed / total[:, None], (numbers < count * GROUP)[:, None] & (dims < DIM))


def paged_attention(
    query: torch.Tensor,
    cache: torch.Tensor,
    batch: Batch,
    scale: float,
    window: int | None,
    softcap: float | None,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    tokens, heads, dim = query.shape
    kv_heads = cache.shape[2]
    seqs, width = batch.block_table.shape
    out = query.new_empty(tokens, heads * dim)
    group = heads // kv_heads
    padded = max(triton.next_power_of_2(dim), 16)
    # Wide heads get smaller tiles, to fit in the 99 KB of shared memory that the smallest cards have.
    keys = max(min(16384 // (padded * query.itemsize), 64), 16)
    queries = 16 if batch.max_query_len * group <= 16 else keys
    grid = (triton.cdiv(batch.max_query_len * group, queries), kv_heads, seqs)
    sizes = {"GROUP": group, "KV_HEADS": kv_heads, "DIM": dim, "PADDED": padded, "QUERIES": queries, "KEYS": keys}
    scalars = (width, window or _NO_WINDOW, float(scale), softcap and float(softcap), sinks)
    launch(_paged_attention, grid, query, cache, *batch[:3], out, *scalars, **sizes, num_stages=2)
    return out
