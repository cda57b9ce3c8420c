"""Batched sampling whose draws depend only on the seed, the position and the token.

Each token's score gets Gumbel noise from a hash of those three, and the best score wins. That is an exact draw
from the softmax, needs no generator state, and is the same in any batch, after any replay and on any device.
"""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from ray_omni.pipeline.request import Sampling

_LOW_32 = 0xFFFFFFFF
#: Below this, dividing by the temperature could overflow, and the draw is greedy in all but name.
_COLDEST = 1e-5


def is_greedy(sampling: Sampling) -> bool:
    return (sampling.temperature or 0) < _COLDEST


def draw_id(seed: int | None, position: int) -> int:
    digest = hashlib.blake2b(f"{seed}/{position}".encode(), digest_size=7).digest()
    return int.from_bytes(digest, "little")


def _mix(x: torch.Tensor) -> torch.Tensor:
    """Scramble 32-bit values. The multiplier is small enough for no product to overflow int64."""
    x = ((x >> 16) ^ x) * 0x45D9F3B & _LOW_32
    x = ((x >> 16) ^ x) * 0x45D9F3B & _LOW_32
    return (x >> 16) ^ x


def gumbel(draw_ids: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    """Noise (rows, candidates) for draws (rows,) and candidate tokens (rows or 1, candidates)."""
    ids = draw_ids[:, None]
    bits = _mix(_mix((tokens ^ ids) & _LOW_32) ^ (ids >> 24))
    uniform = ((bits >> 9).float() + 0.5) / 2**23
    return -torch.log(-torch.log(uniform))


class Draws(NamedTuple):
    """One row for each request. A greedy row has a top-k of 1."""

    temperature: torch.Tensor
    top_k: torch.Tensor
    top_p: torch.Tensor
    ids: torch.Tensor


def plan_draws(
    samplings: Sequence[Sampling], positions: Sequence[int], vocabulary: int, device: torch.device
) -> tuple[Draws, int]:
    """The draws, and how many of the best tokens they need ranked: 0 if no row filters."""
    rows = []
    for s in samplings:
        top_k = min(s.top_k, vocabulary) if s.top_k and s.top_k > 0 else vocabulary
        rows.append((1.0, 1, 1.0) if is_greedy(s) else (s.temperature, top_k, 1.0 if s.top_p is None else s.top_p))
    temperatures, top_ks, top_ps = zip(*rows, strict=True)
    ids = [draw_id(s.seed, position) for s, position in zip(samplings, positions, strict=True)]
    draws = Draws(
        torch.tensor(temperatures, dtype=torch.float32, device=device),
        torch.tensor(top_ks, device=device),
        torch.tensor(top_ps, dtype=torch.float32, device=device),
        torch.tensor(ids, device=device),
    )
    filters = min(top_ks) < vocabulary or min(top_ps) < 1
    return draws, max(top_ks) if filters else 0


def _best(scores: torch.Tensor) -> torch.Tensor:
    # On a CPU, NumPy's argmax is ten times as fast as torch's.
    return torch.from_numpy(scores.numpy().argmax(-1)) if scores.is_cpu else scores.argmax(-1)


def pick(logits: torch.Tensor, draws: Draws, ranked: int) -> torch.Tensor:
    """One token for each row of float32 logits, with no host synchronisation."""
    if ranked == 1:
        return _best(logits)
    scores = logits / draws.temperature[:, None]
    if ranked == 0:
        return (scores + gumbel(draws.ids, torch.arange(scores.shape[-1], device=scores.device))).argmax(-1)
    scores, tokens = scores.topk(ranked)
    rank = torch.arange(ranked, device=scores.device)
    scores = scores.masked_fill(rank >= draws.top_k[:, None], -torch.inf)
    share = scores.softmax(-1)
    top_p = draws.top_p[:, None]
    outside = (share.cumsum(-1) - share >= top_p) & (top_p < 1) & (rank > 0)
    scores = scores.masked_fill(outside, -torch.inf) + gumbel(draws.ids, tokens)
    return tokens.gather(-1, scores.argmax(-1, keepdim=True))[:, 0]


class History:
    """The tokens that a request's penalties apply to."""

    def __init__(self, prompt: Iterable[int], output: Iterable[int] = ()) -> None:
        self.counts = Counter(output)
        self.seen = {*prompt, *self.counts}

    def add(self, token: int) -> None:
        self.counts[token] += 1
        self.seen.add(token)


def penalise(logits: torch.Tensor, samplings: Sequence[Sampling], histories: Sequence[History]) -> None:
    """Apply the repetition, presence and frequency penalties in place."""
    places: list[int] = []
    factors: list[float] = []
    costs: list[float] = []
    for row, (s, history) in enumerate(zip(samplings, histories, strict=True)):
        factor, once, each = s.repetition_penalty or 1.0, s.presence_penalty or 0, s.frequency_penalty or 0
        tokens = history.seen if factor != 1 else history.counts if once or each else ()
        start = row * logits.shape[-1]
        places += [start + token for token in tokens]
        factors += [factor] * len(tokens)
        if once or each:
            costs += [once + each * n if (n := history.counts[token]) else 0.0 for token in tokens]
        else:
            costs += [0.0] * len(tokens)
    if places:
        index = torch.tensor(places, device=logits.device)
        scale, cost = logits.new_tensor(factors), logits.new_tensor(costs)
        scores = logits.take(index)
        logits.put_(index, torch.where(scores < 0, scores * scale, scores / scale) - cost)


def sample(
    logits: torch.Tensor, samplings: Sequence[Sampling], histories: Sequence[History], positions: Sequence[int]
) -> torch.Tensor:
    """The next token of each row. `positions` counts each request's output so far. Changes `logits`."""
    penalise(logits, samplings, histories)
    if all(map(is_greedy, samplings)):
        return _best(logits)
    return pick(logits, *plan_draws(samplings, positions, logits.shape[-1], logits.device))
