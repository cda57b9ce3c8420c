"""Sampling with no sort. `kernels/sampling.py` is the specification.

A small vocabulary takes one launch, in which each row is a program that holds all its scores.

A large one takes two. The first scores the vocabulary in parts, on the whole card, and sums up each part. The second
has a program for each row. It lists the few parts that can matter to the draw, and makes its passes over those alone.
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
_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)
#: The most scores that a program holds at once.
_LARGEST_PASS = 4096
#: The tokens in one part of a large vocabulary, and the parts that one program scores.
_PART = tl.constexpr(128)
_PARTS_AT_ONCE = tl.constexpr(16)
#: The rows of the parts' summaries. They are the highest score, the sum of the weights beside that score's, and the
#: highest noisy score with its plain score.
_PEAK, _WEIGHT, _BEST_NOISY, _BEST_PLAIN, _SUMMARY_ROWS = map(tl.constexpr, range(5))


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
def _seed(integers: tl.tensor, stream: tl.tensor) -> tl.tensor:
    return tl.load(integers + _DRAW_ID) + stream.to(tl.int64) * _STREAM_STRIDE


@triton.jit
def _scores(
    logits: tl.tensor, reals: tl.tensor, integers: tl.tensor, history: tl.tensor, tokens: tl.tensor, SIZE: tl.constexpr
) -> tl.tensor:
    """These tokens' logits in one row, after the penalties and the temperature."""
    scores = tl.load(logits + tokens, tokens < SIZE, -_INFINITY).to(tl.float32)
    if history is not None:
        history_row = tl.load(integers + _HISTORY_ROW)
        seen = tl.load(history + history_row * SIZE + tokens, (tokens < SIZE) & (history_row >= 0), 0)
        repetition = tl.load(reals + _REPETITION)
        scores = tl.where(seen == 0, scores, tl.where(scores < 0, scores * repetition, tl.div_rn(scores, repetition)))
        penalty = tl.load(reals + _PRESENCE) + tl.load(reals + _FREQUENCY) * (seen // _OUTPUT)
        scores -= tl.where(seen < _OUTPUT, 0.0, penalty)
        scores = tl.where((seen & _BANNED) != 0, -_INFINITY, scores)
    return tl.where(scores == scores, tl.div_rn(scores, tl.load(reals + _TEMPERATURE)), -_INFINITY)


@triton.jit
def _candidates(held: tl.tensor, stored: tl.tensor, parts: tl.tensor, start: tl.tensor, count: tl.tensor) -> tl.tensor:
    """One pass of the `count` candidates, as their scores and their tokens.

    The candidates are the tokens of the listed `parts`, whose scores are `stored`. With no list, they are all `held`.
    """
    places = start + tl.arange(0, held.shape[0])
    if parts is None:
        scores = held
        tokens = places
    else:
        tokens = tl.load(parts + places // _PART, places < count, 0) * _PART + places % _PART
        scores = tl.load(stored + tokens, places < count, -_INFINITY)
    return scores, tokens


@triton.jit
def _kth_highest(
    held: tl.tensor, stored: tl.tensor, parts: tl.tensor, count: tl.tensor, peak: tl.tensor, k: tl.tensor
) -> tl.tensor:
    """Find the k-th highest candidate's score by bisection. Each bound moves on to a real score, so ties end it early.

    With fewer than k finite scores, the result is below them all.
    """
    low = tl.full([], _LOWEST, tl.float32)
    high = peak
    while low < high:
        middle = 0.5 * low + 0.5 * high
        middle = tl.where(middle > low, middle, high)
        reached = 0
        above = high
        below = low
        for start in range(0, count, held.shape[0]):
            scores, _ = _candidates(held, stored, parts, start, count)
            reached += tl.sum((scores >= middle).to(tl.int32))
            above = tl.minimum(above, tl.min(tl.where(scores >= middle, scores, _INFINITY)))
            below = tl.maximum(below, tl.max(tl.where(scores >= middle, -_INFINITY, scores)))
        low = tl.where(reached >= k, above, low)
        high = tl.where(reached > k, high, tl.where(reached == k, above, below))
    return low


@triton.jit
def _draw(
    held: tl.tensor,
    stored: tl.tensor,
    parts: tl.tensor,
    count: tl.tensor,
    peak: tl.tensor,
    other_weight: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    seed: tl.tensor,
    SIZE: tl.constexpr,
) -> tl.tensor:
    """Draw among the candidates. `other_weight` is what the other tokens add to the total that top-p is a share of."""
    lowest = tl.full([], _LOWEST, tl.float32)
    if top_k < SIZE:
        lowest = _kth_highest(held, stored, parts, count, peak, top_k)
    # The best noisy score wins, unless top-p rules it out. Then so are all lower scores, and the rest try again.
    floor = tl.full([], -_INFINITY, tl.float32)
    token = 0
    is_undecided = top_k > 1
    while is_undecided:
        best = tl.full([], -_INFINITY, tl.float32)
        score = peak
        for start in range(0, count, held.shape[0]):
            scores, tokens = _candidates(held, stored, parts, start, count)
            noisy = tl.where((scores >= lowest) & (scores > floor), scores + _gumbel(seed, tokens), -_INFINITY)
            found, place = tl.max(noisy, 0, return_indices=True)
            is_found = tl.arange(0, held.shape[0]) == place
            score = tl.where(found > best, tl.max(tl.where(is_found, scores, -_INFINITY)), score)
            token = tl.where(found > best, tl.max(tl.where(is_found, tokens, 0)), token)
            best = tl.maximum(best, found)
        floor = score
        is_undecided = (top_p < 1) & (score < peak)
        if is_undecided:
            above = 0.0
            total_weight = other_weight
            for start in range(0, count, held.shape[0]):
                scores, _ = _candidates(held, stored, parts, start, count)
                weights = tl.where(scores >= lowest, tl.exp(scores - peak), 0.0)
                above = above + tl.sum(tl.where(scores > floor, weights, 0.0))
                total_weight = total_weight + tl.sum(weights)
            is_undecided = above >= top_p * total_weight
    return token


@triton.jit
def _record(token: tl.tensor, out: tl.tensor, integers: tl.tensor, history: tl.tensor, SIZE: tl.constexpr) -> None:
    tl.store(out, token)
    if history is not None:
        history_row = tl.load(integers + _HISTORY_ROW)
        tl.atomic_add(history + history_row * SIZE + token, _OUTPUT, history_row >= 0)


@triton.jit(do_not_specialize=["stream"], do_not_specialize_on_alignment=["out"])
def _sample(
    logits: tl.tensor,
    reals: tl.tensor,
    integers: tl.tensor,
    history: tl.tensor,
    out: tl.tensor,
    stream: tl.tensor,
    SIZE: tl.constexpr,
    PASS: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    reals = reals + _REAL_COLUMNS * row
    integers = integers + _INTEGER_COLUMNS * row
    top_k = tl.load(integers + _TOP_K)
    held = _scores(logits + row * SIZE, reals, integers, history, tl.arange(0, PASS), SIZE)
    peak, token = tl.max(held, 0, return_indices=True)
    if (top_k > 1) & (tl.abs(peak) < _INFINITY):
        nothing = tl.zeros([], tl.float32)
        token = _draw(
            held, None, None, PASS, peak, nothing, top_k, tl.load(reals + _TOP_P), _seed(integers, stream), SIZE
        )
    _record(token, out + row, integers, history, SIZE)


@triton.jit(do_not_specialize=["stream"])
def _score_parts(
    logits: tl.tensor,
    reals: tl.tensor,
    integers: tl.tensor,
    history: tl.tensor,
    stored: tl.tensor,
    summaries: tl.tensor,
    stream: tl.tensor,
    SIZE: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    parts = tl.program_id(1) * _PARTS_AT_ONCE + tl.arange(0, _PARTS_AT_ONCE)
    lanes = tl.arange(0, _PART)[None, :]
    tokens = parts[:, None] * _PART + lanes
    integers = integers + _INTEGER_COLUMNS * row
    summaries = summaries + row * _SUMMARY_ROWS * PARTS + parts
    scores = _scores(logits + row * SIZE, reals + _REAL_COLUMNS * row, integers, history, tokens, SIZE)
    tl.store(stored + row * PARTS * _PART + tokens, scores)
    peaks = tl.max(scores, 1)
    tl.store(summaries + _PEAK * PARTS, peaks)
    if tl.load(integers + _TOP_K) >= SIZE:
        tl.store(summaries + _WEIGHT * PARTS, tl.sum(tl.exp(scores - tl.maximum(peaks, _LOWEST)[:, None]), 1))
        best, place = tl.max(scores + _gumbel(_seed(integers, stream), tokens), 1, return_indices=True)
        tl.store(summaries + _BEST_NOISY * PARTS, best)
        tl.store(summaries + _BEST_PLAIN * PARTS, tl.max(tl.where(lanes == place[:, None], scores, -_INFINITY), 1))


@triton.jit(do_not_specialize=["stream"], do_not_specialize_on_alignment=["out"])
def _sample_from_parts(
    stored: tl.tensor,
    summaries: tl.tensor,
    listed: tl.tensor,
    reals: tl.tensor,
    integers: tl.tensor,
    history: tl.tensor,
    out: tl.tensor,
    stream: tl.tensor,
    SIZE: tl.constexpr,
    PARTS: tl.constexpr,
    PADDED: tl.constexpr,
    PASS: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    parts = tl.arange(0, PADDED)
    inside = parts < PARTS
    stored = stored + row * PARTS * _PART
    summaries = summaries + row * _SUMMARY_ROWS * PARTS + parts
    listed = listed + row * PARTS
    integers = integers + _INTEGER_COLUMNS * row
    top_k = tl.load(integers + _TOP_K)
    top_p = tl.load(reals + _REAL_COLUMNS * row + _TOP_P)

    peaks = tl.load(summaries + _PEAK * PARTS, inside, -_INFINITY)
    peak, peak_part = tl.max(peaks, 0, return_indices=True)
    token = peak_part * _PART + tl.argmax(tl.load(stored + peak_part * _PART + tl.arange(0, _PART)), 0)
    if (top_k > 1) & (tl.abs(peak) < _INFINITY):
        other_weight = tl.zeros([], tl.float32)
        if top_k < SIZE:
            # The k highest scores all lie in the parts with the k highest peaks.
            matters = peaks >= _kth_highest(peaks, None, None, PADDED, peak, top_k)
        else:
            # The best noisy score wins, unless top-p rules it out. So only the scores from its own upwards matter.
            best_part = tl.argmax(tl.load(summaries + _BEST_NOISY * PARTS, inside, -_INFINITY), 0)
            is_best = parts == best_part
            best_score = tl.max(tl.load(summaries + _BEST_PLAIN * PARTS, is_best, -_INFINITY))
            matters = is_best | (peaks >= tl.where(top_p < 1, best_score, _INFINITY))
            weights = tl.load(summaries + _WEIGHT * PARTS, inside & ~matters, 0.0)
            other_weight = tl.sum(weights * tl.exp(peaks - peak))
        tl.store(listed + tl.cumsum(matters.to(tl.int32), 0) - 1, parts, matters)
        count = tl.sum(matters.to(tl.int32)) * _PART
        # This program's threads go on to read what the others wrote.
        tl.debug_barrier()
        one_pass = tl.zeros([PASS], tl.float32)
        token = _draw(one_pass, stored, listed, count, peak, other_weight, top_k, top_p, _seed(integers, stream), SIZE)
    _record(token, out + row, integers, history, SIZE)


def sample(
    logits: torch.Tensor, draws: operands.Draws, history: torch.Tensor | None, out: torch.Tensor, stream: int
) -> torch.Tensor:
    rows, size = logits.shape
    if size <= _LARGEST_PASS:
        whole = max(triton.next_power_of_2(size), 16)
        launch(_sample, (rows,), logits, *draws, history, out, stream, SIZE=size, PASS=whole, num_warps=16)
        return out

    programs = triton.cdiv(size, _PART.value * _PARTS_AT_ONCE.value)
    parts = programs * _PARTS_AT_ONCE.value
    stored = logits.new_empty(rows, parts * _PART.value, dtype=torch.float32)
    summaries = stored.new_empty(rows, _SUMMARY_ROWS.value, parts)
    listed = stored.new_empty(rows, parts, dtype=torch.int32)
    launch(_score_parts, (rows, programs), logits, *draws, history, stored, summaries, stream, SIZE=size, PARTS=parts)
    sizes = {"SIZE": size, "PARTS": parts, "PADDED": triton.next_power_of_2(parts), "PASS": _LARGEST_PASS}
    launch(_sample_from_parts, (rows,), stored, summaries, listed, *draws, history, out, stream, **sizes, num_warps=16)
    return out
