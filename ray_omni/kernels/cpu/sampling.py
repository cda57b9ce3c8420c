"""Sampling, one task for each row, with no sort of the vocabulary. `kernels/sampling.py` is the specification."""

import math

import numpy as np
import torch

from ray_omni.kernels.cpu.compiler import kernel
from ray_omni.kernels.cpu.program import empty, launch, require
from ray_omni.kernels.cpu.vectors import (
    LANES,
    Floats,
    Int32s,
    Int64s,
    at,
    between,
    helper,
    largest,
    load_first,
    maximum,
    splat,
    store_first,
)
from ray_omni.kernels.operands import (
    BANNED,
    DRAW_ID,
    FREQUENCY,
    HASH_MULTIPLIER,
    HISTORY_ROW,
    INTEGER_COLUMNS,
    OUTPUT,
    PRESENCE,
    REAL_COLUMNS,
    REPETITION,
    STREAM_STRIDE,
    TEMPERATURE,
    TOP_K,
    TOP_P,
    Draws,
)


@helper
def _mix(x: int) -> int:
    """Hash an integer to 32 bits."""
    x = ((x >> 16) ^ x) * HASH_MULTIPLIER & 0xFFFFFFFF
    x = ((x >> 16) ^ x) * HASH_MULTIPLIER & 0xFFFFFFFF
    return (x >> 16) ^ x


@helper
def _highest(scores: Floats, start: int, end: int) -> float:
    found = splat(-math.inf)
    for n in range(start, end, LANES):
        found = maximum(between(load_first(scores, n, end - n), 0, end - n, -math.inf), found)
    return largest(found)


@helper
def _argmax(scores: Floats, size: int) -> int:
    """Find the best block of 128 scores with vectors, and then the best score in that block."""
    best = _highest(scores, 0, min(size, 128))
    start = 0
    for n in range(128, size, 128):
        found = _highest(scores, n, min(size, n + 128))
        if found > best:
            best = found
            start = n
    while scores[start] != best:
        start += 1
    return start


@helper
def _kth_highest(scores: Floats, size: int, k: int, heap: Floats) -> float:
    """Keep the best k scores in a min-heap. Most scores do not beat its top, so they cost one comparison."""
    for n in range(k):
        heap[n] = -math.inf
    for n in range(size):
        if scores[n] > heap[0]:
            place = 0
            while 2 * place + 1 < k:
                child = 2 * place + 1
                if child + 1 < k and heap[child + 1] < heap[child]:
                    child += 1
                if heap[child] >= scores[n]:
                    break
                heap[place] = heap[child]
                place = child
            heap[place] = scores[n]
    return heap[0]


@helper
def _keep_top_k(scores: Floats, size: int, top_k: int, tokens: Int32s, heap: Floats) -> int:
    """Move the scores that top-k allows to the front, write their tokens to `tokens`, and return their count."""
    least = _kth_highest(scores, size, top_k, heap) if top_k < size else np.float32(-math.inf)
    count = 0
    for token in range(size):
        if scores[token] >= least:
            scores[count] = scores[token]
            tokens[count] = token
            count += 1
    return count


@helper
def _best_with_noise(scores: Floats, tokens: Int32s, count: int, floor: float, seed: int) -> int:
    """The index of the score above `floor` that is highest once Gumbel noise is added."""
    winner = 0
    best = np.float32(-math.inf)
    for n in range(count):
        bits = _mix(_mix((tokens[n] ^ seed) & 0xFFFFFFFF) ^ (seed >> 24))
        uniform = np.float32(((bits >> 9) + 0.5) / 2**23)
        # The noise is under 6 for all but one token in 400, which spares most of the logarithms.
        if scores[n] > floor and (uniform > 0.9975 or scores[n] + 6 > best):
            noisy = scores[n] - math.log(-math.log(uniform))
            if noisy > best:
                winner = n
                best = noisy
    return winner


@helper
def _draw(scores: Floats, size: int, top_k: int, top_p: float, seed: int, tokens: Int32s, weights: Floats) -> int:
    """The best noisy score wins, unless top-p rules it out. Then so are all lower scores, and the rest try again."""
    count = _keep_top_k(scores, size, top_k, tokens, weights)
    peak = _highest(scores, 0, count)
    total_weight = 0.0
    if top_p < 1:
        for n in range(count):
            weights[n] = math.exp(scores[n] - peak)
            total_weight += weights[n]

    floor = np.float32(-math.inf)
    while True:
        winner = _best_with_noise(scores, tokens, count, floor, seed)
        floor = scores[winner]
        if top_p >= 1 or floor >= peak:
            return tokens[winner]
        weight_above = 0.0
        for n in range(count):
            weight_above += weights[n] if scores[n] > floor else 0
        if weight_above < top_p * total_weight:
            return tokens[winner]


@helper
def _penalise(scores: Floats, size: int, history: Int32s, reals: Floats) -> None:
    """Apply the penalties and the bans of one request's history."""
    for token in range(size):
        seen = history[token]
        if seen:
            score = scores[token] * reals[REPETITION] if scores[token] < 0 else scores[token] / reals[REPETITION]
            if seen >= OUTPUT:
                score -= reals[PRESENCE] + reals[FREQUENCY] * np.float32(seen // OUTPUT)
            scores[token] = -math.inf if math.isnan(score) or seen & BANNED else score


@kernel
def _sample(
    row: int,
    logits: Floats,
    reals: Floats,
    integers: Int64s,
    history: Int32s,
    requests: int,
    size: int,
    stream: int,
    scratch: Floats,
    tokens: Int32s,
    out: Int64s,
) -> bool:
    """`history` has a row for each of `requests`. `scratch` has room for two floats for each logit."""
    logits = at(logits, row * size)
    reals = at(reals, REAL_COLUMNS * row)
    integers = at(integers, INTEGER_COLUMNS * row)
    scores = at(scratch, 2 * row * size)
    temperature = reals[TEMPERATURE]
    top_k = integers[TOP_K]
    seed = integers[DRAW_ID] + stream * STREAM_STRIDE
    history_row = integers[HISTORY_ROW]
    if top_k < 1 or (requests and history_row >= requests) or not 0 < temperature < math.inf:
        return False

    # This copy turns any NaN into minus infinity.
    for n in range(0, size, LANES):
        store_first(scores, n, maximum(load_first(logits, n, size - n), splat(-math.inf)), size - n)
    history = at(history, history_row * size)
    has_history = requests > 0 and history_row >= 0
    if has_history:
        _penalise(scores, size, history, reals)
    if temperature != 1:
        for token in range(size):
            scores[token] /= temperature

    best = _argmax(scores, size)
    out[row] = best
    if top_k > 1 and math.isfinite(scores[best]):
        out[row] = _draw(scores, size, top_k, reals[TOP_P], seed, at(tokens, row * size), at(scores, size))
    if has_history:
        history[out[row]] += OUTPUT
    return True


def sample(
    logits: torch.Tensor, draws: Draws, history: torch.Tensor | None, out: torch.Tensor, stream: int
) -> torch.Tensor:
    rows, size = logits.shape
    require(draws.reals.shape == (rows, REAL_COLUMNS) and draws.integers.shape == (rows, INTEGER_COLUMNS), "sample")
    require(size > 0 and out.shape == (rows,), "sample")
    require(history is None or history.shape[1:] == (size,), "sample")
    requests = 0 if history is None else len(history)
    scratch = (empty(rows, 2, size), empty(rows, size, dtype=torch.int32))
    launch(_sample, rows, 32 * rows * size, logits.float(), *draws, history, requests, size, stream, *scratch, out)
    return out
