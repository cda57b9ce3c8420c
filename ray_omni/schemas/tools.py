"""Tools as each of OpenAI's protocols writes them: flat, or with the function in an object of its own."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator

from ray_omni.common.blame import blaming
from ray_omni.common.errors import BadRequest, quoted
from ray_omni.pipeline.protocol.tools import Tool
from ray_omni.schemas.body import Body, Items


def flattened(value: Any) -> Any:
    """Lift the object under the key that `type` names.

    Chat writes {"type": "function", "function": {"name": ...}}. The other protocols put the name beside the type.
    """
    if not isinstance(value, dict):
        return value
    inner = value.get(str(value.get("type", "function")))
    return value | inner if isinstance(inner, dict) else value


class FunctionBody(Body):
    unsupported: ClassVar = {"defer_loading": (False,)}

    type: Literal["function"] = "function"
    name: str
    description: str = ""
    parameters: dict[str, Any] | None = None
    strict: bool = False

    def to_tool(self) -> Tool:
        if self.parameters:
            return Tool(self.name, self.description, self.parameters, strict=self.strict)
        return Tool(self.name, self.description, strict=self.strict)


class _NestedFunction(Body):
    type: Literal["function"] = "function"
    function: FunctionBody


Function = Annotated[FunctionBody, BeforeValidator(flattened, json_schema_input_type=_NestedFunction | FunctionBody)]


class NamedChoice(Body):
    type: Literal["function", "allowed_tools"] = "function"
    name: str | None = None
    mode: Literal["auto", "none", "required"] = "auto"
    tools: Items[Function] = ()


def _checked_choice(value: Any) -> Any:
    """A union's own errors would name its members as if they were fields."""
    if isinstance(value, dict):
        return NamedChoice.model_validate(flattened(value))
    if not (isinstance(value, NamedChoice) or value in ("auto", "none", "required")):
        raise ValueError("Input should be 'auto', 'none', 'required' or an object that names a function")
    return value


WireChoice = Annotated[Literal["auto", "none", "required"] | NamedChoice, BeforeValidator(_checked_choice)]


def tool_fields(functions: Sequence[FunctionBody], choice: WireChoice, parallel: bool | None) -> dict[str, Any]:
    """The fields of a `Request` for these."""
    tools = []
    for index, function in enumerate(functions):
        with blaming(f"tools[{index}]"):
            tools.append(function.to_tool())
    return choice_fields(tools, choice) | {"parallel_tool_calls": parallel is not False}


def choice_fields(tools: Sequence[Tool], choice: WireChoice) -> dict[str, Any]:
    """The `tools` and the `tool_choice` of a `Request`. A choice of allowed tools leaves the others out."""
    if isinstance(choice, str):
        return {"tools": tools, "tool_choice": choice}
    if choice.type == "function":
        return {"tools": tools, "tool_choice": _find(tools, choice.name)}
    return {"tools": [_find(tools, function.name) for function in choice.tools], "tool_choice": choice.mode}


def _find(tools: Sequence[Tool], name: str | None) -> Tool:
    for tool in tools:
        if tool.name == name:
            return tool
    raise BadRequest(f"tool_choice names {quoted(name or '')}, which is not one of the tools.", "tool_choice")
