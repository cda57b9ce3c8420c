"""Writes the grammar that holds an answer to its request's schema and tools, in llguidance's Lark."""

import json
import re
from collections.abc import Mapping
from typing import Any

from ray_omni.common.checks import is_list_of
from ray_omni.common.errors import BadRequest
from ray_omni.pipeline.protocol.request import Request
from ray_omni.pipeline.protocol.tools import Tool
from ray_omni.text.chat.answer_format import AnswerFormat, CallFormat, Tags, ValueKind

#: Free spacing would let a model write blanks until its tokens run out.
_JSON_STYLE = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}}
#: The keywords of a schema that constrain nothing.
_NOTES = {"title", "description", "default", "examples", "$schema", "$comment", "$defs", "definitions"}
_PLAIN_OBJECT = _NOTES | {"type", "properties", "required", "additionalProperties"}
_LENGTHS = {"minLength", "maxLength"}
_TERMINALS = ["ANY: /(?s:.*)/", r"SPACE: /[ \n]{1,4}/"]


def write_grammar(request: Request, form: AnswerFormat) -> str | None:
    """The grammar of any reasoning and then the answer. It is None if the answer is free."""
    calls = form.calls
    choice = request.tool_choice
    must_call = choice not in ("auto", "none")
    constrains_calls = calls and (must_call or any(tool.strict for tool in request.tools))
    if request.schema is None and not constrains_calls:
        return None

    rules = []
    # Each of these is one form that the answer may take.
    answers = []
    if calls:
        tools = [choice] if isinstance(choice, Tool) else request.tools
        rules += _call_rules(calls, [(tool, must_call or tool.strict) for tool in tools], form.one_call)
        allows_words_first = calls.opener and not must_call and request.schema is None
        if allows_words_first:
            rules.append(f"lead[lazy]: ANY {_literal(calls.opener)}")
            answers.append("lead calls")
        else:
            answers.append(f"{_literal(calls.opener)} calls")
    if not must_call:
        if request.schema is not None:
            answers.append(_json(request.schema))
        elif calls:
            # Where a call has no opener, free words must not begin like JSON, or they would be read as a call.
            answers.append("ANY" if calls.opener else r"/[^\s{\[](?s:.*)/")

    reasoning = ""
    if form.reasoning:
        opener, closer = map(_literal, form.reasoning)
        rules += [f"opening[lazy]: SPACE? {opener}", f"thought[lazy]: ANY {closer}"]
        reasoning = "thought SPACE?" if form.starts_reasoning else "(opening thought SPACE?)?"
    return "\n".join([f"start: {reasoning} answer", "answer: " + " | ".join(answers), *rules, *_TERMINALS])


def without_calls(calls: CallFormat) -> str | None:
    """A grammar for any answer that opens no call."""
    words = f"WORDS: ANY & ~(ANY {_literal(calls.opener)} ANY)"
    return "\n".join(["start: WORDS", words, *_TERMINALS]) if calls.opener else None


def value_kinds(tool: Tool) -> dict[str, ValueKind]:
    """A tagged value has no quotes, so only its schema tells the text 12 from the number."""

    def kind(schema: Any) -> ValueKind:
        if _is_plain_text(schema):
            return "text"
        types = _types(schema)
        return "mostly text" if "string" in types and not types & {"number", "integer", "boolean"} else "json"

    return {key: kind(schema) for key, schema in _properties(tool.parameters).items()}


