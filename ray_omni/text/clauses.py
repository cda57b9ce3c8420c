"""Cuts growing Markdown into the short pieces that a voice such as Piper speaks one at a time.

A cut depends on the text alone, never on how it arrived, so a replay is cut in the same places.
"""

from typing import NamedTuple

import regex

from ray_omni.text.english.dates import MERIDIEM
from ray_omni.text.markdown import VisibleText
from ray_omni.text.sentences import ABBREVIATION, LEFT_OPEN, LOOKBACK, Ending, Lookahead, Undecided, ending


class _LeastWords(NamedTuple):
    """How many words a piece needs before it is cut at each kind of place."""

    at_clause: int
    at_phrase: int
    anywhere: int


#: The first piece is short to start soon, the second is made while it plays, and later ones are long to sound natural.
_LEAST_WORDS = (_LeastWords(1, 3, 6), _LeastWords(3, 8, 14), _LeastWords(6, 25, 40))
#: How many more words are read for a place to cut, if there has been none.
_OVERRUN = 4
_LONGEST_WORD = 200
_LONGEST_PIECE = 600

_BLANKS = regex.compile(r"\s+")
#: These marks end a word, and a piece, with no space after them.
_FULL_WIDTH = "。！？；，"
_WORD = regex.compile(rf"(\s*+)([^\s{_FULL_WIDTH}]{{0,{_LONGEST_WORD - 1}}}+\S?)")

# These patterns look at the words so far.
_RUNS_ON = regex.compile(
    rf"(?r)(?:\d[^\s,;]*(?: (?:\w+illion|thousand|of|sq|fl|°|{MERIDIEM}))?|\p{{Sc}}|(?<!\w){ABBREVIATION}\.)$"
)
_NAME = regex.compile(r"(?r)\b\p{Lu}\w*$")

# These patterns look ahead.
_CAPITAL = regex.compile(r"\s+\p{Lu}")
_AMOUNT = regex.compile(r"\s+[\d\p{Sc}(+−–-]")
_OPENS_PHRASE = regex.compile(
    r"\s+(?:and|but|or|so|because|that|which|who|when|where|while|if|with|from|for|in|on|at|by|to)\s"
)


class Clause(NamedTuple):
    #: It is empty at the end of the text.
    text: str
    #: Whether a paragraph, a heading, an item or a row begins with it.
    starts_block: bool = False
    #: What ends with it. A piece that was cut for its length ends nothing.
    ending: Ending = Ending.SENTENCE


class Clauses:
    def __init__(self, english: bool, code_notice: str | None = None) -> None:
        self._english = english
        self._markdown = VisibleText(code_notice)
        #: The visible text that has come, and how far it has been read.
        self._text = ""
        self._position = 0
        self._has_ended = False
        #: The end of the text that has been read.
        self._read = ""
        #: The words since the last cut.
        self._words: list[str] = []
        #: Whether a blank line came before the first of those words.
        self._starts_block = False
        #: After this many of those words, a cut would split nothing that is read as one, such as "$1.5 million".
        self._safe_cut = 0

    def add(self, markdown: str) -> None:
        self._append(self._markdown.add(markdown))

    def end(self) -> None:
        if not self._has_ended:
            self._append(self._markdown.end() + "\n\n")
            self._has_ended = True

    def cut(self, spoken: int) -> Clause | None:
        """The next piece, after `spoken` that had something to say. It is None until it is known."""
        while (match := _WORD.match(self._text, self._position)) and match[2]:
            blanks, word = match.groups()
            is_closed = word[-1] in _FULL_WIDTH or len(word) == _LONGEST_WORD
            if match.end() == len(self._text) and not is_closed:
                return None
            words = [*self._words, word]
            read = (self._read + ("\n" if "\n" in blanks else " ") + word).lstrip()[-LOOKBACK:]
            ahead = Lookahead(self._text, match.end(), self._has_ended)
            try:
                if is_closed:
                    found = Ending.SENTENCE if word[-1] in "。！？" else Ending.CLAUSE
                else:
                    found = ending(read, ahead, can_wait=spoken > 0)
                count = len(words) if is_closed else self._words_to_cut(words, found, ahead, spoken)
            except Undecided:
                return None
            if not self._words:
                self._starts_block = "\n\n" in blanks
            self._position = match.end()
            self._read = read
            self._words = words[count:]
            if count:
                clause = Clause(" ".join(words[:count]), self._starts_block, Ending.NOTHING if self._words else found)
                self._safe_cut = 0
                self._starts_block = False
                return clause
        return Clause("") if self._has_ended else None

    def _append(self, more: str) -> None:
        # Runs of blanks are shortened, or a long one would be searched again for each token.
        self._text = _BLANKS.sub(_shorten, self._text[self._position :] + more)
        self._position = 0

    def _words_to_cut(self, words: list[str], found: Ending, ahead: Lookahead, spoken: int) -> int:
        """How many of the words make a piece, or zero to read on."""
        least = _LEAST_WORDS[min(spoken, len(_LEAST_WORDS) - 1)]
        count = len(words)
        piece = " ".join(words)
        if found == Ending.SENTENCE or (found == Ending.CLAUSE and count >= least.at_clause):
            return count
        may_end_phrase = self._english and least.at_phrase <= count < least.anywhere and not piece.endswith(".")
        if may_end_phrase and ahead(_OPENS_PHRASE):
            return count
        runs_on = _RUNS_ON.match(piece) or (self._english and LEFT_OPEN.match(piece))
        if not (runs_on or ahead(_AMOUNT) or (_NAME.match(piece) and ahead(_CAPITAL))):
            self._safe_cut = count
        # Stepping back to the last safe place, rather than reading on to the next, keeps the piece on time.
        if count >= least.anywhere + _OVERRUN or len(piece) > _LONGEST_PIECE:
            return self._safe_cut or count
        return self._safe_cut if count >= least.anywhere else 0


def _shorten(blanks: regex.Match) -> str:
    before, line_break, after = blanks[0].partition("\n")
    if not line_break:
        return " " * min(len(before), 2)
    # In Markdown, two spaces keep a line's end.
    return "\n\n" if len(before) > 1 or "\n" in after else "\n"
