"""Questions about a JSON Schema that a client has sent. It may be malformed in any way."""

import json
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

#: The keywords of a schema that constrain nothing.
NOTES = {"title", "description", "default", "examples", "$schema", "$comment", "$defs", "definitions"}
_PLAIN_OBJECT = NOTES | {"type", "properties", "required", "additionalProperties"}
#: The keywords whose subschemas describe the very value that their own schema does.
_COMBINERS = ("allOf", "anyOf", "oneOf")


def properties_of(schema: Any) -> dict[str, Any]:
    properties = schema.get("properties") if isinstance(schema, Mapping) else None
    return properties if isinstance(properties, dict) else {}


def required_of(schema: Mapping[str, Any]) -> list[str]:
    required = schema.get("required")
    return [key for key in required if isinstance(key, str)] if isinstance(required, list) else []


def is_plain_object(schema: Mapping[str, Any]) -> bool:
    """Whether the schema only lists properties, and requires none that it does not list."""
    is_well_formed = schema.keys() <= _PLAIN_OBJECT and schema.get("required", []) == required_of(schema)
    return is_well_formed and set(required_of(schema)) <= properties_of(schema).keys()


def is_argument_list(schema: Mapping[str, Any]) -> bool:
    """Whether each property can be handled by itself, because no part of the schema refers to the object around it."""
    text = json.dumps(schema)
    return is_plain_object(schema) and '"$ref": "#"' not in text and '"$ref": "#/properties' not in text


def closed(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Arguments are an object, and a function has no use for keys that it does not declare."""
    closes = "properties" in parameters and is_plain_object(parameters)
    return {"type": "object", **({"additionalProperties": False} if closes else {}), **parameters}


def only_type(schema: Any) -> str | None:
    """The type of a schema that asks for nothing else."""
    is_bare = isinstance(schema, Mapping) and schema.keys() - NOTES == {"type"}
    return schema["type"] if is_bare and isinstance(schema["type"], str) else None


def types_of(schema: Any) -> set[str]:
    """The JSON types that a schema names, in itself or in its alternatives."""
    if isinstance(schema, list):
        return {name for option in schema for name in types_of(option)}
    if isinstance(schema, dict):
        return types_of([schema.get(key) for key in ("type", "anyOf", "oneOf")])
    return {schema} if isinstance(schema, str) else set()


def circular_reference(root: Mapping[str, Any]) -> str | None:
    """A `$ref` that leads back to itself without describing any value on the way, if the schema has one."""
    cleared: set[str] = set()
    for start in _all_references(root):
        # This is a depth-first search. Each entry is a reference, with those that lead to it.
        stack: list[tuple[str, frozenset[str]]] = [(start, frozenset())]
        while stack:
            reference, path = stack.pop()
            if reference in path:
                return reference
            if reference not in cleared:
                cleared.add(reference)
                stack += [(inner, path | {reference}) for inner in _own_references(resolve(root, reference))]
    return None


def _all_references(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping):
        if isinstance(value.get("$ref"), str):
            yield value["$ref"]
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _all_references(item)


def _own_references(schema: Any) -> Iterator[str]:
    """The references that a schema makes for its own value, and not for a property or an item."""
    if not isinstance(schema, Mapping):
        return
    if isinstance(schema.get("$ref"), str):
        yield schema["$ref"]
    for keyword in _COMBINERS:
        if isinstance(schema.get(keyword), list):
            for option in schema[keyword]:
                yield from _own_references(option)


def resolve(root: Any, reference: str) -> Any:
    """What a reference within the schema points to. It is None for any other reference."""
    if reference != "#" and not reference.startswith("#/"):
        return None
    found = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(found, list):
            found = {str(index): item for index, item in enumerate(found)}
        key = step.replace("~1", "/").replace("~0", "~")
        found = found.get(key) if isinstance(found, Mapping) else None
    return found
