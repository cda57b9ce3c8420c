"""Sampling in one launch, with no sort. `kernels/sampling.py` is the specification.

Each row is a program of its own, and makes only the passes over the vocabulary that its own settings need.
"""

import torch
import triton
import triton.language as tl

from ray_omni.kernels import operands
from ray_omni.kernels.cuda.launch import launch

_BANNED = tl.constexpr(operands.BANNED)
_OUTPUT = tl.constexpr(operands.OUTPUT)
_STREAM_STRIDE = tl.constexpr(operands.STREAM_STRIDE)
_HASH_MULTIPLIER = tl.constexpr(operands.HASH_MULTIPLIER)
_TEMPERATURE = tl.constexpr(operands.TEMPERATURE)
_TOP_P = tl.constexpr(operands.TOP_P)
_REPETITION = tl.constexpr(operands.REPETITION)
_PRESENCE = tl.constexpr(operands.PRESENCE)
_FREQUENCY = tl.constexpr(operands.FREQUENCY)
_REAL_COLUMNS = tl.constexpr(operands.REAL_COLUMNS)
_TOP_K = tl.constexpr(operands.TOP_K)
_DRAW_ID = tl.constexpr(operands.DRAW_ID)
_HISTORY_ROW = tl.constexpr(operands.HISTORY_ROW)
_INTEGER_COLUMNS = tl.constexpr(operands.INTEGER_COLUMNS)
_INFINITY = tl.constexpr(float("inf"))
_LARGEST_PASS = 4096


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    """Hash integers to 32 bits. Only the first shift can see more than that, and the products wrap round."""
    x = ((x >> 16) ^ x).to(tl.uint32) * _HASH_MULTIPLIER
    x = ((x >> 16) ^ x) * _HASH_MULTIPLIER
    return (x >> 16) ^ x


