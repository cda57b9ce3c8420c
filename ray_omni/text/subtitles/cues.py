"""Cuts timed words into cues of at most two lines of 42 characters, each shown for 1 to 7 s.

Every break has a cost, by how it splits the sentence. Dynamic programming finds the cheapest cues for the whole text.
"""

import math
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import regex

from ray_omni.text.subtitles.breaks import AT_SENTENCE, break_cost

LINE_WIDTH = 42
SHORTEST_S = 1
LONGEST_S = 7
#: A cue stays for long enough to be read at this many characters a second, unless the next one is due.
_READING_RATE = 17
#: A cue has no longer silence than this in it, or its later words would be shown far too early.
_LONGEST_SILENCE_S = 1.5
#: How many words before a break are looked at.
_CONTEXT_WORDS = 4

# These costs add to those of the breaks.
_EACH_CUE = 2
_SENTENCE_INSIDE_LINE = 5
_SENTENCE_BETWEEN_LINES = 2.5
#: A break between two lines matters less than one between cues, since both lines are seen at once.
_LINE_BREAK_SHARE = 0.5
#: This is for each character by which one line is longer than the other.
_IMBALANCE = 0.06
#: This is for a cue that must delay the next one to last its second, and as much again for each second of that delay.
_TOO_SHORT = 50


class TimedWord(NamedTuple):
    #: With its punctuation, and the space before it if it has one.
    text: str
    start: float
    end: float


class Cue(NamedTuple):
    lines: tuple[str, ...]
    start: float
    end: float


class _CueLayout(NamedTuple):
    """The best way to end a cue at some word."""

    #: The cost of all the cues up to there.
    cost: float
    #: The first word of each of the cue's lines.
    line_starts: tuple[int, ...]


def make_cues(words: Iterable[TimedWord]) -> list[Cue]:
    """A "word" may be a whole sentence, if its model tells no finer times. Its time is then shared out by length."""
    pieces = [piece for word in words for piece in _in_pieces(word)]
    return list(_timed(_Planner(pieces).cues()))


def _width(text: str) -> int:
    """A Chinese or Japanese character takes the room of two letters."""
    return sum(2 if unicodedata.east_asian_width(character) in ("W", "F") else 1 for character in text)


def _in_pieces(word: TimedWord) -> Iterator[TimedWord]:
    """The word in pieces that have no blank inside, and that each fit on a line."""
    texts = []
    for blank, own in regex.findall(r"(\s*)(\S+)", word.text):
        parts = [own] if _width(own) <= LINE_WIDTH else regex.findall(r"\X{1,8}", own)
        texts += [(" " if blank else "") + parts[0], *parts[1:]]
    lengths = [0, *accumulate(map(len, texts))]
    seconds_each = (word.end - word.start) / max(lengths[-1], 1)
    for text, (first, end) in zip(texts, pairwise(lengths), strict=True):
        yield TimedWord(text, word.start + first * seconds_each, word.start + end * seconds_each)


class _Planner:
    def __init__(self, words: Sequence[TimedWord]) -> None:
        self._words = words
        self._widths = [0, *accumulate(_width(word.text) for word in words)]
        #: The cost of a break before each word, and then at the end.
        self._breaks: list[float] = [AT_SENTENCE, *map(self._break_before, range(1, len(words))), AT_SENTENCE]

    def cues(self) -> list[Cue]:
        """The cheapest cues, each with the times of its words."""
        best = [_CueLayout(0, ())]
        for end in range(1, len(self._words) + 1):
            best.append(min(self._layouts_ending_at(end, best)))
        cues = []
        end = len(self._words)
        while end:
            starts = best[end].line_starts
            lines = tuple(self._text(first, last).strip() for first, last in pairwise([*starts, end]))
            cues.append(Cue(lines, self._words[starts[0]].start, self._words[end - 1].end))
            end = starts[0]
        return cues[::-1]

    def _break_before(self, index: int) -> float:
        last = self._words[index - 1]
        word = self._words[index]
        return break_cost(
            self._text(max(index - _CONTEXT_WORDS, 0), index), last.text, word.text, word.start - last.end
        )

    def _text(self, first: int, end: int) -> str:
        return "".join(word.text for word in self._words[first:end])

    def _line_width(self, first: int, end: int) -> int:
        return self._widths[end] - self._widths[first] - self._words[first].text.startswith(" ")

    def _layouts_ending_at(self, end: int, best: Sequence[_CueLayout]) -> Iterator[_CueLayout]:
        """Each way to end a cue before this word. A cue of one word is always among them."""
        words = self._words
        next_start = words[end].start if end < len(words) else math.inf
        sentences_inside = 0
        for first in reversed(range(end)):
            if first < end - 1:
                is_too_long = words[end - 1].end - words[first].start > LONGEST_S
                has_silence = words[first + 1].start - words[first].end > _LONGEST_SILENCE_S
                if is_too_long or has_silence or self._line_width(first, end) > 2 * LINE_WIDTH + 1:
                    return
                sentences_inside += self._breaks[first + 1] == AT_SENTENCE
            cost = best[first].cost + _EACH_CUE + self._breaks[end] + sentences_inside * _SENTENCE_INSIDE_LINE
            if (delay := words[first].start + SHORTEST_S - next_start) > 0:
                cost += _TOO_SHORT * (1 + delay)
            if first == end - 1 or self._line_width(first, end) <= LINE_WIDTH:
                yield _CueLayout(cost, (first,))
            for middle in range(first + 1, end):
                if (line_cost := self._line_break_cost(first, middle, end)) is not None:
                    yield _CueLayout(cost + line_cost, (first, middle))

    def _line_break_cost(self, first: int, middle: int, end: int) -> float | None:
        """What a second line from `middle` on adds to a cue's cost. It is None if either line would be too long."""
        upper = self._line_width(first, middle)
        lower = self._line_width(middle, end)
        if max(upper, lower) > LINE_WIDTH:
            return None
        cost = _IMBALANCE * abs(upper - lower)
        if self._breaks[middle] == AT_SENTENCE:
            return cost + _SENTENCE_BETWEEN_LINES - _SENTENCE_INSIDE_LINE
        return cost + _LINE_BREAK_SHARE * self._breaks[middle]


def _timed(cues: Sequence[Cue]) -> Iterator[Cue]:
    """Hold each cue for as long as it takes to read, with no overlap. The times are whole milliseconds."""
    end = 0.0
    for index, cue in enumerate(cues):
        start = max(round(cue.start, 3), end)
        next_start = cues[index + 1].start if index + 1 < len(cues) else math.inf
        read_by = start + len(" ".join(cue.lines)) / _READING_RATE
        end = min(max(cue.end, read_by), next_start, start + LONGEST_S)
        end = round(max(end, start + SHORTEST_S), 3)
        yield Cue(cue.lines, start, end)
