"""How a model marks up its answer: its reasoning, and its calls of tools."""

import re
from dataclasses import dataclass, field
from typing import Literal

from msgspec import Struct

#: How a tagged argument is read. "text" takes it as it stands. "json" takes it as JSON if it is valid JSON, and else
#: as text. "mostly text" does the same, except that a number or a boolean stays text.
ValueKind = Literal["text", "mostly text", "json"]
_MARKER = re.compile(r"<[^<>]+>|\[\w+\]")


# These two are tagged structs, so that a stage can tell which of them it has been sent.
class Tags(Struct, frozen=True, tag=True):
    """Each argument is `key_open KEY key_close VALUE value_close`."""

    key_open: str
    key_close: str
    value_close: str
    #: What takes the place of `key_close` before a value that is not a string, if the two differ.
    json_key_close: str | None = None


class Literals(Struct, frozen=True, tag=True):
    """The arguments are `open KEY assign VALUE`, any more of `separator KEY assign VALUE`, and `close`."""

    open: str
    assign: str
    separator: str
    close: str
    #: The marker on each side of a string, which then has no escapes. None means that values are Python's or JSON's.
    quote: str | None = None


@dataclass(frozen=True)
class CallFormat:
    """Calls are `start NAME after_name ARGUMENTS`, any more of `between NAME after_name ARGUMENTS`, and `end`."""

    start: str
    after_name: str
    #: None if the model makes one call at a time.
    between: str | None
    end: str
    #: How the arguments are written. None means as a JSON object.
    syntax: Tags | Literals | None = None
    #: The beginning of `start` that shows a call, if its first marker can begin other things too.
    long_opener: str = ""

    @property
    def opener(self) -> str:
        """The marker that begins calls. Where there is none, they are bare JSON at the start of the answer."""
        found = _MARKER.match(self.start)
        return self.long_opener or (found[0] if found else "")


@dataclass(frozen=True)
class AnswerFormat:
    """What one request's answer may hold. By default it is all text."""

    #: The markers around reasoning.
    reasoning: tuple[str, str] | None = None
    #: Whether the prompt ends with the first of those markers.
    starts_reasoning: bool = False
    #: The markup before the answer's text, if the model writes any.
    text_opener: str = ""
    #: Whether the model writes the space that its template puts before an answer. That is no part of the text.
    begins_with_space: bool = False
    calls: CallFormat | None = None
    one_call: bool = False
    #: For calls with `Tags`: how to read each argument, by tool and key.
    value_kinds: dict[str, dict[str, ValueKind]] = field(default_factory=dict)
    #: Whether its text is JSON, in whose strings a marker means nothing.
    is_json: bool = False
    #: End the paragraph before the first call, for a talker that reads text and would wait for the next word.
    pauses_at_calls: bool = False
    #: These end the answer, besides the request's own stop strings.
    stop_strings: tuple[str, ...] = ()
    #: What the whole answer is held to, in llguidance's Lark.
    grammar: str | None = None
