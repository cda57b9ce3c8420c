"""Messages as the chat route writes them, and how they become `Message`s."""

import base64
import zlib
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from ray_omni.api.errors import blaming
from ray_omni.api.loader import Loader, MediaFile
from ray_omni.api.tools import flattened
from ray_omni.api.wire import Body, Items
from ray_omni.media.fetch import read_inline
from ray_omni.pipeline.errors import BadRequest
from ray_omni.pipeline.protocol.request import Message, Part
from ray_omni.pipeline.protocol.tools import ToolCall

_KINDS = {"input_audio": "audio", "audio_url": "audio", "image_url": "image", "video_url": "video"}
_MAX_TRANSCRIPT_BYTES = 2**20


def audio_id(transcript: str) -> str:
    """The id holds the transcript itself, so any replica can read it back, at any time."""
    return "audio_" + base64.urlsafe_b64encode(zlib.compress(transcript.encode())).decode().rstrip("=")


def _transcript(identifier: str, most: int) -> str:
    reader = zlib.decompressobj()
    try:
        text = reader.decompress(read_inline(identifier.removeprefix("audio_")), max(1, most)).decode()
    except (BadRequest, zlib.error, UnicodeError):
        text = ""
    if not reader.eof:
        raise BadRequest("This is not the id of an earlier answer, or the earlier answers are too long.")
    return text


class Source(Body):
    data: str = Field(validation_alias=AliasChoices("data", "url"))


Media = Annotated[Source, BeforeValidator(lambda v: {"url": v} if isinstance(v, str) else v)]


class ContentPart(Body):
    type: Literal["text", "refusal", "input_audio", "audio_url", "image_url", "video_url"]
    text: str | None = None
    refusal: str | None = None
    input_audio: Media | None = None
    audio_url: Media | None = None
    image_url: Media | None = None
    video_url: Media | None = None

    @property
    def value(self) -> str | Source:
        return getattr(self, self.type)

    @model_validator(mode="after")
    def _filled(self) -> Self:
        if self.value is None:
            raise ValueError(f"A part of type {self.type} needs the field {self.type}")
        return self


def _as_parts(content: Any) -> Any:
    parts = [content] if isinstance(content, str) else content
    if not isinstance(parts, list):
        raise ValueError("Input should be a string or a list of parts")
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]


class SpokenTurn(Body):
    id: str


class EarlierCall(Body):
    type: Literal["function"] = "function"
    id: str
    name: str
    arguments: str = "{}"


class ChatMessage(Body):
    unsupported: ClassVar = {"function_call": ()}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Items[ContentPart], BeforeValidator(_as_parts)] = ()
    audio: SpokenTurn | None = None
    tool_calls: Items[Annotated[EarlierCall, BeforeValidator(flattened)]] = ()
    tool_call_id: str | None = None
    name: str | None = None
    reasoning: str = Field("", validation_alias=AliasChoices("reasoning_content", "reasoning"))

    @model_validator(mode="before")
    @classmethod
    def _null_reasoning(cls, value: Any) -> Any:
        return {k: v for k, v in value.items() if v is not None} if isinstance(value, dict) else value

    @model_validator(mode="after")
    def _filled(self) -> Self:
        if not (self.content or self.audio or self.tool_calls or self.reasoning or self.role == "tool"):
            raise ValueError("A message needs content, or the audio.id of an earlier answer")
        return self


async def load_messages(given: Mapping[str, ChatMessage], loader: Loader) -> list[Message]:
    """`given` is by where each is in the body."""
    files = [
        MediaFile(_KINDS[part.type], part.value.data, f"{where}.content[{j}]")
        for where, message in given.items()
        for j, part in enumerate(message.content)
        if isinstance(part.value, Source)
    ]
    media, messages, room = iter(await loader.load(files)), [], _MAX_TRANSCRIPT_BYTES
    for where, message in given.items():
        parts: list[Part] = [next(media) if isinstance(p.value, Source) else p.value for p in message.content]
        if message.audio and not any(parts):
            with blaming(f"{where}.audio.id"):
                parts = [transcript := _transcript(message.audio.id, room)]
            room -= len(transcript)
        role = "system" if message.role == "developer" else message.role
        calls = tuple(ToolCall(call.id, call.name, call.arguments) for call in message.tool_calls)
        fields = message.model_dump(include={"reasoning", "tool_call_id", "name"})
        with blaming(where):
            messages.append(Message(role, parts, tool_calls=calls, **fields))
    return messages