def _call_rules(calls: CallFormat, tools: list[tuple[Tool, bool]], one_call: bool) -> list[str]:
    """The rules for `calls`, which follows the opener. Each tool comes with whether its schema is enforced."""
    options = []
    # The quote before a name belongs to the name's lexeme.
    quote = '"' if calls.start.endswith('"') else ""
    start = calls.start.removeprefix(calls.opener).removesuffix(quote)
    # Bare JSON is cut into JSON's own lexemes, or a longer one would shut out an answer that begins the same way.
    lexemes = [start] if calls.opener else re.findall(r'"[^"]*"|[:,] ?|[^"]', start)
    for tool, is_enforced in tools:
        if calls.tags:
            arguments = _tagged(tool, calls.tags) if is_enforced else "any_argument*"
        else:
            arguments = _json(_closed(tool.parameters) if is_enforced else {"type": "object"})
        options.append(f"{_literal(quote + tool.name + calls.after_name)} {arguments}")
    further_calls = ""
    if calls.between is not None and not one_call:
        further_calls = f"({_literal(calls.between.removesuffix(quote))} call)*"
    rules = [
        f"calls: {' '.join(map(_literal, lexemes))} call {further_calls} {_literal(calls.end)}",
        "call: " + " | ".join(options),
    ]
    if tags := calls.tags:
        rules.append(f"any_argument: {_literal(tags.key_open)} /[\\w.-]+/ {_literal(tags.key_close)} raw_value")
        rules.append(f"raw_value[lazy]: ANY {_literal(tags.value_close.strip())}")
    return rules


def _closed(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Arguments are an object, and a function has no use for keys that it does not declare."""
    closes = "properties" in parameters and _is_plain_object(parameters)
    return {"type": "object", **({"additionalProperties": False} if closes else {}), **parameters}


def _tagged(tool: Tool, tags: Tags) -> str:
    """The grammar of a tool's arguments, for a model that writes each between tags."""
    root = tool.parameters
    if not _is_plain_object(root) or '"$ref": "#"' in json.dumps(root):
        message = f"This model writes arguments one by one, so those of {tool.name} must be a plain list of properties."
        raise BadRequest(message, "tools")
    shared = {name: root[name] for name in ("$defs", "definitions") if name in root}
    arguments = []
    for key, schema in _properties(root).items():
        if not _is_plain_text(schema):
            value = f"{_json(shared | schema if isinstance(schema, dict) else schema)} {_literal(tags.value_close)}"
        elif "enum" in schema:
            value = "(" + " | ".join(_literal(option + tags.value_close) for option in schema["enum"]) + ")"
        elif schema.keys() & _LENGTHS:
            closer = "".join(rf"\x{{{ord(character):x}}}" for character in tags.value_close)
            value = f"/[^<]{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}{closer}/"
        else:
            value = "raw_value"
        optional = "" if key in root.get("required", ()) else "?"
        arguments.append(f"({_literal(tags.key_open + key + tags.key_close)} {value}){optional}")
    return " ".join(arguments)


def _properties(schema: Mapping[str, Any]) -> dict[str, Any]:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def _is_plain_object(schema: Mapping[str, Any]) -> bool:
    """Whether the schema only lists properties, and requires none that it does not list."""
    required = schema.get("required", [])
    declared = list(_properties(schema))
    return schema.keys() <= _PLAIN_OBJECT and isinstance(required, list) and all(key in declared for key in required)


def _is_plain_text(schema: Any) -> bool:
    """Whether it is a string that can be enforced with no quotes around it: free, of bounded length, or a choice."""
    if not (isinstance(schema, dict) and schema.get("type") == "string"):
        return False
    rules = {key: value for key, value in schema.items() if key not in _NOTES and key != "type"}
    if rules.keys() == {"enum"}:
        return is_list_of(rules["enum"], str) and bool(rules["enum"])
    return all(key in _LENGTHS and type(value) is int for key, value in rules.items())


def _types(schema: Any) -> set[str]:
    """The JSON types that a schema names, in itself or in its alternatives."""
    if isinstance(schema, list):
        return {name for option in schema for name in _types(option)}
    if isinstance(schema, dict):
        return _types([schema.get(key) for key in ("type", "anyOf", "oneOf")])
    return {schema} if isinstance(schema, str) else set()


def _json(schema: Any) -> str:
    return "%json " + json.dumps({**schema, **_JSON_STYLE} if isinstance(schema, Mapping) else schema)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""
