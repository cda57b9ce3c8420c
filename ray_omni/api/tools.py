"""Tools as each of OpenAI's protocols writes them: flat, or with the function in an object of its own."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator

from ray_omni.api.errors import blaming
from ray_omni.api.wire import Body, Items
from ray_omni.pipeline.errors import BadRequest, quoted
from ray_omni.pipeline.protocol.tools import Tool, ToolChoice


def flattened(value: Any) -> Any:
    """Chat nests under a key named as its `type` what the other protocols write beside that type."""
    if isinstance(value, dict) and isinstance(inner := value.get(str(value.get("type", "function"))), dict):
        return value | inner
    return value


class _FunctionBody(Body):
    unsupported: ClassVar = {"defer_loading": (False,)}

    type: Literal["function"] = "function"
    name: str
    description: str = ""
    parameters: dict[str, Any] | None = None
    strict: bool = False


Function = Annotated[_FunctionBody, BeforeValidator(flattened)]


class _NamedChoice(Body):
    type: Literal["function", "allowed_tools"] = "function"
    name: str | None = None
    mode: Literal["auto", "none", "required"] = "auto"
    tools: Items[Function] = ()


def _checked_choice(value: Any) -> Any:
    """A union's own errors would name its members as if they were fields."""
    if isinstance(value, dict):
        return _NamedChoice.model_validate(flattened(value))
    if not (isinstance(value, _NamedChoice) or value in ("auto", "none", "required")):
        raise ValueError("Input should be 'auto', 'none', 'required' or an object that names a function")
    return value


WireChoice = Annotated[Literal["auto", "none", "required"] | _NamedChoice, BeforeValidator(_checked_choice)]


def tool_fields(functions: Sequence[_FunctionBody], choice: WireChoice, parallel: bool | None) -> dict[str, Any]:
    """The fields of a `Request` for these."""
    tools = []
    for index, function in enumerate(functions):
        with blaming(f"tools[{index}]"):
            schema = {"parameters": function.parameters} if function.parameters else {}
            tools.append(Tool(function.name, function.description, **schema, strict=function.strict))

    def named(name: str | None) -> Tool:
        for tool in tools:
            if tool.name == name:
                return tool
        raise BadRequest(f"tool_choice names {quoted(name or '')}, which is not one of the tools.", "tool_choice")

    chosen: ToolChoice
    if isinstance(choice, str):
        chosen = choice
    elif choice.type == "function":
        chosen = named(choice.name)
    else:
        tools, chosen = [named(function.name) for function in choice.tools], choice.mode
    return {"tools": tools, "tool_choice": chosen, "parallel_tool_calls": parallel is not False}
