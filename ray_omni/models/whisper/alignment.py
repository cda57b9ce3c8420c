"""When each word was said, going by where the decoder looked, and which words make a segment."""

from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F

from ray_omni.pipeline.protocol.transcription import Word
from ray_omni.stages.coverage import runs
from ray_omni.text.sentences import ends_sentence

_WITHOUT_SPACES = {"zh", "yue", "ja", "th", "lo", "my", "km", "bo"}
#: A segment fits two lines of subtitles, and spans no long pause.
_MOST_CHARACTERS, _LONGEST_S, _PAUSE_S = 84, 8, 0.8


def token_starts(attention: torch.Tensor) -> list[int]:
    """From (heads, tokens, positions): the starts that, in order, give the tokens the most of their attention."""
    scores = (attention - attention.mean(1, keepdim=True)) / attention.std(1, correction=0, keepdim=True).add(1e-9)
    gains = F.pad(F.pad(scores, (3, 3), "replicate").unfold(2, 7, 1).median(3).values.mean(0).cumsum(1), (1, 0)).numpy()
    # For each token and each position, the best sum if the token were to start there, less its own gain so far.
    offers, best = [], gains[0]
    for gain in gains[1:]:
        offers.append(best - gain)
        best = np.maximum.accumulate(offers[-1]) + gain
    starts = [attention.shape[2]]
    for offer in reversed(offers):
        starts.append(int(offer[: starts[-1] + 1].argmax()))
    return [0, *reversed(starts[1:])]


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


def group(words: list[Word]) -> Iterator[list[Word]]:
    segment = words[:1]
    for last, word in pairwise(words):
        text = "".join(part.text for part in segment)
        # A subtitle of less than a second would flash by.
        has_ended = word.start - segment[0].start >= 1 and ends_sentence(text, word.text)
        is_full = len(text + word.text) > _MOST_CHARACTERS
        is_over = has_ended or is_full or word.start - last.end >= _PAUSE_S or word.end - segment[0].start > _LONGEST_S
        if is_over and word.start > segment[0].start:
            yield segment
            segment = []
        segment.append(word)
    yield segment
