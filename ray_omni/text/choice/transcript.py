"""The prompt of the choice step, which is the conversation as a transcript with a `Call:` line after each turn.

In an ordinary chat, a small model imitates its own last turn. Once it has greeted the user in words, it calls nothing,
and under a firmer prompt it answers "Thank you" with a call. In a transcript it has only a line to fill in, and the
worked examples before it show both kinds of line.

Each transcript begins with the one of the turn before, so the prefix cache has all but its last lines.
"""

import json
from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import Any

from ray_omni.pipeline.protocol.request import Message, Part
from ray_omni.pipeline.protocol.tools import Tool
from ray_omni.text.chat.json_schema import properties_of
from ray_omni.text.choice.requests import unserved_request

#: The line of a turn that needs no call.
NO_CALL = " none"
BETWEEN_CALLS = ";"
#: The transcript is the beginning of the model's answer to this.
_QUESTION = "Write some conversations with function calls."
_TASK = (
    "Here are some conversations. After each message of the user, write the function calls that it asks for, or "
    '"none" if words are enough. Write null for an argument that the user has not given.\n\n'
)
_EXAMPLES = files(__package__).joinpath("examples.txt").read_text(encoding="utf-8")
_LABELS = {"system": "System", "user": "User", "assistant": "Assistant", "tool": "Result"}
_PLAIN_TYPES = ("string", "integer", "number", "boolean")


def write_transcript(messages: Sequence[Message], tools: Sequence[Tool]) -> tuple[list[Part], str]:
    """The question, and the transcript with which its answer begins. That ends where the model writes its choice.

    A chat template has room for media only in a question. So they go there, and the transcript names them.
    """
    question: list[Part] = [_QUESTION]
    lines = ["Functions:", *(line for tool in tools for line in _function(tool)), ""]
    for message in messages:
        if message.role == "assistant":
            calls = [f" {call.name} {call.arguments}" for call in message.tool_calls]
            lines.append("Call:" + (BETWEEN_CALLS.join(calls) or NO_CALL))
        pieces = []
        for part in message.parts:
            if isinstance(part, str):
                pieces.append(part)
            else:
                pieces.append(f"<{part.kind} {len(question) // 2 + 1}>")
                question += [f"\n{pieces[-1]}: ", part]
        speaker = f" ({message.name})" if message.name and message.role == "user" else ""
        if any(pieces) or message.role != "assistant":
            lines.append(f"{_LABELS[message.role]}{speaker}: {''.join(pieces)}")
    if unserved := unserved_request(messages):
        lines.append(f"{_LABELS['user']}: {unserved}")
    return question, "\n".join([_TASK + _EXAMPLES, *map(_on_one_line, lines), "Call:"])


def _function(tool: Tool) -> list[str]:
    properties = properties_of(tool.parameters)
    lines = [f"{tool.name}({', '.join(properties)}): {tool.description}".rstrip(": ")]
    for key, schema in properties.items():
        if details := _details(schema):
            lines.append(f"  {key}: {details}")
    if definitions := tool.parameters.get("$defs"):
        lines.append(f"  $defs: {_as_json(definitions)}")
    return lines


def _details(schema: Any) -> str:
    """An argument's description, and whatever its schema says besides a plain type."""
    if not isinstance(schema, Mapping):
        return ""
    rules = {key: value for key, value in schema.items() if key not in ("title", "description")}
    if rules.get("type") in _PLAIN_TYPES:
        del rules["type"]
    return f"{schema.get('description', '')} {_as_json(rules) if rules else ''}".strip()


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _on_one_line(text: str) -> str:
    """Escape the line breaks, so that nobody's text can pass for another line of the transcript."""
    return "\\n".join(text.splitlines())
