"""Makes a `Request` from plain values: a text, or messages and tools as the dicts of OpenAI's chat API."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ray_omni.common.blame import blaming
from ray_omni.common.checks import require
from ray_omni.common.errors import BadRequest
from ray_omni.media.decode import decode
from ray_omni.media.fetch import is_remote
from ray_omni.media.files import UNLIMITED
from ray_omni.media.items import Audio, Image, Video
from ray_omni.pipeline.protocol.request import Message, Request
from ray_omni.pipeline.protocol.tools import Tool
from ray_omni.schemas.body import parse
from ray_omni.schemas.messages import ChatMessage, MediaFile, media_files, to_messages
from ray_omni.schemas.tools import FunctionBody, NamedChoice, choice_fields, flattened

RequestLike = Request | str | Sequence[Message | Mapping[str, Any]]

#: The client does not know the model's own rate, and every model that takes video has this one.
_VIDEO_FPS = 2.0


def to_request(given: RequestLike, fields: Mapping[str, Any]) -> Request:
    """`fields` are those of a `Request`, and replace any that `given` has."""
    fields = dict(fields)
    if "tools" in fields:
        fields["tools"] = [_tool(tool, where) for where, tool in _listed(fields["tools"], "tools").items()]
    if isinstance(fields.get("tool_choice"), Mapping):
        tools = fields.get("tools", given.tools if isinstance(given, Request) else ())
        choice = parse(NamedChoice, flattened(fields["tool_choice"]), "tool_choice")
        fields |= choice_fields(tools, choice)

    if isinstance(given, Request):
        return replace(given, **fields)
    if isinstance(given, str):
        return Request([Message("user", given)], **fields)
    messages = [_message(message, where) for where, message in _listed(given, "messages").items()]
    return Request(messages, **fields)


def _listed(values: Any, param: str) -> dict[str, Any]:
    """Each item of a list, under its place in the request."""
    require(isinstance(values, Sequence) and not isinstance(values, str), param, "a list")
    return {f"{param}[{index}]": value for index, value in enumerate(values)}


def _tool(given: Any, where: str) -> Tool:
    if isinstance(given, Tool):
        return given
    function = parse(FunctionBody, flattened(given), where)
    with blaming(where):
        return function.to_tool()


def _message(given: Any, where: str) -> Message:
    if isinstance(given, Message):
        return given
    parsed = {where: parse(ChatMessage, given, where)}
    (message,) = to_messages(parsed, map(_decode, media_files(parsed)))
    return message


def _decode(file: MediaFile) -> Audio | Image | Video:
    with blaming(file.param):
        if isinstance(file.source, str) and is_remote(file.source):
            raise BadRequest("URLs are not fetched. Give base64, a data URL, or an Audio, an Image or a Video.")
        return decode(file.kind, file.source, UNLIMITED, _VIDEO_FPS, sound=False)
