"""A mixture of experts in four or five launches, whose shapes do not depend on the routing. The host reads nothing.

A choice is one of a token's experts, numbered token * TAKEN + rank, where TAKEN is the experts that a token takes.
"""

import torch
import triton
import triton.language as tl

from ray_omni.kernels.cuda.launch import launch
from ray_omni.kernels.cuda.mlp import COLUMNS, gated_tile
from ray_omni.kernels.cuda.products import TILE_ROWS, depth_step
from ray_omni.kernels.operands import Experts


@triton.jit
def _route(
    logits: tl.tensor,
    choice_of: tl.tensor,
    weights: tl.tensor,
    ROUTED: tl.constexpr,
    SHARED: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALISE: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """Route one token: write each expert's choice number or -1, and each choice's weight.

    Even logits that are NaN give TOP_K different experts.
    """
    token = tl.program_id(0)
    experts = tl.arange(0, PADDED)
    is_routed = experts < ROUTED
    is_shared = (experts >= ROUTED) & (experts < ROUTED + SHARED)
    own = logits + token * (ROUTED + (1 if SHARED else 0)) + tl.minimum(experts, ROUTED)
    scores = tl.load(own, is_routed | is_shared, 0.0).to(tl.float32)
    unchosen = tl.where(is_routed, tl.where(scores > -3e38, scores, -3e38), -float("inf"))
    shares = tl.where(is_routed, tl.exp(scores - tl.max(unchosen)), 0.0)
    ranks = tl.where(is_shared, TOP_K + experts - ROUTED, -1)
    for rank in range(TOP_K):
        is_best = experts == tl.argmax(unchosen, 0, tie_break_left=True)
        ranks = tl.where(is_best, rank, ranks)
        unchosen = tl.where(is_best, -float("inf"), unchosen)
    if RENORMALISE:
        shares = tl.where(ranks >= 0, shares, 0.0)
    choices = token * (TOP_K + SHARED) + ranks
    tl.store(choice_of + token * (ROUTED + SHARED) + experts, tl.where(ranks >= 0, choices, -1), is_routed | is_shared)
    tl.store(weights + choices, tl.where(is_shared, tl.sigmoid(scores), shares / tl.sum(shares)), ranks >= 0)


@triton.jit(do_not_specialize=["tokens"])
def _gather(
    choice_of: tl.tensor, members: tl.tensor, counts: tl.tensor, tokens: tl.tensor, EXPERTS: tl.constexpr
) -> None:
    """List the choices that went to one expert, and count them."""
    expert = tl.program_id(0)
    count = 0
    for start in range(0, tokens, 128):
        rows = start + tl.arange(0, 128)
        choices = tl.load(choice_of + rows * EXPERTS + expert, rows < tokens, -1)
        taken = (choices >= 0).to(tl.int32)
        tl.store(members + expert * tokens + count + tl.cumsum(taken, 0) - 1, choices, choices >= 0)
        count += tl.sum(taken)
    tl.store(counts + expert, count)


@triton.jit
def _tile_of_choices(
    members: tl.tensor,
    counts: tl.tensor,
    expert: tl.tensor,
    tokens: tl.tensor,
    start: tl.tensor,
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tensor:
    """An expert's choices from `start` on, with -1 for an empty row.

    With no `counts`, all the tokens fit in one tile, and `members` is what `_route` wrote.
    """
    rows = start + tl.arange(0, ROWS)
    if counts is None:
        choices = tl.load(members + rows * EXPERTS + expert, rows < tokens, -1)
    else:
        choices = tl.load(members + expert * tokens + rows, rows < tl.load(counts + expert), -1)
    return choices


@triton.jit
def _count_choices(
    members: tl.tensor, counts: tl.tensor, expert: tl.tensor, tokens: tl.tensor, EXPERTS: tl.constexpr
) -> tl.tensor:
    if counts is None:
        choices = _tile_of_choices(members, counts, expert, tokens, 0, EXPERTS, TILE_ROWS)
        count = tl.sum((choices >= 0).to(tl.int32))
    else:
        count = tl.load(counts + expert)
    return count


@triton.jit(do_not_specialize=["tokens"])
def _gate_up(
    x: tl.tensor,
    weight: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    TAKEN: tl.constexpr,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    INNER: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Compute some columns of one expert's gated hidden layer, for each of its choices."""
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    expert = tl.program_id(1)
    count = _count_choices(members, counts, expert, tokens, EXPERTS)
    own = weight + expert.to(tl.int64) * 2 * INNER * WIDTH
    for start in range(0, count, ROWS):
        choices = _tile_of_choices(members, counts, expert, tokens, start, EXPERTS, ROWS)
        live = choices >= 0
        y = gated_tile(x + choices // TAKEN * WIDTH, live, None, 0.0, own, columns, WIDTH, INNER, STEP)
        inside = live[:, None] & (columns < INNER)[None, :]
        tl.store(out + choices[:, None] * INNER + columns[None, :], y, inside)


@triton.jit(do_not_specialize=["tokens"])
def _down(
    x: tl.tensor,
    weight: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    INNER: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Compute some columns of one expert's output, for each of its choices."""
    columns = (tl.program_id(0) * 2 * COLUMNS + tl.arange(0, 2 * COLUMNS))[None, :]
    expert = tl.program_id(1)
    count = _count_choices(members, counts, expert, tokens, EXPERTS)
    own = weight + (expert.to(tl.int64) * WIDTH + columns) * INNER
    for start in range(0, count, ROWS):
        choices = _tile_of_choices(members, counts, expert, tokens, start, EXPERTS, ROWS)[:, None]
        live = choices >= 0
        y = tl.zeros([ROWS, 2 * COLUMNS], tl.float32)
        for first in range(0, INNER, STEP):
            depth = first + tl.arange(0, STEP)
            inputs = tl.load(x + choices * INNER + depth[None, :], live & (depth < INNER)[None, :], 0.0)
            weights = tl.load(own + depth[:, None], (columns < WIDTH) & (depth < INNER)[:, None], 0.0)
            y = tl.dot(inputs, weights, y, input_precision="ieee")
        tl.store(out + choices * WIDTH + columns, y, live & (columns < WIDTH))


@triton.jit
def _combine(results: tl.tensor, weights: tl.tensor, out: tl.tensor, TAKEN: tl.constexpr, WIDTH: tl.constexpr) -> None:
    """Add the weighted outputs of one token's experts to some columns of its row."""
    token = tl.program_id(0)
    columns = tl.program_id(1) * 256 + tl.arange(0, 256)
    y = tl.zeros([256], tl.float32)
    for rank in tl.static_range(TAKEN):
        choice = token * TAKEN + rank
        y += tl.load(weights + choice) * tl.load(results + choice * WIDTH + columns, columns < WIDTH)
    # Each element is read and then written by the one thread that holds it.
    own = out + token * WIDTH + columns
    tl.store(own, y + tl.load(own, columns < WIDTH), columns < WIDTH)


def mix(x: torch.Tensor, logits: torch.Tensor, layer: Experts, add_to: torch.Tensor) -> torch.Tensor:
    tokens, width = x.shape
    inner = layer.mlp.down.inputs
    count = layer.routed + layer.shared
    taken = layer.top_k + layer.shared
    choice_of = x.new_empty(tokens * count, dtype=torch.int32)
    weights = x.new_empty(tokens * taken, dtype=torch.float32)
    routing = {"ROUTED": layer.routed, "SHARED": layer.shared, "TOP_K": layer.top_k, "RENORMALISE": layer.renormalise}
    launch(_route, (tokens,), logits, choice_of, weights, **routing, PADDED=triton.next_power_of_2(count), num_warps=1)
    fits_one_tile = tokens <= TILE_ROWS.value
    members = choice_of
    counts = None
    if not fits_one_tile:
        members = torch.empty_like(choice_of)
        counts = choice_of.new_empty(count)
        launch(_gather, (count,), choice_of, members, counts, tokens, EXPERTS=count)

    hidden = x.new_empty(tokens * taken, inner)
    results = x.new_empty(tokens * taken, width)
    rows = TILE_ROWS.value if fits_one_tile else 32
    sizes = {"EXPERTS": count, "WIDTH": width, "INNER": inner, "ROWS": rows, "STEP": depth_step(x)}
    grid = (triton.cdiv(inner, COLUMNS.value), count)
    launch(_gate_up, grid, x, layer.mlp.gate_up.weight, members, counts, hidden, tokens, TAKEN=taken, **sizes)
    grid = (triton.cdiv(width, 2 * COLUMNS.value), count)
    launch(_down, grid, hidden, layer.mlp.down.weight, members, counts, results, tokens, **sizes)
    launch(_combine, (tokens, triton.cdiv(width, 256)), results, weights, add_to, TAKEN=taken, WIDTH=width)
    return add_to
