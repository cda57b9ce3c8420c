"""Where sentences and clauses end in visible text. Every voice, the speech socket and the subtitles cut by these rules.

A rule may look at the text after a place. In a growing text it then waits until that text has come, so a cut never
depends on how the text arrived.
"""

from dataclasses import dataclass
from enum import IntEnum

import regex

from ray_omni.text.english.dates import MERIDIEM, MONTH, SHORT_WEEKDAY, WEEKDAY

#: The full stop after one of these never ends a sentence.
ABBREVIATION = r"(?:Mrs?|Ms|Dr|Prof|Sr|Jr|St|Mt|Gen|Capt|Lt|Sgt|Rev|Hon|vs|approx|Fig|Vol|Inc|Ltd|e\.g|i\.e|[A-HJ-Z])"
#: These marks of Chinese and Japanese have no space after them.
FULL_WIDTH = "。！？；，：、"
CLOSERS = r"""["'”’)\]」』]*"""
#: The rules need this much of the text before a place.
LOOKBACK = 200
#: A shorter line was ended on purpose, and not by wrapping.
_SHORTEST_WRAPPED_LINE = 20

# These patterns look at the text before a place.
_SENTENCE_END = regex.compile(rf"(?r)[.!?…।؟。！？]{CLOSERS}$")
_CLAUSE_END = regex.compile(rf"(?r)[,;:—–،；，：、]{CLOSERS}$")
_NOT_AN_END = regex.compile(rf"(?r)(?:(?<!\w|° ?){ABBREVIATION}|(?:^|\n)\d+)\.$")
#: An ellipsis, a number, or what looks like an abbreviation: one letter, inner full stops, no vowel, or a common one.
_MAY_NOT_END = regex.compile(
    r"(?ri)(?:\.|\d|\b\p{L}|\.\w{1,3}|\b[b-df-hj-np-tv-xz]++"
    r"|\b(?:etc|al|incl|excl|misc|dept|est|min|max|sec|oz|in|no|co|corp|ave|usw|ca|env|ecc))\.$"
)
_WANTS_NUMBER = regex.compile(
    rf"(?r)\b(?:{MONTH}(?: \d\d?(?:[-–]\d\d?)?(?:st|nd|rd|th)?)?,|{MONTH}(?<=\.)|(?:No|pp?|ca?|max|ext|ft)\.)$"
)
_WANTS_DATE = regex.compile(rf"(?r)\b{SHORT_WEEKDAY}\.?,?$")
_SHORT_DATE = regex.compile(rf"(?r)\b(?:{MONTH}(?<=\.)|{SHORT_WEEKDAY}\.)$")
_TIME = regex.compile(rf"(?r)\d ?{MERIDIEM}$")
_LINKING_WORD = r"(?:a|an|the|and|but|or|so|that|which|who|when|where|while|if|with|from|for|in|on|at|by|to|of|is|was)"
LEFT_OPEN = regex.compile(rf"(?r)\b(?:{_LINKING_WORD}|{ABBREVIATION}\.)$")

# These patterns look ahead. None may match by the lack of something, which more text could undo.
_LINE_BREAK = regex.compile(r"[^\S\n]*\n")
_LOWER_CASE = regex.compile(r"\s+\p{Ll}")
_DIGIT = regex.compile(r"\s+\d")
_DATE = regex.compile(r"\s+(?:[A-Z][a-z]{2,8}\.?\s+\d|\d\d?\s+[A-Z])")
_PART_OF_TIME = regex.compile(rf"\s+(?:[-–(]|(?:[A-Z]{{1,3}}T|UTC|Eastern|Central|Pacific|{WEEKDAY})\W)")
#: A blank line, or the start of an item that Markdown does not know as one.
_NEW_BLOCK = regex.compile(r"[^\S\n]*\n(?:[\n•\p{Extended_Pictographic}]|[a-z][.)]\s|\p{Lu}\w{0,20}:)")
_NEW_SENTENCE = regex.compile(rf"[^\S\n]*\n(?=\p{{Lu}})(?i:{_LINKING_WORD}|it|we|you|he|she|they|this|my|our)\s")
_PROSE = regex.compile(rf"[^\S\n]*\n[^\n]{{1,100}}?(?:[.!?][\"”]?\s|[{FULL_WIDTH}]| *\n\p{{Ll}})")

#: The places at which a sentence or a clause may end.
_PLACE = regex.compile(rf"[{FULL_WIDTH}]++{CLOSERS}+(?=(?s:.))|[.!?…।؟,;:—–،]{CLOSERS}+(?=\s)|\S(?=[^\S\n]{{0,8}}\n)")


