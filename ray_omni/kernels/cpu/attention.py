"""Attention over the paged cache, in place.

A block's keys are stored as a panel, (dim, 16), so scores and values both go through the tile of the linear layers. A
query's sums run over its positions in order, so prefill and decode give the same bits.
"""

import math

import torch

from ray_omni.kernels.cpu.compiler import kernel
from ray_omni.kernels.cpu.program import empty, launch, require
from ray_omni.kernels.cpu.rows import normalise
from ray_omni.kernels.cpu.tile import FLOAT32, ROWS, multiply_floats
from ray_omni.kernels.cpu.vectors import (
    LANES,
    STACK_FLOATS,
    Floats,
    Int32s,
    address,
    at,
    between,
    exp,
    floats_at,
    free,
    helper,
    ints_at,
    largest,
    load,
    malloc,
    maximum,
    splat,
    stack,
    store,
    store_first,
    total,
)
from ray_omni.kernels.operands import BLOCK_SIZE, Batch, Norm

assert BLOCK_SIZE == LANES
#: The queries in one task: the heads that share a KV head, token after token.
_QUERIES = 8 * ROWS


@kernel
def _rotate_and_store(
    token: int,
    qkv: Floats,
    rotation: Floats,
    gains: Floats,
    eps: float,
    slot_mapping: Int32s,
    cache: Floats,
    blocks: int,
    heads: int,
    kv_heads: int,
    dim: int,
    query: Floats,
) -> bool:
    slot = slot_mapping[token]
    half = dim // 2
    key = floats_at(stack())
    if not 0 <= slot < blocks * BLOCK_SIZE:
        return False
    page = BLOCK_SIZE * dim
    offset = slot % BLOCK_SIZE
    qkv = at(qkv, token * (heads + 2 * kv_heads) * dim)
    cache = at(cache, slot // BLOCK_SIZE * 2 * kv_heads * page)
    for head in range(heads + kv_heads):
        x = at(qkv, head * dim)
        y = at(query, (token * heads + head) * dim) if head < heads else key
        if address(gains):
            normalise(x, at(gains, 0 if head < heads else dim), eps, dim, y)
        else:
            for n in range(dim):
                y[n] = x[n]
        for n in range(half if address(rotation) else 0):
            low = y[n]
            high = y[half + n]
            cos = rotation[token * dim + n]
            sin = rotation[token * dim + half + n]
            y[n] = low * cos - high * sin
            y[half + n] = high * cos + low * sin
        if head >= heads:
            values = at(cache, (head - heads) * page)
            keys = at(cache, (kv_heads + head - heads) * page)
            for n in range(dim):
                keys[n * BLOCK_SIZE + offset] = key[n]
                values[offset * dim + n] = x[kv_heads * dim + n]
    return True


def rotate_and_store(
    qkv: torch.Tensor, rotation: torch.Tensor | None, norm: Norm | None, cache: torch.Tensor, slot_mapping: torch.Tensor
) -> torch.Tensor:
    tokens, heads, dim = qkv.shape
    blocks, _, kv_heads, _, _ = cache.shape
    heads -= 2 * kv_heads
    fits = cache.shape == (blocks, 2, kv_heads, BLOCK_SIZE, dim) and slot_mapping.shape == (tokens,) and heads > 0
    fits &= rotation is None or rotation.shape == (tokens, 2, dim / 2)
    require(fits and dim <= STACK_FLOATS and (norm is None or norm.gain.shape == (2, dim)), "rotate_and_store")
    query = empty(tokens, heads, dim)
    gains = (norm.gain, norm.eps) if norm else (None, 0)
    sizes = (blocks, heads, kv_heads, dim)
    launch(_rotate_and_store, tokens, 16 * qkv.numel(), qkv, rotation, *gains, slot_mapping, cache, *sizes, query)
    return query


@helper
def _cap(scores: Floats, length: int, limit: float) -> None:
    """Turns each score s into limit * tanh(s / limit)."""
    for n in range(0, length, LANES):
        grown = exp(load(scores, n) * (2 / limit))
        store(scores, n, (grown - 1) / (grown + 1) * limit)


@helper
def _exponentiate(scores: Floats, length: int, first: int, end: int, scale: float, sinks: Floats, head: int) -> float:
    """Turns the scores from `first` up to `end` into weights, and the rest into zeros. Gives their sum.

    The weight of the head's sink, if there are sinks, is part of the sum.
    """
    highest = splat(-math.inf)
    for n in range(0, length, LANES):
        part = load(scores, n)
        highest = maximum(part if first <= n <= end - LANES else between(part, first - n, end - n, -math.inf), highest)
    peak = largest(highest)
    sums = splat(0)
    for n in range(0, length, LANES):
        part = exp((load(scores, n) - peak) * scale)
        part = part if first <= n <= end - LANES else between(part, first - n, end - n, 0)
        store(scores, n, part)
        sums = sums + part
    if address(sinks):
        return total(sums) + largest(exp(splat(sinks[head] - peak * scale)))
    return total(sums)


@kernel
def _attend(
    task: int,
    query: Floats,
    cache: Floats,
    block_table: Int32s,
    seq_lens: Int32s,
    query_start: Int32s,
    out: Floats,
    tokens: int,
    blocks: int,
    table_width: int,
    group: int,
    kv_heads: int,
    dim: int,
    parts: int,
    window: int,
    scale: float,
    softcap: float,
    sinks: Floats,
) -> bool:
    """One task is up to `_QUERIES` queries of one sequence that share one KV head. `group` heads share each."""
    seq = task // (parts * kv_heads)
    head = task // parts % kv_heads
    first_token = query_start[seq]
    count = query_start[seq + 1] - query_start[seq]
    past = seq_lens[seq] - count
    if min(first_token, count, past) < 0 or first_token + count > tokens or count * group > parts * _QUERIES:
        return False
    # The longest parts first, so that the threads end together.
    start = (parts - 1 - task % parts) * _QUERIES
    end = min(start + _QUERIES, count * group)
    if start >= end:
        return True
    # These queries see `used` blocks, from block `base` of the sequence.
    base = max(past + start // group - window + 1, 0) // BLOCK_SIZE
    used = (past + (end - 1) // group) // BLOCK_SIZE + 1 - base
    table = at(block_table, seq * table_width + base)
    page = BLOCK_SIZE * dim
    panels = -(-dim // LANES)
    if base + used > table_width:
        return False
    for n in range(used):
        if not 0 <= table[n] < blocks:
            return False
    scratch = malloc(4 * ROWS * LANES * (used + panels) + 8 * (4 * used + panels))
    if not scratch:
        return False
    scores = floats_at(scratch)
    mixed = at(scores, ROWS * LANES * used)
    keys = ints_at(address(at(mixed, ROWS * LANES * panels)))
    runs = at(keys, used)
    values = at(keys, 4 * used)
    sources = ints_at(stack())
    sums = floats_at(stack())
    for n in range(used):
        keys[n] = address(at(cache, ((2 * table[n] + 1) * kv_heads + head) * page))
    # A last, partial panel reads on into the keys that follow, and those lanes are dropped.
    for n in range(panels):
        values[n] = address(at(cache, head * page + n * LANES))
    past -= base * BLOCK_SIZE  # Positions count from the first block in use.
    for tile in range(start, end, ROWS):
        rows = min(ROWS, end - tile)
        first = max(past + tile // group - window + 1, 0)
        last = past + (tile + rows - 1) // group
        seen = last // BLOCK_SIZE + 1
        places = at(sources, ROWS)
        for row in range(rows):
            token = first_token + (tile + row) // group
            places[row] = ((token * kv_heads + head) * group + (tile + row) % group) * dim
            sources[row] = address(at(query, places[row]))
        # The scores are the queries times the keys.
        runs[0] = 0
        runs[1] = 0
        runs[2] = dim
        multiply_floats(FLOAT32, rows, seen, sources, keys, runs, 1, 4 * LANES, scores, LANES * used)
        for row in range(rows):
            own = at(scores, row * LANES * used)
            position = past + (tile + row) // group
            if softcap:
                # The scores are not scaled yet, so neither is their limit.
                _cap(own, seen * LANES, softcap / scale)
            query_head = head * group + (tile + row) % group
            sums[row] = _exponentiate(own, seen * LANES, position - window + 1, position + 1, scale, sinks, query_head)
            sources[row] = address(own)
        # The result is the weights times the values, with a run for each block.
        for n in range(seen):
            low = max(first, n * BLOCK_SIZE)
            high = min(last + 1, (n + 1) * BLOCK_SIZE)
            runs[3 * n] = low
            runs[3 * n + 2] = max(high - low, 0)
            runs[3 * n + 1] = 4 * (2 * table[n] * kv_heads * page + low % BLOCK_SIZE * dim)
        multiply_floats(FLOAT32, rows, panels, sources, values, runs, seen, 4 * dim, mixed, LANES * panels)
        for row in range(rows):
            for n in range(0, dim, LANES):
                store_first(out, places[row] + n, load(mixed, row * LANES * panels + n) / sums[row], dim - n)
    free(scratch)
    return True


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
    blocks, _, kv_heads, _, _ = cache.shape
    seqs, width = batch.block_table.shape
    fits = cache.shape == (blocks, 2, kv_heads, BLOCK_SIZE, dim) and heads % kv_heads == 0 and (window or 1) > 0
    fits &= sinks is None or sinks.shape == (heads,)
    require(fits and batch.seq_lens.shape == (seqs,) and batch.query_start.shape == (seqs + 1,), "paged_attention")
    out = empty(tokens, heads * dim)
    group = heads // kv_heads
    window = window or width * BLOCK_SIZE
    parts = -(-batch.max_query_len * group // _QUERIES)
    # The lengths may change between replays, so the cost takes a usual one.
    cost = 4 * query.numel() * min(window, 256)
    sizes = (tokens, blocks, width, group, kv_heads, dim, parts, window)
    launch(_attend, seqs * kv_heads * parts, cost, query, cache, *batch[:3], out, *sizes, scale, softcap or 0, sinks)
    return out
