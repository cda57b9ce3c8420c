"""What chat and responses share in saying how to answer: the format, the effort and the length."""

from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from ray_omni.pipeline.protocol.events import Logprob
from ray_omni.pipeline.protocol.request import MAX_LOGPROBS, Message
from ray_omni.schemas.body import Body
from ray_omni.schemas.tools import flattened

Effort = Annotated[str, Field(pattern=r"^[a-z]{1,16}$")]
Verbosity = Literal["low", "medium", "high"]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
_LENGTHS = {"low": "Keep your answers brief.", "high": "Answer in detail."}


class _WantedFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    description: str | None = None
    given: dict[str, Any] | None = Field(None, alias="schema")

    @model_validator(mode="after")
    def _filled(self) -> Self:
        if self.type == "json_schema" and self.given is None:
            raise ValueError("A format of type json_schema needs a schema")
        return self

    def answer_schema(self) -> dict[str, Any] | None:
        if self.type == "text":
            return None
        # Some clients give a schema with `json_object`.
        return ({"description": self.description} if self.description else {}) | (self.given or {"type": "object"})


class _NestedFormat(Body):
    type: Literal["json_schema"]
    json_schema: _WantedFormat


ResponseFormat = Annotated[
    _WantedFormat, BeforeValidator(flattened, json_schema_input_type=_NestedFormat | _WantedFormat)
]
TEXT_FORMAT = _WantedFormat.model_validate({})


def effort_variables(effort: str | None) -> dict[str, Any]:
    """The two names by which chat templates know it."""
    return {"reasoning_effort": effort, "enable_thinking": effort not in ("none", "minimal")} if effort else {}


def with_verbosity(messages: list[Message], verbosity: Verbosity) -> list[Message]:
    if verbosity not in _LENGTHS or not messages:
        return messages
    if messages[0].role != "system":
        return [Message("system", _LENGTHS[verbosity]), *messages]
    return [replace(messages[0], content=[*messages[0].parts, "\n\n", _LENGTHS[verbosity]]), *messages[1:]]


def wire_logprob(logprob: Logprob) -> dict[str, Any]:
    def own(entry: Logprob) -> dict[str, Any]:
        return {"token": entry.utf8.decode(errors="replace"), "logprob": entry.logprob, "bytes": list(entry.utf8)}

    return own(logprob) | {"top_logprobs": list(map(own, logprob.top))}
