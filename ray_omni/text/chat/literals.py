"""Reads and writes arguments that are literals: those of a Python call, or of an object with bare keys."""

import ast
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import regex

from ray_omni.text.chat.answer_format import Literals

_PYTHON_STRING = r""" "(?:[^"\\]|\\.)*+" | '(?:[^'\\]|\\.)*+' """
_CONSTANTS = {"True": True, "False": False, "None": None}


class Incomplete(Exception):
    """The text ends before the arguments do."""


def write_literals(arguments: Mapping[str, Any], syntax: Literals) -> str:
    pairs = (f"{key}{syntax.assign}{write_value(value, syntax)}" for key, value in arguments.items())
    return syntax.open + syntax.separator.join(pairs) + syntax.close


def write_value(value: Any, syntax: Literals) -> str:
    if syntax.quote is None:
        return repr(value) if value is None or isinstance(value, bool) else json.dumps(value, ensure_ascii=False)
    if isinstance(value, Mapping):
        return write_literals(value, syntax)
    if isinstance(value, list):
        return f"[{syntax.separator.join(write_value(item, syntax) for item in value)}]"
    return syntax.quote + value + syntax.quote if isinstance(value, str) else json.dumps(value)


def read_literals(text: str, syntax: Literals) -> tuple[dict[str, Any], int]:
    """The arguments at the start of the text, and their length there. A grammar has kept them well formed."""
    reader = _Reader(text, syntax)
    reader.take(regex.escape(syntax.open))
    return reader.pairs(syntax.assign, syntax.close), reader.position


class _Reader:
    def __init__(self, text: str, syntax: Literals) -> None:
        self.position = 0
        self._text = text
        self._quote = syntax.quote
        marker = regex.escape(syntax.quote or "")
        self._string = f"{marker}.*?{marker}" if syntax.quote else f"(?x:{_PYTHON_STRING})"

    def take(self, pattern: str) -> str:
        found = self._try(pattern)
        if found is None:
            raise Incomplete
        return found

    def pairs(self, assign: str, close: str) -> dict[str, Any]:
        pairs = {}
        while self._try(rf",?\s*{regex.escape(close)}") is None:
            self._try(",")
            quoted = self._try(self._string)
            key = self._unquoted(quoted) if quoted else self.take(f"[^{regex.escape(assign)}]+")
            self.take(regex.escape(assign))
            pairs[key] = self._value()
        return pairs

    def _value(self) -> Any:
        if quoted := self._try(self._string):
            return self._unquoted(quoted)
        if self._try(r"\{"):
            return self.pairs(":", "}")
        if self._try(r"\["):
            items = []
            while self._try(r"\]") is None:
                self._try(",")
                items.append(self._value())
            return items
        word = self.take(r"[\w.+-]++(?=.)")
        return _CONSTANTS[word] if word in _CONSTANTS else json.loads(word)

    def _unquoted(self, quoted: str) -> str:
        if self._quote:
            return quoted.removeprefix(self._quote).removesuffix(self._quote)
        with suppress(ValueError):
            return json.loads(quoted)
        return ast.literal_eval(quoted)

    def _try(self, pattern: str) -> str | None:
        """Take the pattern, after any white space, if it comes next."""
        found = regex.match(rf"\s*+({pattern})", self._text, regex.DOTALL, pos=self.position)
        if not found:
            return None
        self.position = found.end()
        return found[1]
