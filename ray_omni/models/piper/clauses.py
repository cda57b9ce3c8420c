"""Cuts a growing text into pieces to speak.

A cut depends on the text alone, never on how it arrived, so a replay is cut in the same places.
"""

from collections.abc import Callable

import regex

from ray_omni.models.piper.english.dates import MERIDIEM, MONTH, SHORT_WEEKDAY, WEEKDAY
from ray_omni.models.piper.language import ABBREVIATION
from ray_omni.models.piper.markup import ReasoningFilter

#: The fewest words before a cut at a comma, before a phrase, and anywhere: for the first piece, the second, and the
#: rest. The first is short to start soon, the second is made while it plays, and later ones are long to sound natural.
_WORDS_BEFORE_CUT = ((1, 3, 6), (3, 8, 14), (6, 25, 40))
#: How many more words are read for a place to cut, if there has been none.
_OVERRUN = 4
_LONGEST_WORD, _LONGEST_PIECE = 200, 600
#: A shorter line was ended on purpose.
_SHORTEST_WRAPPED_LINE = 20

_BLANKS = regex.compile(r"\s+")
_FULL_WIDTH = "。！？；，"
#: Full-width punctuation ends a word with no space after it.
_WORD = regex.compile(rf"(\s*+)([^\s{_FULL_WIDTH}]{{0,{_LONGEST_WORD - 1}}}+\S?)")

# These look at the words so far.
_CLOSERS = r"""["'”’)\]*_`]*"""
_SENTENCE_END = regex.compile(rf"(?r)[.!?…।؟]{_CLOSERS}$")
_CLAUSE_END = regex.compile(rf"(?r)(?:[,:—–،]|(?<!&#?\w+);){_CLOSERS}$")
_NOT_AN_END = regex.compile(rf"(?r)(?:(?<!\w|° ?){ABBREVIATION}|^\d+)\.$")
_WANTS_NUMBER = regex.compile(
    rf"(?r)\b(?:{MONTH}(?: \d\d?(?:[-–]\d\d?)?(?:st|nd|rd|th)?)?,|{MONTH}(?<=\.)|(?:No|pp?|ca?|max|ext|ft)\.)$"
)
_WANTS_DATE = regex.compile(rf"(?r)\b{SHORT_WEEKDAY}\.?,?$")
_TIME = regex.compile(rf"(?r)\d ?{MERIDIEM}$")
_RUNS_ON = regex.compile(
    rf"(?r)(?:\d[^\s,;]*(?: (?:\w+illion|thousand|of|sq|fl|°|{MERIDIEM}))?|\p{{Sc}}|(?<!\w){ABBREVIATION}\.)$"
)
_NAME = regex.compile(r"(?r)\b\p{Lu}\w*$")
_LINK = r"(?:a|an|the|and|but|or|so|that|which|who|when|where|while|if|with|from|for|in|on|at|by|to|of|is|was)"
_LEFT_OPEN = regex.compile(rf"(?r)\b(?:{_LINK}|{ABBREVIATION}\.)$")
_HEADING_OR_ROW = regex.compile(r"#{1,6} |\||\*\*[^*]+\*\*$|[-*_= ]+$")
_FENCE = regex.compile(r"(?:```|~~~)(?!.*```)")

# These look ahead. None may match by the lack of something, which more text could undo.
_LINE_BREAK = regex.compile(r" *\n")
_LOWER_CASE, _CAPITAL = regex.compile(r"\s+\p{Ll}"), regex.compile(r"\s+\p{Lu}")
_DIGIT, _AMOUNT = regex.compile(r"\s+\d"), regex.compile(r"\s+[\d\p{Sc}(+−–-]")
_DATE = regex.compile(r"\s+(?:[A-Z][a-z]{2,8}\.?\s+\d|\d\d?\s+[A-Z])")
_PART_OF_TIME = regex.compile(rf"\s+(?:[-–(]|(?:[A-Z]{{1,3}}T|UTC|Eastern|Central|Pacific|{WEEKDAY})\W)")
_OPENS_PHRASE = regex.compile(
    r"\s+(?:and|but|or|so|because|that|which|who|when|where|while|if|with|from|for|in|on|at|by|to)\s"
)
_ITEM = r"(?:[-*+•]|\d{1,3}[.)]|[a-z][.)])\s"
_NEW_BLOCK = regex.compile(
    rf"\n(?:[\n#>|\p{{Extended_Pictographic}}]|{_ITEM}|```|~~~|---|===|\*\*|\p{{Lu}}\w{{0,20}}:)"
)
_NEW_SENTENCE = regex.compile(rf"\n(?=\p{{Lu}})(?i:{_LINK}|it|we|you|he|she|they|this|my|our)\s")
_PROSE = regex.compile(rf"\n[^\n]{{1,100}}?(?:[.!?][\"”]?\s|[{_FULL_WIDTH}]| *\n\p{{Ll}})")