@triton.jit
def _gumbel(seed: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    bits = _mix(_mix(tokens.to(tl.uint32) ^ seed.to(tl.uint32)).to(tl.int64) ^ (seed >> 24))
    return -tl.log(-tl.log(((bits >> 9).to(tl.float32) + 0.5) * (1 / 8388608)))


@triton.jit
def _reread(scratch: tl.tensor, held: tl.tensor, tokens: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The scores of these tokens. If the vocabulary fits in one pass, they are still `held` in registers."""
    return held if held.shape[0] >= SIZE else tl.load(scratch + tokens, tokens < SIZE, -_INFINITY)


@triton.jit
def _kth_highest(
    scratch: tl.tensor, held: tl.tensor, low: tl.tensor, high: tl.tensor, k: tl.tensor, SIZE: tl.constexpr
) -> tl.tensor:
    """Find the k-th highest score by bisection. Each bound moves on to a real score, so equal scores end it early."""
    while low < high:
        middle = 0.5 * low + 0.5 * high
        middle = tl.where(middle > low, middle, high)
        count = 0
        above = high
        below = low
        for start in range(0, SIZE, held.shape[0]):
            scores = _reread(scratch, held, start + tl.arange(0, held.shape[0]), SIZE)
            count += tl.sum((scores >= middle).to(tl.int32))
            above = tl.minimum(above, tl.min(tl.where(scores >= middle, scores, _INFINITY)))
            below = tl.maximum(below, tl.max(tl.where(scores >= middle, -_INFINITY, scores)))
        low = tl.where(count >= k, above, low)
        high = tl.where(count > k, high, tl.where(count == k, above, below))
    return low


@triton.jit(do_not_specialize=["stream"], do_not_specialize_on_alignment=["out"])
def _sample(
    logits: tl.tensor,
    reals: tl.tensor,
    integers: tl.tensor,
    history: tl.tensor,
    scratch: tl.tensor,
    out: tl.tensor,
    stream: tl.tensor,
    SIZE: tl.constexpr,
    PASS: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    lanes = tl.arange(0, PASS)
    logits = logits + row * SIZE
    scratch = scratch + row * SIZE
    reals = reals + _REAL_COLUMNS * row
    integers = integers + _INTEGER_COLUMNS * row
    top_k = tl.load(integers + _TOP_K)
    top_p = tl.load(reals + _TOP_P)
    history_row = tl.load(integers + _HISTORY_ROW)

    # The first pass applies the penalties and the temperature, and finds the greedy token.
    peak = tl.full([], -_INFINITY, tl.float32)
    lowest = tl.full([], _INFINITY, tl.float32)
    token = 0
    held = tl.zeros([PASS], tl.float32)
    for start in range(0, SIZE, PASS):
        tokens = start + lanes
        held = tl.load(logits + tokens, tokens < SIZE, -_INFINITY).to(tl.float32)
        if history is not None:
            seen = tl.load(history + history_row * SIZE + tokens, (tokens < SIZE) & (history_row >= 0), 0)
            repetition = tl.load(reals + _REPETITION)
            held = tl.where(seen == 0, held, tl.where(held < 0, held * repetition, tl.div_rn(held, repetition)))
            penalty = tl.load(reals + _PRESENCE) + tl.load(reals + _FREQUENCY) * (seen // _OUTPUT)
            held -= tl.where(seen < _OUTPUT, 0.0, penalty)
            held = tl.where((seen & _BANNED) != 0, -_INFINITY, held)
        held = tl.where(held == held, tl.div_rn(held, tl.load(reals + _TEMPERATURE)), -_INFINITY)
        if SIZE > PASS:
            tl.store(scratch + tokens, held, tokens < SIZE)
        found, place = tl.max(held, 0, return_indices=True)
        token = tl.where(found > peak, start + place, token)
        peak = tl.maximum(peak, found)
        lowest = tl.minimum(lowest, tl.min(tl.where(held > -_INFINITY, held, _INFINITY)))
    # This program's threads go on to read what the others wrote.
    tl.debug_barrier()
    if (top_k > 1) & (tl.abs(peak) < _INFINITY):
        if top_k < SIZE:
            lowest = _kth_highest(scratch, held, lowest, peak, top_k, SIZE)
        seed = tl.load(integers + _DRAW_ID) + stream.to(tl.int64) * _STREAM_STRIDE
        # The best noisy score wins, unless top-p rules it out. Then so are all lower scores, and the rest try again.
        floor = tl.full([], -_INFINITY, tl.float32)
        is_undecided = top_k > 1
        while is_undecided:
            best = tl.full([], -_INFINITY, tl.float32)
            score = peak
            for start in range(0, SIZE, PASS):
                scores = _reread(scratch, held, start + lanes, SIZE)
                noisy = tl.where(
                    (scores >= lowest) & (scores > floor), scores + _gumbel(seed, start + lanes), -_INFINITY
                )
                found, place = tl.max(noisy, 0, return_indices=True)
                score = tl.where(found > best, tl.max(tl.where(lanes == place, scores, -_INFINITY)), score)
                token = tl.where(found > best, start + place, token)
                best = tl.maximum(best, found)
            floor = score
            is_undecided = (top_p < 1) & (score < peak)
            if is_undecided:
                above = 0.0
                total_weight = 0.0
                for start in range(0, SIZE, PASS):
                    scores = _reread(scratch, held, start + lanes, SIZE)
                    weights = tl.where(scores >= lowest, tl.exp(scores - peak), 0.0)
                    above = above + tl.sum(tl.where(scores > floor, weights, 0.0))
                    total_weight = total_weight + tl.sum(weights)
                is_undecided = above >= top_p * total_weight
    tl.store(out + row, token)
    if history is not None:
        tl.atomic_add(history + history_row * SIZE + token, _OUTPUT, history_row >= 0)


def sample(
    logits: torch.Tensor, draws: operands.Draws, history: torch.Tensor | None, out: torch.Tensor, stream: int
) -> torch.Tensor:
    rows, size = logits.shape
    scratch = torch.empty_like(logits, dtype=torch.float32)
    step = min(max(triton.next_power_of_2(size), 16), _LARGEST_PASS)
    launch(_sample, (rows,), logits, *draws, history, scratch, out, stream, SIZE=size, PASS=step, num_warps=16)
    return out
