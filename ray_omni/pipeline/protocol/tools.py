"""Functions that a model may call, and its calls of them."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from ray_omni.common.checks import is_json_object, is_text, require

MAX_TOOLS = 512
_NAME = re.compile(r"[\w.:/-]{1,128}", re.ASCII)


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    #: A JSON Schema for the object of its arguments.
    parameters: Mapping[str, Any] = field(default_factory=lambda: {"type": "object", "properties": {}})
    #: Refuse the request if any keyword of the schema cannot be enforced. Otherwise such a keyword is ignored.
    strict: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        valid = isinstance(self.name, str) and _NAME.fullmatch(self.name)
        require(valid, "name", "1 to 128 ASCII letters, digits or any of _ - . : /")
        require(is_text(self.description), "description", "text")
        require(is_json_object(self.parameters), "parameters", "a JSON Schema object")


#: A `Tool` forces a call of that one.
ToolChoice = Literal["auto", "none", "required"] | Tool


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    #: JSON, as the model wrote it. It is not valid if the call was cut short.
    arguments: str

    def __post_init__(self) -> None:
        for name in "id", "name", "arguments":
            require(is_text(getattr(self, name)), name, "text")

    def parsed_arguments(self) -> dict[str, Any]:
        """The arguments as an object. A call that was cut short has none."""
        try:
            arguments = json.loads(self.arguments)
        except (ValueError, RecursionError):
            return {}
        return arguments if is_json_object(arguments) else {}