class _Undecided(Exception):
    """More text could change the answer."""


class Clauses:
    def __init__(self, english: bool) -> None:
        self._english = english
        self._reasoning = ReasoningFilter()
        #: What has come, how far it has been read, and whether that is all.
        self._text, self._at, self._final = "", 0, False
        #: The words since the last cut, and after how many of them a cut would split nothing that is read as one.
        self._words: list[str] = []
        self._loose = 0
        #: The start of the line being read, and whether it is in a block of code.
        self._line, self._in_code = "", False

    def add(self, more: str) -> None:
        self._append(self._reasoning.add(more))

    def end(self) -> None:
        if not self._final:
            self._append(self._reasoning.end() + "\n\n")
            self._final = True

    def _append(self, more: str) -> None:
        # Blank runs are shortened, or a long one would be searched again for each token.
        self._text, self._at = _BLANKS.sub(_shorten, self._text[self._at :] + more.replace("\r", " ")), 0

    def cut(self, spoken: int) -> str | None:
        """The next piece, after `spoken` that had something to say. None until it is known, and empty at the end."""
        while (match := _WORD.match(self._text, self._at)) and (word := match[2]):
            is_closed = word[-1] in _FULL_WIDTH or len(word) == _LONGEST_WORD
            if match.end() == len(self._text) and not is_closed:
                return None
            if "\n" in match[1]:
                self._line, self._in_code = "", self._in_code != bool(_FENCE.match(self._line))
            words, line = [*self._words, word], f"{self._line[:_LONGEST_WORD]} {word}".lstrip(" ")
            try:
                count = len(words) if is_closed else self._cut_after(words, line, match.end(), spoken)
            except _Undecided:
                return None
            self._at, self._line, self._words = match.end(), line, words[count:]
            if count:
                self._loose = 0
                return " ".join(words[:count])
        return "" if self._final else None

    def _cut_after(self, words: list[str], line: str, end: int, spoken: int) -> int:
        """How many of the words make a piece. Zero to read on."""

        def ahead(pattern: regex.Pattern) -> bool:
            match = pattern.match(self._text, end, partial=not self._final)
            if match and match.partial:
                raise _Undecided
            return bool(match)

        at_comma, at_phrase, anywhere = _WORDS_BEFORE_CUT[min(spoken, len(_WORDS_BEFORE_CUT) - 1)]
        count, text, breaks = len(words), " ".join(words), ahead(_LINE_BREAK)
        if breaks and (self._in_code or _ends_by_itself(line)):
            return count
        if (_WANTS_NUMBER.match(text) and ahead(_DIGIT)) or (_WANTS_DATE.match(text) and ahead(_DATE)):
            pass  # This comma or full stop is inside "March 3, 2027" or "No. 5".
        elif _SENTENCE_END.match(text) and not _NOT_AN_END.match(text):
            may_go_on = text[-1] == "." and (not breaks or _TIME.match(text))
            if not (may_go_on and (ahead(_LOWER_CASE) or (_TIME.match(text) and ahead(_PART_OF_TIME)))):
                return count
        elif count >= at_comma and _CLAUSE_END.match(text) and not (text[-1] == "–" and ahead(_DIGIT)):
            return count
        if breaks and (ahead(_NEW_BLOCK) or not _wraps(text, spoken, ahead)):
            return count
        if count < anywhere and self._english and count >= at_phrase and text[-1] != "." and ahead(_OPENS_PHRASE):
            return count
        runs_on = _RUNS_ON.match(text) or (self._english and _LEFT_OPEN.match(text))
        if not (runs_on or ahead(_AMOUNT) or (_NAME.match(text) and ahead(_CAPITAL))):
            self._loose = count
        # Stepping back to the last loose place, rather than reading on to the next, keeps the piece on time.
        if count >= anywhere + _OVERRUN or len(text) > _LONGEST_PIECE:
            return self._loose or count
        return self._loose if count >= anywhere else 0


def _shorten(blanks: regex.Match) -> str:
    before, line_break, after = blanks[0].partition("\n")
    if not line_break:
        return " " * min(len(before), 2)
    # In Markdown, two spaces keep a line's end.
    return "\n\n" if len(before) > 1 or "\n" in after else "\n"


def _ends_by_itself(line: str) -> bool:
    is_short = len(line) < _SHORTEST_WRAPPED_LINE
    return bool(is_short or line[-1] == ":" or _HEADING_OR_ROW.match(line) or _FENCE.match(line))


def _wraps(text: str, spoken: int, ahead: Callable[[regex.Pattern], bool]) -> bool:
    """Whether the next line goes on with the sentence."""
    if ahead(_LOWER_CASE) or ahead(_DIGIT) or _LEFT_OPEN.match(text):
        return True
    # A capital starts a name or an item. The rest of its line tells which, but the first piece cannot wait for that.
    return spoken > 0 and not ahead(_NEW_SENTENCE) and ahead(_PROSE)
