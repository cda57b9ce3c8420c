"""When each word was said, going by where the decoder looked."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F

from ray_omni.stages.coverage import runs

_WITHOUT_SPACES = {"zh", "yue", "ja", "th", "lo", "my", "km", "bo"}


def token_starts(attention: torch.Tensor) -> list[int]:
    """The position at which each token starts, given the attention as (heads, tokens, positions).

    Dynamic programming finds the starts that are in order and give the tokens the most of their attention.
    """
    spread = attention.std(1, correction=0, keepdim=True).add(1e-9)
    scores = (attention - attention.mean(1, keepdim=True)) / spread
    # A median over seven positions removes spikes.
    smoothed = F.pad(scores, (3, 3), "replicate").unfold(2, 7, 1).median(3).values.mean(0)
    # For each token, its total score before each position.
    totals = F.pad(smoothed.cumsum(1), (1, 0)).numpy()

    # `best` has, for each position, the best sum for the tokens so far if the last of them ends there.
    best = totals[0]
    start_scores = []
    for total in totals[1:]:
        start_scores.append(best - total)
        best = np.maximum.accumulate(start_scores[-1]) + total

    # Going backwards, each token takes its best start that is not after the next token's.
    starts = []
    next_start = attention.shape[2]
    for scores_of_token in reversed(start_scores):
        next_start = int(scores_of_token[: next_start + 1].argmax())
        starts.append(next_start)
    return [0, *reversed(starts)]


def word_starts(tokens: list[int], text: Callable[[list[int]], str], language: str) -> list[int]:
    """The first token of each word. In a script with no spaces, a word is as few whole characters as can be."""
    starts: list[int] = []
    first = 0
    for end in range(1, len(tokens) + 1):
        piece = text(tokens[first:end])
        if piece.endswith("\ufffd") and end - first < 4:  # A character's bytes may lie in several tokens.
            continue
        if not starts or piece[:1].isspace() or (language in _WITHOUT_SPACES and piece[:1].isalpha()):
            starts.append(first)
        first = end
    return starts or [0]


def without_silence(start: int, end: int, voiced: np.ndarray) -> tuple[int, int]:
    """The longest voiced run in a span of positions. A pause gets no token, so it falls to a word beside it."""
    first, last = max(runs(voiced[start:end]), key=lambda run: run[1] - run[0], default=(0, end - start))
    return start + first, start + last
