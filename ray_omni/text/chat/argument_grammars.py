"""The grammar of one tool's arguments, in each syntax that models write them in."""

import json
from collections.abc import Mapping
from typing import Any

from ray_omni.common.checks import is_list_of
from ray_omni.common.errors import BadRequest
from ray_omni.pipeline.protocol.tools import Tool
from ray_omni.text.chat.answer_format import Literals, Tags, ValueKind
from ray_omni.text.chat.json_schema import (
    NOTES,
    closed,
    is_argument_list,
    properties_of,
    required_of,
    resolve,
    types_of,
)
from ray_omni.text.chat.lark import json_rule, literal
from ray_omni.text.chat.literals import write_value

_LENGTHS = {"minLength", "maxLength"}
_ANY_KEY = r"/[\w.-]+/"
#: The keywords that are enforced for a model whose strings lie between markers. Numbers may have any keyword.
_MARKED_KEYWORDS = {
    "type",
    "properties",
    "required",
    "additionalProperties",
    "items",
    "minItems",
    "maxItems",
    *_LENGTHS,
}
_PYTHON_WORDS = {"boolean": ['"True"', '"False"'], "null": ['"None"']}
_SINGLE_QUOTED = r"""/'([^'\\\x00\n\r]|\\['"\\nrt])*'/"""


def value_kinds(tool: Tool) -> dict[str, ValueKind]:
    """A tagged value has no quotes, so only its schema tells the text 12 from the number."""

    def kind(schema: Any) -> ValueKind:
        if _is_plain_text(schema):
            return "text"
        types = types_of(schema)
        return "mostly text" if "string" in types and not types & {"number", "integer", "boolean"} else "json"

    return {key: kind(schema) for key, schema in properties_of(tool.parameters).items()}


