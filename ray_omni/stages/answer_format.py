"""How a model marks up its answer: its reasoning, and its calls of tools."""

import re
from dataclasses import dataclass, field
from typing import Literal

#: How a tagged argument is read: as it stands, as JSON unless that is a number or a boolean, or as JSON if it is that.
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
        return found[0] if (found := _MARKER.match(self.start)) else ""

    @property
    def closer(self) -> str:
        return next(reversed(_MARKER.findall(self.end)), "")


@dataclass(frozen=True)
class AnswerFormat:
    """What one request's answer may hold. By default it is all text."""

    #: The markers around reasoning, and whether the prompt ends with the first.
    reasoning: tuple[str, str] | None = None
    starts_reasoning: bool = False
    calls: CallFormat | None = None
    one_call: bool = False
    #: By tool and key, for calls with `Tags`.
    value_kinds: dict[str, dict[str, ValueKind]] = field(default_factory=dict)
    #: Its text is JSON, in whose strings a marker means nothing.
    is_json: bool = False
    #: End the paragraph before the first call, for a talker that reads text and would wait for the next word.
    pauses_at_calls: bool = False
    #: What the whole answer is held to, in llguidance's Lark.
    grammar: str | None = None
