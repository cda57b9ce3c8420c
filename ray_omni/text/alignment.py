"""Finds each written word of a clause among the phonemes that the clause is said with.

One written word may be many spoken ones, such as "$1,284.75", and a phonemiser joins some words and changes others to
suit their neighbours. But each word said by itself sounds nearly as it does in the clause, so the two can be aligned.
"""

from collections.abc import Sequence
from difflib import SequenceMatcher
from itertools import accumulate, pairwise

import numpy as np


def word_spans(words: Sequence[Sequence[str]], clause: Sequence[str]) -> list[range]:
    """The indices in `clause` of each word's phonemes. The pauses between words belong to none of them."""
    sounding = [index for index, phoneme in enumerate(clause) if phoneme.isalpha()]
    alone = [[phoneme for phoneme in word if phoneme.isalpha()] for word in words]
    joined = [phoneme for word in alone for phoneme in word]
    matcher = SequenceMatcher(None, joined, [clause[index] for index in sounding], autojunk=False)

    # Between the stretches that match, a place in one sequence maps to the other in proportion.
    anchors = [(0, 0)]
    for in_words, in_clause, size in matcher.get_matching_blocks():
        anchors += [(in_words, in_clause), (in_words + size, in_clause + size)]
    word_ends = list(accumulate(map(len, alone)))
    edges = (
        np.interp(word_ends, [place for place, _ in anchors], [place for _, place in anchors])
        .round()
        .astype(int)
        .tolist()
    )

    spans: list[range] = []
    for start, end in pairwise([0, *edges]):
        previous_end = spans[-1].stop if spans else 0
        spans.append(
            range(sounding[start], sounding[end - 1] + 1) if end > start else range(previous_end, previous_end)
        )
    return spans