class ArgumentGrammars:
    """Writes an expression for each tool's arguments. `rules` collects the named rules that those refer to."""

    def __init__(self, syntax: Tags | Literals | None) -> None:
        self.rules: list[str] = []
        self._syntax = syntax
        #: The name of each rule that has been written, by what it stands for.
        self._names: dict[Any, str] = {}

    def of(self, tool: Tool, is_strict: bool) -> str:
        """What cannot be enforced is refused if `is_strict`, and is otherwise ignored."""
        if self._syntax is None:
            return json_rule(closed(tool.parameters), is_strict)
        if not is_argument_list(tool.parameters):
            cause = (
                f"This model writes arguments one by one, so those of {tool.name} must be a plain list of properties."
            )
            _refuse_if(is_strict, cause)
            return self.of_any()
        if isinstance(self._syntax, Tags):
            return self._tagged(tool.parameters, self._syntax, is_strict)
        return self._pairs(tool.parameters, tool, is_strict)

    def of_any(self) -> str:
        """Any arguments at all."""
        syntax = self._syntax
        if syntax is None:
            return json_rule({"type": "object"})
        if isinstance(syntax, Tags):
            return f"({literal(syntax.key_open)} {_ANY_KEY} {literal(syntax.key_close)} {self._raw_text()})*"
        return self._pairs({}, Tool("any"), is_strict=False)

    def _raw_text(self) -> str:
        """Any text, with the marker that ends it."""
        syntax = self._syntax
        assert syntax
        closer = syntax.value_close.strip() if isinstance(syntax, Tags) else str(syntax.quote)
        if (rule := f"raw_text[lazy]: ANY {literal(closer)}") not in self.rules:
            self.rules.append(rule)
        return "raw_text"

    def _text_until(self, schema: Mapping[str, Any], closer: str) -> str:
        """A string that has no quotes and no escapes, with the marker that ends it."""
        if "enum" in schema:
            return _either([literal(option + closer) for option in schema["enum"]])
        if schema.keys() & _LENGTHS:
            escaped = "".join(rf"\x{{{ord(character):x}}}" for character in closer)
            return f"/[^<]{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}{escaped}/"
        return self._raw_text()

    def _tagged(self, root: Mapping[str, Any], tags: Tags, is_strict: bool) -> str:
        arguments = []
        for key, schema in properties_of(root).items():
            rest = self._tagged_argument(key, _standing_alone(schema, root), tags, is_strict)
            arguments.append(f"({rest})" if key in required_of(root) else f"({rest})?")
        # Some templates leave an empty line where there are no arguments.
        return " ".join(arguments) or '"\\n"?'

    def _tagged_argument(self, key: str, schema: Any, tags: Tags, is_strict: bool) -> str:
        """A string is written bare. Any other value is JSON, or one of Python's constants."""
        alternatives = _alternatives(schema)
        texts = [own for own in alternatives if _is_plain_text(own)]
        options = []
        if texts:
            head = literal(tags.key_open + key + tags.key_close)
            options.append(f"{head} {_either([self._text_until(own, tags.value_close) for own in texts])}")
        # Unless the tag tells a string from JSON, free text already covers every other value.
        covers_all = not tags.json_key_close and any(own.keys() - NOTES == {"type"} for own in texts)
        if len(texts) < len(alternatives) and not covers_all:
            head = literal(tags.key_open + key + (tags.json_key_close or tags.key_close))
            value = _either([json_rule(schema, is_strict), *_python_constants(alternatives)])
            options.append(f"{head} {value} {literal(tags.value_close)}")
        return " | ".join(options)

    def _pairs(self, schema: Mapping[str, Any], tool: Tool, is_strict: bool) -> str:
        """An object of literals. It may be the arguments themselves, or a value among them."""
        syntax = self._syntax
        assert isinstance(syntax, Literals)
        separator = literal(syntax.separator)
        if "properties" not in schema:
            pair = f"{_ANY_KEY} {literal(syntax.assign)} {self._value({}, tool, is_strict)}"
            return f"{literal(syntax.open)} ({pair} ({separator} {pair})*)? {literal(syntax.close)}"

        properties = properties_of(schema)
        # The models that mark their strings are trained on sorted keys.
        keys = sorted(properties, key=str.lower) if syntax.quote else list(properties)
        # Both expressions are for the pairs from some key on. In `later`, every pair has a separator before it.
        first = ""
        later = ""
        for key in reversed(keys):
            pair = self._named(f"{literal(key + syntax.assign)} {self._value(properties[key], tool, is_strict)}")
            if key in required_of(schema):
                first = self._named(f"{pair} {later}")
                later = self._named(f"{separator} {pair} {later}")
            else:
                first = self._named(f"{pair} {later} | {first}" if first else f"({pair} {later})?")
                later = self._named(f"({separator} {pair})? {later}")
        return f"{literal(syntax.open)} {first} {literal(syntax.close)}"

    def _value(self, schema: Any, tool: Tool, is_strict: bool) -> str:
        syntax = self._syntax
        assert isinstance(syntax, Literals)
        schema = schema if isinstance(schema, dict) else {}
        if syntax.quote is None:
            return _python_value(schema, tool.parameters, is_strict)
        # A schema may refer to itself, so its rule is named before it is written.
        meaning = (tool.name, json.dumps(schema))
        if meaning not in self._names:
            name = self._names[meaning] = f"value_{len(self._names)}"
            self.rules.append(f"{name}: {self._marked_value(schema, tool, syntax, is_strict)}")
        return self._names[meaning]

    def _marked_value(self, schema: dict[str, Any], tool: Tool, syntax: Literals, is_strict: bool) -> str:
        """A value in which each string lies between markers. llguidance's JSON cannot write that."""
        rules = {key: value for key, value in schema.items() if key not in NOTES}
        if isinstance(rules.get("$ref"), str):
            return self._value(resolve(tool.parameters, rules["$ref"]), tool, is_strict)
        if isinstance(options := rules.get("anyOf", rules.get("oneOf")), list) and options:
            return _either([self._value(option, tool, is_strict) for option in options])
        if isinstance(values := [rules["const"]] if "const" in rules else rules.get("enum"), list) and values:
            return _either([_marked_constant(value, syntax) for value in values])

        kind = rules.get("type")
        if not isinstance(kind, str):
            kinds = types_of(kind) or {"string", "number", "boolean", "null", "array", "object"}
            return _either([self._value(rules | {"type": own}, tool, is_strict) for own in sorted(kinds)])
        if kind not in ("string", "array", "object"):
            return json_rule(rules, is_strict)
        unknown = sorted(rules.keys() - _MARKED_KEYWORDS)
        _refuse_if(is_strict and bool(unknown), f"This model's calls cannot be held to {unknown} in {tool.name}.")
        if kind == "object":
            return self._pairs(rules, tool, is_strict)
        if kind == "string":
            lengths = {key: rules[key] for key in _LENGTHS if type(rules.get(key)) is int}
            return f"{literal(str(syntax.quote))} {self._text_until(lengths, str(syntax.quote))}"
        return _list_of(self._value(rules.get("items"), tool, is_strict), rules, syntax.separator)

    def _named(self, expression: str) -> str:
        if expression not in self._names:
            self._names[expression] = f"part_{len(self._names)}"
            self.rules.append(f"{self._names[expression]}: {expression}")
        return self._names[expression]


