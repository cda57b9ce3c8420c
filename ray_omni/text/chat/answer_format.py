"""How a model marks up its answer: its reasoning, and its calls of tools."""

import re
from dataclasses import dataclass, field
from typing import Literal

#: How a tagged argument is read. "text" takes it as it stands. "json" takes it as JSON if it is valid JSON, and else
#: as text. "mostly text" does the same, except that a number or a boolean stays text.
ValueKind = Literal["text", "mostly text", "json"]
_MARKER = re.compile(r"<[^<>]+>|\[\w+\]")


@dataclass(frozen=True)
class Tags:
    """Each argument is `key_open KEY key_close VALUE value_close`."""

    key_open: str
    key_close: str
    value_close: str


@dataclass(frozen=True)
class CallFormat:
    """Calls are `start NAME after_name ARGUMENTS`, any more of `between NAME after_name ARGUMENTS`, and `end`."""

    start: str
    after_name: str
    #: None if the model makes one call at a time.
    between: str | None
    end: str
    #: None if the arguments are a JSON object.
    tags: Tags | None = None

    @property
    def opener(self) -> str:
        """The marker that begins calls. Where there is none, they are bare JSON at the start of the answer."""
        found = _MARKER.match(self.start)
        return found[0] if found else ""

    @property
    def closer(self) -> str:
        """The marker that ends calls, if there is one."""
        markers = _MARKER.findall(self.end)
        return markers[-1] if markers else ""


@dataclass(frozen=True)
class AnswerFormat:
    """What one request's answer may hold. By default it is all text."""

    #: The markers around reasoning.
    reasoning: tuple[str, str] | None = None
    #: Whether the prompt ends with the first of those markers.
    starts_reasoning: bool = False
    calls: CallFormat | None = None
    one_call: bool = False
    #: For calls with `Tags`: how to read each argument, by tool and key.
    value_kinds: dict[str, dict[str, ValueKind]] = field(default_factory=dict)
    #: Whether its text is JSON, in whose strings a marker means nothing.
    is_json: bool = False
    #: End the paragraph before the first call, for a talker that reads text and would wait for the next word.
    pauses_at_calls: bool = False
    #: What the whole answer is held to, in llguidance's Lark.
    grammar: str | None = None
