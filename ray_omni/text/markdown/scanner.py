"""A reader of a growing text, written as straight-line code that pauses wherever it needs more of the text."""

from abc import ABC, abstractmethod
from collections.abc import Generator
from typing import TypeVar

import regex

T = TypeVar("T")
#: A step that may pause until more text has come. Call it with `yield from`.
Scan = Generator[None, None, T]

_ANY = regex.compile(r"(?s).")
_LINE_END = regex.compile(r"\n")


class Scanner(ABC):
    """A subclass implements `_read` with the methods below, which answer only once more text cannot change the answer.

    Every offset counts from the first character that has not been taken.
    """

    def __init__(self) -> None:
        self._text = ""
        self._position = 0
        self._has_ended = False
        self._output: list[str] = []
        self._steps = self._read()

    def add(self, more: str) -> str:
        """Take more of the text, and return the output that it settles."""
        self._text = self._text[self._position :] + more
        self._position = 0
        next(self._steps, None)
        output = "".join(self._output)
        self._output.clear()
        return output

    def end(self) -> str:
        """Return the rest of the output."""
        self._has_ended = True
        # With this, every line has its line break, and no pattern needs a case for the end of the text.
        return self.add("\n")

    @abstractmethod
    def _read(self) -> Scan[None]:
        """Read the whole text, and append to `_output`."""

    def _has_more(self) -> Scan[bool]:
        return bool((yield from self._peek(_ANY)))

    def _peek(self, pattern: regex.Pattern, offset: int = 0) -> Scan[str]:
        """The text that the pattern matches at the offset, or an empty string.

        A pattern that ends with a repeat must look at the character after it, or it would match too little too soon.
        """
        while True:
            match = pattern.match(self._text, self._position + offset, partial=not self._has_ended)
            if not (match and match.partial):
                return match[0] if match else ""
            yield

    def _find(self, pattern: regex.Pattern, offset: int = 0) -> Scan[tuple[str, int]]:
        """The pattern's first match from the offset on, or an empty string, and the offset of its end."""
        while True:
            match = pattern.search(self._text, self._position + offset, partial=not self._has_ended)
            if not match:
                return "", offset
            if not match.partial:
                return match[0], match.end() - self._position
            offset = match.start() - self._position
            yield

    def _peek_line(self, offset: int = 0) -> Scan[str]:
        """The text from the offset to the end of its line, with the line break. It is empty past the last line."""
        _, end = yield from self._find(_LINE_END, offset)
        return self._text[self._position + offset : self._position + end]

    def _take(self, length: int) -> str:
        start = self._position
        self._position += length
        return self._text[start : self._position]

    def _take_match(self, pattern: regex.Pattern) -> Scan[str]:
        match = yield from self._peek(pattern)
        return self._take(len(match))