def _python_value(schema: dict[str, Any], root: Mapping[str, Any], is_strict: bool) -> str:
    """JSON, or Python's own way to write a constant or a string."""
    alternatives = _alternatives(schema)
    options = [json_rule(_standing_alone(schema, root), is_strict), *_python_constants(alternatives)]
    for text in filter(_is_plain_text, alternatives):
        if "enum" in text:
            options += [literal(repr(value)) for value in text["enum"]]
        elif text.keys() & _LENGTHS:
            options.append(rf"/'[^'\\\x00\n\r]{{{text.get('minLength', 0)},{text.get('maxLength', '')}}}'/")
        else:
            options.append(_SINGLE_QUOTED)
    return _either(options)


def _python_constants(alternatives: list[Any]) -> list[str]:
    kinds = [own["type"] for own in alternatives if isinstance(own, dict) and own.keys() - NOTES == {"type"}]
    return [word for kind in sorted(types_of(kinds)) for word in _PYTHON_WORDS.get(kind, ())]


def _alternatives(schema: Any) -> list[Any]:
    """The schemas of which a value must follow one. An optional argument has two, of which one is null."""
    rules = schema.keys() - NOTES if isinstance(schema, dict) else set()
    if rules == {"anyOf"} and isinstance(schema["anyOf"], list) and schema["anyOf"]:
        return schema["anyOf"]
    if rules == {"type"} and isinstance(schema["type"], list) and schema["type"]:
        return [{"type": kind} for kind in schema["type"]]
    return [schema]


def _marked_constant(value: Any, syntax: Literals) -> str:
    """A string's opening marker is a lexeme of its own, as it is for any other string that may stand there."""
    written = write_value(value, syntax)
    if isinstance(value, str) and syntax.quote:
        return f"{literal(syntax.quote)} {literal(written.removeprefix(syntax.quote))}"
    return literal(written)


def _list_of(item: str, schema: Mapping[str, Any], separator: str) -> str:
    least, most = (schema[key] if type(schema.get(key)) is int else None for key in ("minItems", "maxItems"))
    if most == 0:
        return '"[" "]"'
    further = f"({literal(separator)} {item}){{{max((least or 0) - 1, 0)},{'' if most is None else most - 1}}}"
    return f'"[" ({item} {further}){"" if least else "?"} "]"'


def _standing_alone(schema: Any, root: Mapping[str, Any]) -> Any:
    """An argument's schema, with the definitions that it may refer to."""
    shared = {name: root[name] for name in ("$defs", "definitions") if name in root}
    return shared | schema if isinstance(schema, dict) else schema


def _is_plain_text(schema: Any) -> bool:
    """Whether it is a string that can be enforced with no quotes around it: free, of bounded length, or a choice."""
    if not (isinstance(schema, dict) and schema.get("type") == "string"):
        return False
    rules = {key: value for key, value in schema.items() if key not in NOTES and key != "type"}
    if rules.keys() == {"enum"}:
        return is_list_of(rules["enum"], str) and bool(rules["enum"])
    return all(key in _LENGTHS and type(value) is int for key, value in rules.items())


def _either(options: list[str]) -> str:
    return f"({' | '.join(options)})"


def _refuse_if(condition: bool, cause: str) -> None:
    if condition:
        raise BadRequest(cause, "tools")