class Ending(IntEnum):
    """What ends at a place. A stronger ending has a higher value."""

    NOTHING = 0
    CLAUSE = 1
    SENTENCE = 2


class Undecided(Exception):
    """More text could change the answer."""


@dataclass(frozen=True)
class Lookahead:
    """The text after a place, as far as it has come."""

    text: str
    position: int
    has_ended: bool

    def __call__(self, pattern: regex.Pattern) -> bool:
        """Whether the pattern matches there. It raises `Undecided` if that is not known yet."""
        match = pattern.match(self.text, self.position, partial=not self.has_ended)
        if match and match.partial:
            raise Undecided
        return bool(match)


def ending(before: str, ahead: Lookahead, can_wait: bool = True) -> Ending:
    """What ends after the last word of `before`. A block, such as a heading or an item, ends as a sentence does.

    Without `can_wait`, a line break is judged without reading the whole of the next line.
    """
    by_marks = _ending_by_marks(before, ahead)
    if by_marks == Ending.SENTENCE or before[-1:] in FULL_WIDTH or not ahead(_LINE_BREAK):
        return by_marks
    line = before.rpartition("\n")[2]
    was_ended_on_purpose = len(line) < _SHORTEST_WRAPPED_LINE or line.endswith(":")
    return by_marks if not was_ended_on_purpose and _wraps(before, ahead, can_wait) else Ending.SENTENCE


def _ending_by_marks(before: str, ahead: Lookahead) -> Ending:
    if (_WANTS_NUMBER.match(before) and ahead(_DIGIT)) or (_WANTS_DATE.match(before) and ahead(_DATE)):
        # This comma or full stop is inside "March 3, 2027" or "No. 5".
        return Ending.NOTHING
    if _CLAUSE_END.match(before):
        is_range = before.endswith("–") and ahead(_DIGIT)
        return Ending.NOTHING if is_range else Ending.CLAUSE
    if not _SENTENCE_END.match(before) or _NOT_AN_END.match(before):
        return Ending.NOTHING
    if _TIME.match(before) and before.endswith("."):
        goes_on = ahead(_LOWER_CASE) or ahead(_PART_OF_TIME)
    else:
        is_doubtful = _MAY_NOT_END.match(before) or _SHORT_DATE.match(before)
        goes_on = bool(is_doubtful) and not ahead(_LINE_BREAK) and ahead(_LOWER_CASE)
    return Ending.NOTHING if goes_on else Ending.SENTENCE


def _wraps(before: str, ahead: Lookahead, can_wait: bool) -> bool:
    """Whether the next line goes on with the sentence."""
    if ahead(_NEW_BLOCK):
        return False
    if ahead(_LOWER_CASE) or ahead(_DIGIT) or LEFT_OPEN.match(before):
        return True
    # A capital starts a name or an item, and the rest of its line tells which.
    return can_wait and not ahead(_NEW_SENTENCE) and ahead(_PROSE)


def ends_sentence(before: str, after: str) -> bool:
    """Whether a sentence ends between two parts of a whole text."""
    return ending(before[-LOOKBACK:], Lookahead(after, 0, has_ended=True)) == Ending.SENTENCE


class Sentences:
    """Cuts a growing text wherever a sentence ends, or with `Ending.CLAUSE` wherever a clause does too."""

    def __init__(self, least: Ending = Ending.SENTENCE) -> None:
        self._least = least
        self._text = ""
        #: Where in `_text` the next piece starts, and how far the search for its end has come.
        self._start = 0
        self._searched = 0

    def add(self, more: str, has_ended: bool = False) -> list[str]:
        """Take more of the text, and return the pieces that it completes. With `has_ended`, that is all the rest."""
        self._text += more + "\n\n" * has_ended
        pieces = []
        for place in _PLACE.finditer(self._text, self._searched, partial=True):
            self._searched = place.start()
            if place.partial:
                break
            before = self._text[max(place.end() - LOOKBACK, 0) : place.end()]
            try:
                found = ending(before, Lookahead(self._text, place.end(), has_ended))
            except Undecided:
                break
            self._searched = place.end()
            if found >= self._least:
                pieces.append(self._text[self._start : place.end()])
                self._start = place.end()
        if has_ended:
            pieces.append(self._text[self._start :])
            self._start = self._searched = len(self._text)
        self._forget_old_text()
        return [piece.strip() for piece in pieces if piece.strip()]

    def _forget_old_text(self) -> None:
        old = max(self._start - LOOKBACK, 0)
        self._text = self._text[old:]
        self._start -= old
        self._searched -= old
