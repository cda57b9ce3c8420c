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
from ray_omni.kernels.operands import BANNED, HASH_MULTIPLIER, OUTPUT, STREAM_STRIDE, Draws


@helper
def _mix(x: int) -> int:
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
    best, start = _highest(scores, 0, min(size, 128)), 0
    for n in range(128, size, 128):
        found = _highest(scores, n, min(size, n + 128))
        if found > best:
            best, start = found, n
    while scores[start] != best:
        start += 1
    return start


@helper
def _kth_highest(scores: Floats, size: int, k: int, heap: Floats) -> float:
    """Keeps the best k so far in a heap with the least on top, which most scores do not beat."""
    for n in range(k):
        heap[n] = -math.inf
    for n in range(size):
        if scores[n] > heap[0]:
            place = 0
            while 2 * place + 1 < k:
                child = 2 * place + 1
                child += child + 1 < k and heap[child + 1] < heap[child]
                if heap[child] >= scores[n]:
                    break
                heap[place], place = heap[child], child
            heap[place] = scores[n]
    return heap[0]


@helper
def _draw(scores: Floats, size: int, top_k: int, top_p: float, seed: int, tokens: Int32s, weights: Floats) -> int:
    """The best noisy score wins, unless top-p rules it out. Then so are all lower scores, and the rest try again."""
    least, count = _kth_highest(scores, size, top_k, weights) if top_k < size else np.float32(-math.inf), 0
    for token in range(size):
        if scores[token] >= least:
            scores[count], tokens[count] = scores[token], token
            count += 1
    peak, whole = _highest(scores, 0, count), 0.0
    for n in range(count if top_p < 1 else 0):
        weights[n] = math.exp(scores[n] - peak)
        whole += weights[n]
    floor = np.float32(-math.inf)
    while True:
        winner, best = 0, np.float32(-math.inf)
        for n in range(count):
            uniform = np.float32(((_mix(_mix((tokens[n] ^ seed) & 0xFFFFFFFF) ^ (seed >> 24)) >> 9) + 0.5) / 2**23)
            # The noise is under 6 for all but one token in 400, which spares most of the logarithms.
            if scores[n] > floor and (uniform > 0.9975 or scores[n] + 6 > best):
                noisy = scores[n] - math.log(-math.log(uniform))
                if noisy > best:
                    winner, best = n, noisy
        floor, above = scores[winner], 0.0
        for n in range(count if top_p < 1 else 0):
            above += weights[n] if scores[n] > floor else 0
        if top_p >= 1 or floor >= peak or above < top_p * whole:
            return tokens[winner]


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
    logits, reals, scores = at(logits, row * size), at(reals, 5 * row), at(scratch, 2 * row * size)
    top_k, seed, own = integers[3 * row], integers[3 * row + 1] + stream * STREAM_STRIDE, integers[3 * row + 2]
    if top_k < 1 or (requests and own >= requests) or not 0 < reals[0] < math.inf:
        return False
    for n in range(0, size, LANES):
        store_first(scores, n, maximum(load_first(logits, n, size - n), splat(-math.inf)), size - n)
    history, has_history = at(history, own * size), requests > 0 and own >= 0
    for token in range(size if has_history else 0):
        seen = history[token]
        if seen:
            score = scores[token] * reals[2] if scores[token] < 0 else scores[token] / reals[2]
            if seen >= OUTPUT:
                score -= reals[3] + reals[4] * np.float32(seen // OUTPUT)
            scores[token] = score if score == score and not seen & BANNED else -math.inf
    for token in range(size if reals[0] != 1 else 0):
        scores[token] /= reals[0]
    best = _argmax(scores, size)
    out[row] = best
    if top_k > 1 and math.isfinite(scores[best]):
        out[row] = _draw(scores, size, top_k, reals[1], seed, at(tokens, row * size), at(scores, size))
    if has_history:
        history[out[row]] += OUTPUT
    return True


def sample(
    logits: torch.Tensor, draws: Draws, history: torch.Tensor | None, out: torch.Tensor, stream: int
) -> torch.Tensor:
    rows, size = logits.shape
    fits = (draws.reals.shape, draws.integers.shape, out.shape) == ((rows, 5), (rows, 3), (rows,))
    require(fits and size and (history is None or history.shape[1:] == (size,)), "sample")
    requests, scratch = (
        0 if history is None else len(history),
        (empty(rows, 2, size), empty(rows, size, dtype=torch.int32)),
    )
    launch(_sample, rows, 32 * rows * size, logits.float(), *draws, history, requests, size, stream, *scratch, out)
    return out
