"""Splits an answer into reasoning, text and calls as it is written. Where it is cut makes no difference."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import regex

from ray_omni.text.chat.answer_format import AnswerFormat, CallFormat, Literals, Tags, ValueKind
from ray_omni.text.chat.literals import Incomplete, read_literals

Kind = Literal["text", "reasoning", "markup", "name", "arguments"]

_NAME = r"\s*+([\w.:/-]{1,128}+)(?=[^\w.:/-])"
_PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}


class AnswerPiece(NamedTuple):
    kind: Kind
    text: str
    #: How many of the answer's characters it stands for.
    size: int


class _NeedsMore(Exception):
    """The held text cannot be placed until more has come."""


def _loose(markup: str) -> str:
    """A pattern for this markup, however it is spaced."""
    return "".join(r"\s*+" + regex.escape(word) for word in regex.findall(r"[{}:,]|[^\s{}:,]+", markup))


class AnswerParser:
    """Each state is a method that takes what it can from the front of the held text.

    Calls are always written under a grammar, so they are well formed. But an answer may be cut short anywhere.
    """

    def __init__(self, form: AnswerFormat) -> None:
        self.whole_calls = 0
        self._form = form
        #: The text that has come and is not yet placed.
        self._held = ""
        self._is_last = False
        self._pieces: list[AnswerPiece] = []
        self._state: Callable[[], None] = self._text
        if form.starts_reasoning:
            self._state = self._before_reasoning
        elif form.reasoning or form.calls:
            self._state = self._start
        elif form.begins_with_space:
            self._state = self._gap
        #: The function that is being called.
        self._name = ""
        #: The last key of its tagged arguments.
        self._key = ""
        #: Whether the model has said that the value of that key is a string.
        self._is_marked_as_text = False
        # These three follow arguments that are JSON, to find where they end.
        self._depth = 0
        self._in_string = False
        self._escaped = False

    @property
    def is_at_text(self) -> bool:
        """Whether a character that begins no marker would be text."""
        return not self._held and self._state in (self._start, self._gap, self._text)

    def feed(self, text: str, is_last: bool = False) -> list[AnswerPiece]:
        self._held = self._held + text
        self._is_last = is_last
        self._pieces = []
        with suppress(_NeedsMore):
            while self._held and not (self._form.one_call and self.whole_calls):
                self._state()
        if is_last or (self._form.one_call and self.whole_calls):
            self._take("markup", len(self._held))
        return self._pieces

    @property
    def _calls(self) -> CallFormat:
        assert self._form.calls
        return self._form.calls

    def _take(self, kind: Kind, size: int, text: str | None = None) -> None:
        """Make a piece of the first `size` held characters. With `text`, the piece has that in their place."""
        if size or text:
            self._pieces.append(AnswerPiece(kind, self._held[:size] if text is None else text, size))
        self._held = self._held[size:]

    def _match(self, pattern: str) -> regex.Match | None:
        found = regex.match(pattern, self._held, partial=True)
        # At the answer's end, a marker's beginning is only text. But what may be a call's stays held, and is dropped.
        is_text = self._state == self._start and pattern != self._call_pattern()
        if found and found.partial and self._is_last and is_text:
            return None
        if found and found.partial:
            raise _NeedsMore
        return found

    def _take_until(self, kind: Kind, pattern: str) -> regex.Match | None:
        """Take all before the pattern, and before anything that may become it."""
        found = regex.search(pattern, self._held, partial=not self._is_last)
        self._take(kind, found.start() if found else len(self._held))
        if found and found.partial:
            raise _NeedsMore
        return found

    def _start(self) -> None:
        """The answer may open with reasoning, a call or text."""
        if self._form.reasoning and (found := self._match(_loose(self._form.reasoning[0]))):
            self._take("markup", found.end())
            self._state = self._before_reasoning
        else:
            self._begin_call_or_text()

    def _before_reasoning(self) -> None:
        if self._skips_space():
            self._state = self._reasoning

    def _reasoning(self) -> None:
        assert self._form.reasoning
        if found := self._take_until("reasoning", _loose(self._form.reasoning[1])):
            self._take("markup", len(found[0]))
            self._state = self._gap

    def _gap(self) -> None:
        """White space before the text is markup."""
        if self._skips_space():
            self._begin_call_or_text()

    def _begin_call_or_text(self) -> None:
        if self._form.calls and self._match(self._call_pattern()):
            self._state = self._call
            return
        if self._form.text_opener and (found := self._match(_loose(self._form.text_opener))):
            self._take("markup", found.end())
        self._state = self._text

    def _skips_space(self) -> bool:
        self._take("markup", len(self._held) - len(self._held.lstrip()))
        return bool(self._held)

    def _text(self) -> None:
        if self._form.calls and self._calls.opener and not self._form.is_json:
            if self._take_until("text", regex.escape(self._calls.opener)):
                self._state = self._call
        else:
            self._take("text", len(self._held))

    def _call_pattern(self) -> str:
        """What shows that the answer begins with a call."""
        calls = self._form.calls
        if not calls:
            return ""
        # An answer in JSON begins with a bracket too, so where there is no opener, only a whole header shows a call.
        return _loose(calls.opener) if calls.opener else self._header(calls.start)

    def _header(self, lead: str) -> str:
        """A pattern for `lead`, a function's name, and all that comes before its arguments."""
        syntax = self._calls.syntax
        header = _loose(lead) + _NAME + _loose(self._calls.after_name)
        if isinstance(syntax, Tags):
            return header
        return rf"{header}\s*+(?={regex.escape(syntax.open if syntax else '{')})"

    def _begins_call(self, lead: str) -> bool:
        found = self._match(self._header(lead))
        if not found:
            return False
        self._name = found[1]
        self._key = ""
        self._take("name", found.end(), self._name)
        match self._calls.syntax:
            case Tags():
                self._state = self._tagged_key
            case Literals():
                self._state = self._literal_arguments
            case None:
                self._state = self._json_arguments
        return True

    def _call(self) -> None:
        if not self._begins_call(self._calls.start):
            self._state = self._ending

    def _literal_arguments(self) -> None:
        assert isinstance(self._calls.syntax, Literals)
        try:
            arguments, size = read_literals(self._held, self._calls.syntax)
        except Incomplete:
            raise _NeedsMore from None
        self._take("arguments", size, json.dumps(arguments, ensure_ascii=False))
        self._end_call()

    def _json_arguments(self) -> None:
        for size, character in enumerate(self._held, 1):
            if self._in_string:
                self._in_string = self._escaped or character != '"'
                self._escaped = character == "\\" and not self._escaped
            elif character == '"':
                self._in_string = True
            elif character == "{":
                self._depth += 1
            elif character == "}":
                self._depth -= 1
            if not self._depth:
                self._take("arguments", size)
                self._end_call()
                return
        self._take("arguments", len(self._held))

    def _tagged_key(self) -> None:
        tags = self._calls.syntax
        assert isinstance(tags, Tags)
        closers = "|".join(_loose(closer) for closer in (tags.key_close, tags.json_key_close) if closer)
        if found := self._match(rf"{_loose(tags.key_open)}([^<>\n]+?)({closers})"):
            self._is_marked_as_text = bool(tags.json_key_close) and found[2] == tags.key_close
            lead = ", " if self._key else "{"
            self._key = found[1]
            self._take("arguments", found.end(), f"{lead}{json.dumps(self._key.strip(), ensure_ascii=False)}: ")
            self._state = self._tagged_value
        else:
            self._take("arguments", 0, "}" if self._key else "{}")
            self._end_call()

    def _tagged_value(self) -> None:
        tags = self._calls.syntax
        assert isinstance(tags, Tags)
        value, closer, _ = self._held.partition(tags.value_close.strip())
        if not closer:
            raise _NeedsMore
        size = len(value + closer)
        newline = "\n" if tags.key_close.endswith("\n") else ""
        kind = self._form.value_kinds.get(self._name, {}).get(self._key.strip(), "json")
        kind = "text" if self._is_marked_as_text else kind
        self._take("arguments", size, _as_json(value.removeprefix(newline).removesuffix(newline), kind))
        self._state = self._tagged_key

    def _end_call(self) -> None:
        self.whole_calls += 1
        self._state = self._after_call

    def _after_call(self) -> None:
        between = self._calls.between
        if between is None or not self._begins_call(between):
            self._state = self._ending

    def _ending(self) -> None:
        """An answer ends with its calls, so all that follows them is markup."""
        self._take("markup", len(self._held))


def _refuse(constant: str) -> Any:
    raise ValueError(f"{constant} is not JSON")


def _as_json(value: str, kind: ValueKind) -> str:
    written = _PYTHON_LITERALS.get(value.strip(), value.strip())
    with suppress(ValueError, RecursionError):
        is_scalar = isinstance(json.loads(written, parse_constant=_refuse), int | float)
        if kind == "json" or (kind == "mostly text" and not is_scalar):
            return written
    return json.dumps(value, ensure_ascii=False)
