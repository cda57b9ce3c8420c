"""Reads what the model chose, and keeps the calls that the conversation bears out."""

import json
import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import regex

from ray_omni.pipeline.protocol.request import Message, media_in
from ray_omni.pipeline.protocol.tools import Tool
from ray_omni.text.chat.instructions import in_plain_words
from ray_omni.text.chat.json_schema import is_argument_list, only_type, properties_of, required_of, types_of
from ray_omni.text.choice.grounding import Evidence
from ray_omni.text.choice.transcript import BETWEEN_CALLS

_CALL_START = regex.compile(rf"{BETWEEN_CALLS}? (\S+) (?=\{{)")


#: A call that takes nothing from the user's last words is made only if the model gave it this chance. "Thanks a lot"
#: can get a tool with no arguments a little over half, and a real request for it gets over 0.9.
_LEAST_CHANCE = 0.7
#: A needless question does less harm than a needless call, so it takes less for the model to ask for an argument.
_LEAST_CHANCE_TO_ASK = 0.4
#: The grammar lets a whole number be written with quotes or without.
_CONVERSIONS: dict[str | None, Callable[[Any], Any]] = {"string": str, "integer": int}
_NEGATION = r"\b(?:don['’]t|do not|never|no need to)(?: \w+){0,3}? "


class Token(NamedTuple):
    text: str
    logprob: float


class Call(NamedTuple):
    tool: Tool
    arguments: dict[str, Any]


class Lack(NamedTuple):
    """A call that the user asked for, and that must wait for some of its required arguments."""

    tool: Tool
    keys: list[str]


@dataclass
class Decision:
    """With no calls, the turn is answered in words."""

    calls: list[Call] = field(default_factory=list)
    lack: Lack | None = None


def review(line: Sequence[Token], messages: Sequence[Message], tools: Sequence[Tool], checks_values: bool) -> Decision:
    """`line` is what the model wrote after `Call:`. With `checks_values`, arguments must come from the conversation."""
    # Nothing here can tell what a clip or a picture says.
    is_all_text = not media_in(messages)
    evidence = Evidence(messages) if checks_values and is_all_text else None
    turn = _LastTurn(messages)
    decision = Decision()
    for chosen, chance in _read_calls(line, tools):
        call, lacking = _without_made_up_values(chosen, evidence)
        is_sure = chance >= (_LEAST_CHANCE_TO_ASK if lacking else _LEAST_CHANCE)
        if call in decision.calls or turn.refuses(call.tool) or not turn.asks_for(call, is_sure):
            continue
        if lacking:
            decision.lack = decision.lack or Lack(call.tool, lacking)
        else:
            decision.calls.append(call)
    return decision


def _read_calls(line: Sequence[Token], tools: Sequence[Tool]) -> Iterator[tuple[Call, float]]:
    """Each call, with the chance that the model gave to making it. The grammar has kept the line well formed."""
    by_name = {tool.name: tool for tool in tools}
    written = "".join(token.text for token in line)
    ends = list(accumulate(len(token.text) for token in line))
    position = 0
    while found := _CALL_START.match(written, position):
        arguments, position = json.JSONDecoder().raw_decode(written, found.end())
        naming = line[bisect_right(ends, found.start()) : bisect_left(ends, found.end(1)) + 1]
        yield Call(by_name[found[1]], arguments), math.exp(sum(token.logprob for token in naming))


def _without_made_up_values(call: Call, evidence: Evidence | None) -> tuple[Call, list[str]]:
    """The call with only the arguments that were given, and the keys of those that it cannot do without."""
    parameters = call.tool.parameters
    # Leaving an argument out of any other kind of schema could make the rest invalid.
    is_plain = is_argument_list(parameters)
    arguments = {}
    lacking = []
    for key, value in call.arguments.items():
        schema = properties_of(parameters).get(key)
        if is_plain and isinstance(value, str | int) and only_type(schema) in _CONVERSIONS:
            with suppress(ValueError):  # A schema that would not compile has left the value free.
                value = _CONVERSIONS[only_type(schema)](value)
        is_given = value is not None or not is_plain
        if is_given and (evidence is None or evidence.supports(value, schema, key)):
            arguments[key] = value
        elif is_plain and key not in required_of(parameters):
            continue
        # A strict tool must list every argument as required, and marks an optional one in one of these two ways.
        elif isinstance(schema, Mapping) and "default" in schema:
            arguments[key] = schema["default"]
        elif "null" in types_of(schema):
            arguments[key] = None
        else:
            lacking.append(key)
    return Call(call.tool, arguments), lacking


class _LastTurn:
    """The user's last message, and the calls that were made before it and since."""

    def __init__(self, messages: Sequence[Message]) -> None:
        user_turns = [index for index, message in enumerate(messages) if message.role == "user"]
        start = user_turns[-1] if user_turns else 0
        self._made_before = _calls_in(messages[:start])
        self._made_since = _calls_in(messages[start:])
        self._text = " ".join(part for part in messages[start].parts if isinstance(part, str))
        self._evidence = Evidence([messages[start], *(own for own in messages[start:] if own.role == "tool")])

    def refuses(self, tool: Tool) -> bool:
        """Whether the user said not to do it. A small model sees "cancel" in "Don't cancel anything", and cancels."""
        verb = in_plain_words(tool.name).partition(" ")[0]
        return bool(regex.search(rf"{_NEGATION}{regex.escape(verb)}\b", self._text, regex.IGNORECASE))

    def asks_for(self, call: Call, is_sure: bool) -> bool:
        """Whether the call is for this turn. A small model likes to make its earlier calls again."""
        made = _fingerprint(call.tool.name, call.arguments)
        if made in self._made_since:
            return False
        values = [value for value in call.arguments.values() if value is not None and not isinstance(value, bool)]
        if any(self._evidence.supports(value, {}, "") for value in values):
            return True
        return is_sure and not (values and made in self._made_before)


def _calls_in(messages: Sequence[Message]) -> set[str]:
    calls = [call for message in messages for call in message.tool_calls]
    return {_fingerprint(call.name, call.parsed_arguments()) for call in calls}


def _fingerprint(name: str, arguments: Mapping[str, Any]) -> str:
    return name + json.dumps(arguments, sort_keys=True).casefold()
