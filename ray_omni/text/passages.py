"""Tokenizes growing Markdown, and cuts it into the long passages that a voice such as Qwen3-TTS reads well.

Tokens and cuts depend on the text alone, never on how it arrived, so a replay gets the same.
"""

import re
from collections.abc import Callable

from ray_omni.text.markdown import VisibleText
from ray_omni.text.sentences import CLOSERS, FULL_WIDTH, LOOKBACK, Ending, Lookahead, Undecided, ending

#: No token of a byte-level BPE spans these places, so the words between them can be tokenized one by one.
_WORD_END = re.compile(rf"\S(?= )|[^\W_](?=[\s{FULL_WIDTH}])|[^\w\s][\r\n]+(?=\S)")
_LONGEST_WORD = 200
#: Full-width marks have no space after them, so they begin the next word.
_LEADING_MARKS = re.compile(rf"(?:[{FULL_WIDTH}]+{CLOSERS})?")


class Passages:
    """A passage ends with the first sentence that takes it to `size` tokens.

    Failing that, it ends at a clause past one and a half times as many, or at any word past twice as many.
    """

    def __init__(self, tokenize: Callable[[str], list[int]], size: int, code_notice: str | None = None) -> None:
        #: The tokens that are settled. No passage is empty.
        self.tokens: list[list[int]] = []
        self.has_ended = False
        self._tokenize = tokenize
        self._size = size
        self._markdown = VisibleText(code_notice)
        #: The end of the visible text that has been tokenized, and all that has not.
        self._read = ""
        self._pending = ""

    def is_whole(self, number: int) -> bool:
        return self.has_ended or number + 1 < len(self.tokens)

    def first(self, markdown: str) -> list[int]:
        """The first passage of a whole text, which is read no further than it takes to know that."""
        for start in range(0, len(markdown), _LONGEST_WORD):
            if not self.is_whole(0):
                self.add(markdown[start : start + _LONGEST_WORD])
        self.end()
        return self.tokens[0] if self.tokens else []

    def add(self, markdown: str) -> None:
        self._pending += self._markdown.add(markdown)
        self._read_words()

    def end(self) -> None:
        self._pending = (self._pending + self._markdown.end()).rstrip()
        self.has_ended = True
        self._read_words()

    def _read_words(self) -> None:
        start = 0
        while end := self._word_end(start):
            word = self._pending[start:end]
            try:
                cut = self._cut_in(start, end) if self.tokens else 0
            except Undecided:
                break
            self._add_word(word, cut)
            self._read = (self._read + word)[-LOOKBACK:]
            start = end
        self._pending = self._pending[start:]

    def _word_end(self, start: int) -> int | None:
        """Where the pending word at `start` ends, if that is known."""
        if found := _WORD_END.search(self._pending, start, start + _LONGEST_WORD + 1):
            return found.end()
        if len(self._pending) - start > _LONGEST_WORD:
            return start + _LONGEST_WORD
        return len(self._pending) if self.has_ended and start < len(self._pending) else None

    def _add_word(self, word: str, cut: int | None) -> None:
        if not word.strip():
            return
        if cut is None:
            self.tokens[-1] += self._tokenize(word)
            return
        if cut:
            self.tokens[-1] += self._tokenize(word[:cut])
        if rest := word[cut:].lstrip():
            self.tokens.append(self._tokenize(rest))

    def _cut_in(self, start: int, end: int) -> int | None:
        """How much of the pending word belongs to this passage, if the next passage begins in it."""
        fullness = len(self.tokens[-1]) / self._size
        if fullness < 1:
            return None
        marks = _LEADING_MARKS.findall(self._pending, start, end)[0]
        if fullness >= 2:
            return len(marks)
        before = (self._read + marks).rstrip()
        after = (self._read + marks)[len(before) :] + self._pending[start + len(marks) :][: 2 * _LONGEST_WORD]
        found = ending(before, Lookahead(after, 0, self.has_ended))
        return len(marks) if found >= (Ending.SENTENCE if fullness < 1.5 else Ending.CLAUSE) else None
