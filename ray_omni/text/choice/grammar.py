"""The grammar of the choice step's line: no call, or calls of the tools that were offered."""

from collections.abc import Mapping
from typing import Any

from ray_omni.pipeline.protocol.request import Request
from ray_omni.text.chat.json_schema import closed, is_argument_list, only_type, properties_of
from ray_omni.text.chat.lark import json_rule, literal
from ray_omni.text.choice.transcript import BETWEEN_CALLS, NO_CALL

#: This ends a small model that would list calls for ever.
_MOST_CALLS = 6
_OTHER_WAYS: dict[str | None, list[Any]] = {
    "string": [{"type": "integer"}],
    "integer": [{"type": "string", "pattern": "^-?[0-9]{1,18}$"}],
}


def choice_grammar(request: Request, only_strict: bool = False) -> str:
    """With `only_strict`, a tool that is not strict takes any arguments."""
    options = []
    for tool in request.tools:
        is_enforced = tool.strict or not only_strict
        schema = _loosened(closed(tool.parameters)) if is_enforced else {"type": "object"}
        options.append(f'{literal(" " + tool.name)} " " {json_rule(schema, tool.strict)}')
    calls = "call"
    if request.parallel_tool_calls:
        calls += f' ({literal(BETWEEN_CALLS)} call){{0,{_MOST_CALLS - 1}}} "\\n"'
    return f"start: {literal(NO_CALL)} | {calls}\ncall: {' | '.join(options)}"


def _loosened(parameters: Mapping[str, Any]) -> Mapping[str, Any]:
    """Let the model say that it does not know an argument, or it would have to make one up.

    It may also write a room's or an order's number with quotes or without, whatever the type. If the way that it
    wanted were ruled out, it would write null. The review gives such a value its type.
    """
    if not is_argument_list(parameters):
        return parameters
    properties = {}
    for key, schema in properties_of(parameters).items():
        other_ways = _OTHER_WAYS.get(only_type(schema), [])
        properties[key] = {"anyOf": [schema, *other_ways, {"type": "null"}]}
    return {**parameters, "properties": properties}
