"""A `Request` from plain values: a text, or messages and tools as the dicts of OpenAI's chat API."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from ray_omni.media.decode import decode
from ray_omni.media.files import UNLIMITED
from ray_omni.pipeline.errors import BadRequest, quoted
from ray_omni.pipeline.protocol.request import Message, Part, Request
from ray_omni.pipeline.protocol.tools import Tool, ToolCall

T = TypeVar("T")
RequestLike = Request | str | Sequence[Message | Mapping[str, Any]]

_MEDIA = {"input_audio": "audio", "audio_url": "audio", "image_url": "image"}


def to_request(given: RequestLike, fields: Mapping[str, Any]) -> Request:
    """`fields` are those of a `Request`, and replace any that `given` has."""
    fields = dict(fields)
    if "tools" in fields:
        fields["tools"] = _each(fields["tools"], _tool, "tools")
    if isinstance(choice := fields.get("tool_choice"), Mapping):
        tools = fields.get("tools", given.tools if isinstance(given, Request) else ())
        name = _function(choice).get("name")
        fields["tool_choice"] = next((tool for tool in tools if tool.name == name), choice)
    if isinstance(given, Request):
        return replace(given, **fields)
    messages = [Message("user", given)] if isinstance(given, str) else _each(given, _message, "messages")
    return Request(messages, **fields)


def _each(values: Any, convert: Callable[[Mapping[str, Any]], T], param: str) -> list[T]:
    """What is not a dict is left for the request's own checks."""
    if isinstance(values, str) or not isinstance(values, Sequence):
        raise BadRequest(f"{param} must be a list.", param)
    converted = []
    for index, value in enumerate(values):
        try:
            converted.append(convert(value) if isinstance(value, Mapping) else value)
        except KeyError as error:
            raise BadRequest(f"{param}[{index}] needs the key {error}.", f"{param}[{index}]") from None
        except BadRequest as error:
            raise BadRequest(f"{param}[{index}].{error}", f"{param}[{index}].{error.param}") from None
    return converted


def _message(value: Mapping[str, Any]) -> Message:
    content, calls = value.get("content"), _each(value.get("tool_calls") or (), _call, "tool_calls")
    if isinstance(content, list | tuple):
        content = _each(content, _part, "content")
    return Message(
        "system" if value["role"] == "developer" else value["role"],
        "" if content is None and calls else content,  # type: ignore[arg-type]
        tool_calls=calls or (),
        reasoning=value.get("reasoning") or value.get("reasoning_content") or "",
        tool_call_id=value.get("tool_call_id"),
        name=value.get("name"),
    )


def _part(value: Mapping[str, Any]) -> Part:
    if (kind := str(value["type"])) == "text":
        return value["text"]
    if kind not in _MEDIA:
        raise BadRequest(f"type {quoted(kind)} is not one of text, {', '.join(_MEDIA)}.", "type")
    source = value[kind]
    source = source.get("data") or source["url"] if isinstance(source, Mapping) else source
    if not isinstance(source, str) or source.lower().startswith(("http:", "https:")):
        raise BadRequest(f"{kind} must be base64 or a data URL. Or give an Audio or an Image as the part.", kind)
    try:
        return decode(_MEDIA[kind], source, UNLIMITED, 0, False)
    except BadRequest as error:
        raise BadRequest(f"{kind}: {error}", kind) from None


def _function(value: Mapping[str, Any]) -> Mapping[str, Any]:
    return inner if isinstance(inner := value.get("function"), Mapping) else value


def _call(value: Mapping[str, Any]) -> ToolCall:
    return ToolCall(value["id"], _function(value)["name"], _function(value)["arguments"])


def _tool(value: Mapping[str, Any]) -> Tool:
    function = _function(value)
    given = {key: function[key] for key in ("description", "parameters", "strict") if function.get(key)}
    return Tool(function["name"], **given)
