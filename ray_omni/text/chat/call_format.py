"""Learns how a model writes calls, by having its own chat template write some."""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ray_omni.text.chat.answer_format import CallFormat, Tags

#: Applies the template, given messages, tools and whether to open the assistant's turn.
Render = Callable[[list[dict[str, Any]], list[dict[str, Any]], bool], str]

_ARGUMENTS = {"FIRST_KEY": "FIRST_VALUE", "SECOND_KEY": 271828}
_PROPERTIES = {
    "FIRST_KEY": {"type": "string", "description": "A"},
    "SECOND_KEY": {"type": "integer", "description": "B"},
}
_FUNCTION = {
    "name": "FIRST_NAME",
    "description": "ITS_USE",
    "parameters": {"type": "object", "properties": _PROPERTIES},
}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_QUESTION = [{"role": "user", "content": "Hello"}]
_ID = "CallId123"
_AS_JSON = re.compile(r'(.*)FIRST_NAME(.*)\{\s*"FIRST_KEY":\s*"FIRST_VALUE",\s*"SECOND_KEY":\s*271828\s*\}(.*)', re.S)
_AS_TAGS = re.compile(r"(.*)FIRST_NAME(.*)FIRST_KEY(.+)FIRST_VALUE(.*<.*)SECOND_KEY(.+)271828(.*)", re.S)


def learn_call_format(render: Render) -> CallFormat | None:
    """None if the template shows no tools, or writes calls in a way that `CallFormat` cannot describe."""
    one = _written(render, "FIRST_NAME")
    if one.count("FIRST_NAME") != 1 or not shows_tools(render):
        return None
    calls: CallFormat | None
    if found := _AS_JSON.fullmatch(one):
        calls = CallFormat(start=found[1], after_name=found[2], between=None, end=found[3])
    elif found := _AS_TAGS.fullmatch(one):
        calls = _tagged_format(*found.groups())
    else:
        calls = None
    if not calls:
        return None
    if not (calls.opener or calls.start.startswith(("{", "[{"))):
        return None
    # Whatever two calls have that one does not is what lies between them.
    head = one.removesuffix(calls.end)
    tail = one.removeprefix(calls.start).replace("FIRST_NAME", "SECOND_NAME")
    two = re.fullmatch(f"{re.escape(head)}(.*){re.escape(tail)}", _written(render, "FIRST_NAME", "SECOND_NAME"), re.S)
    return replace(calls, between=two[1] if two else None)


def shows_tools(render: Render) -> bool:
    return "ITS_USE" in _try(render, _QUESTION)


def shows_calls(render: Render, as_json_text: bool) -> bool:
    """Whether the template writes an earlier call, given its arguments as an object or else as JSON text."""
    call = _call("SECOND_NAME", json.dumps(_ARGUMENTS) if as_json_text else _ARGUMENTS)
    return "FIRST_VALUE" in _try(render, [*_QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}])


def puts_words_last(render: Render) -> bool:
    """Whether the template moves the words before a call to after its result, and so ends the model's turn."""
    asked = {"role": "assistant", "content": "WORDS", "tool_calls": [_call("FIRST_NAME", _ARGUMENTS)]}
    result = {"role": "tool", "content": "RESULT", "name": "FIRST_NAME", "tool_call_id": _ID}
    return "WORDS" in _try(render, [*_QUESTION, asked, result]).partition("RESULT")[2]


def _call(name: str, arguments: Any) -> dict[str, Any]:
    return {"type": "function", "id": _ID, "function": {"name": name, "arguments": arguments}}


def _try(render: Render, turns: list[dict[str, Any]]) -> str:
    try:
        return render(turns, _TOOLS, True)
    except Exception:  # A template is a program, and may fail in any way.
        return ""


def _tagged_format(
    start: str, to_key: str, key_close: str, to_next_key: str, to_number: str, to_end: str
) -> CallFormat | None:
    """The arguments are the texts around the name, the first key, its value, the second key and its value."""
    # What opens a key is the longest ending that the texts before the two keys have in common.
    endings = (to_key[cut:] for cut in range(len(to_key) + 1))
    key_open = next(ending for ending in endings if to_next_key.endswith(ending)).removeprefix(">")
    value_close = to_next_key.removesuffix(key_open)
    if not (key_open.strip() and value_close.strip() and to_end.startswith(value_close)):
        return None
    tags = Tags(key_open, key_close, value_close, None if to_number == key_close else to_number)
    return CallFormat(start, to_key.removesuffix(key_open), None, to_end.removeprefix(value_close), tags)


def _written(render: Render, *names: str) -> str:
    """What the model itself would write for these calls. Empty if the template refuses them."""
    calls = [_call(name, _ARGUMENTS) for name in names]
    try:
        opened = render(_QUESTION, _TOOLS, True)
        before, after = render([*_QUESTION, {"role": "assistant", "content": "WORDS"}], _TOOLS, False).split("WORDS")
        text = render([*_QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}], _TOOLS, False).rstrip()
    except Exception:  # A template is a program, and may fail in any way.
        return ""
    leads = [lead for lead in (before.rstrip(), opened.rstrip()) if text.startswith(lead)]
    if not (leads and text.endswith(after.strip())):
        return ""
    written = text.removeprefix(max(leads, key=len)).removesuffix(after.strip())
    return written.replace(f', "id": "{_ID}"', "").strip()
