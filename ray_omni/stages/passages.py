"""Tokenizes a growing text, and cuts it into passages that a talker reads well.

Tokens and cuts depend on the text alone, never on how it arrived, so a replay gets the same.
"""

import re
from collections.abc import Callable

_FULL_WIDTH = "。！？，、；："
#: No token of a byte-level BPE spans these places, so the words between them can be tokenized one by one.
_WORD_END = re.compile(rf"\S(?= )|[^\W_](?=[\s{_FULL_WIDTH}])|[^\w\s][\r\n]+(?=\S)")
_LONGEST_WORD = 200
_CLOSERS = r"""["'”’)\]」』]*"""
_SENTENCE_END = re.compile(rf"[.!?…।؟]{_CLOSERS}$")
#: A title, an initial, "e.g." or the number of an item.
_NOT_AN_END = re.compile(r"(?:\b[A-Z][a-z]{0,3}|\.\w|^\s*\d+)\.$")
_CLAUSE_END = re.compile(rf"[,;:—،]{_CLOSERS}$")
#: Full-width marks have no space after them, so they begin the next word.
_FULL_STOP, _FULL_WIDTH_MARK = (re.compile(rf"[{marks}]+{_CLOSERS}") for marks in (_FULL_WIDTH[:3], _FULL_WIDTH))


class Passages:
    """A passage ends with the first sentence that takes it to `size` tokens.

    Failing that, it ends at a clause past one and a half times as many, or at any word past twice as many.
    `spoken` gives a word as it is to be read, with the blanks before it, or nothing.
    """

    def __init__(self, tokenize: Callable[[str], list[int]], size: int, spoken: Callable[[str], str] = str) -> None:
        #: The tokens that are settled. No passage is empty.
        self.tokens: list[list[int]] = []
        self.has_ended = False
        self._tokenize, self._size, self._spoken = tokenize, size, spoken
        self._pending = self._last_word = ""

    def is_whole(self, number: int) -> bool:
        return self.has_ended or number + 1 < len(self.tokens)

    def first(self, text: str) -> list[int]:
        """The first passage of a whole text, which is read no further than it takes to know that."""
        for at in range(0, len(text), _LONGEST_WORD):
            if not self.is_whole(0):
                self.add(text[at : at + _LONGEST_WORD])
        self.end()
        return self.tokens[0]

    def add(self, more: str) -> None:
        text, at = self._pending + more, 0
        while (found := _WORD_END.search(text, at, at + _LONGEST_WORD + 1)) or len(text) - at > _LONGEST_WORD:
            end = found.end() if found else at + _LONGEST_WORD
            self._add_word(text[at:end])
            at = end
        self._pending = text[at:]

    def end(self) -> None:
        self._add_word(self._pending.rstrip())
        self._pending, self.has_ended = "", True

    def _add_word(self, word: str) -> None:
        if not (word := self._spoken(word)).strip():
            return
        if (cut := self._cut_in(word) if self.tokens else 0) is None:
            self.tokens[-1] += self._tokenize(word)
        else:
            if cut:
                self.tokens[-1] += self._tokenize(word[:cut])
            if rest := word[cut:].lstrip():
                self.tokens.append(self._tokenize(rest))
        self._last_word = word

    def _cut_in(self, word: str) -> int | None:
        """How much of the word ends this passage, if the next one begins here."""
        if (fullness := len(self.tokens[-1]) / self._size) < 1:
            return None
        if mark := (_FULL_STOP if fullness < 1.5 else _FULL_WIDTH_MARK).match(word):
            return mark.end()
        last, following = self._last_word.rstrip(), word.lstrip()
        line_breaks = (self._last_word[len(last) :] + word.removesuffix(following)).count("\n")
        is_sentence = _SENTENCE_END.search(last) and not _NOT_AN_END.search(last) and not following[0].islower()
        is_clause = line_breaks or _CLAUSE_END.search(last) or _SENTENCE_END.search(last)
        return 0 if is_sentence or line_breaks > 1 or (is_clause and fullness >= 1.5) or fullness >= 2 else None
