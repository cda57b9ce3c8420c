"""Messages as OpenAI's chat API writes them, and how they become `Message`s."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import AliasChoices, BeforeValidator, ConfigDict, Field, InstanceOf, model_validator

from ray_omni.common.blame import blaming
from ray_omni.media.items import Audio, Image, Video
from ray_omni.pipeline.protocol.request import Message, Part
from ray_omni.pipeline.protocol.tools import ToolCall
from ray_omni.schemas.audio_id import read_audio_id
from ray_omni.schemas.body import Body, Items
from ray_omni.schemas.tools import flattened

#: The kind of media in each type of part.
_KINDS = {"input_audio": "audio", "audio_url": "audio", "image_url": "image", "video_url": "video"}
#: The most text that the audio ids of one request may expand to.
_MAX_TRANSCRIPT_BYTES = 2**20


class MediaFile(NamedTuple):
    """Media that is still to be fetched or decoded."""

    kind: str
    #: The file's bytes, base64 or a URL.
    source: str | bytes
    #: Where it is in the request, for error messages.
    param: str


class Source(Body):
    # A JSON Schema shows only a field's first alias.
    model_config = ConfigDict(
        json_schema_extra={
            "properties": {"data": {"type": "string"}, "url": {"type": "string"}},
            "required": [],
            "anyOf": [{"required": ["data"]}, {"required": ["url"]}],
        }
    )

    data: str = Field(validation_alias=AliasChoices("data", "url"))


Media = Annotated[
    Source,
    BeforeValidator(
        lambda value: {"url": value} if isinstance(value, str) else value, json_schema_input_type=Source | str
    ),
]


class ContentPart(Body):
    type: Literal["text", "refusal", "input_audio", "audio_url", "image_url", "video_url"]
    text: str | None = None
    refusal: str | None = None
    input_audio: Media | None = None
    audio_url: Media | None = None
    image_url: Media | None = None
    video_url: Media | None = None

    @property
    def value(self) -> Part | Source:
        return getattr(self, self.type)

    @model_validator(mode="after")
    def _filled(self) -> Self:
        if self.value is None:
            raise ValueError(f"A part of type {self.type} needs the field {self.type}")
        return self


class _DecodedPart(ContentPart):
    """Media that a Python caller has given as an object."""

    item: InstanceOf[Audio] | InstanceOf[Image] | InstanceOf[Video]

    @property
    def value(self) -> Part:
        return self.item


def _as_parts(content: Any) -> Any:
    if isinstance(content, Part):
        content = [content]
    if not isinstance(content, list | tuple):
        raise ValueError("Input should be a string or a list of parts")
    return [_as_part(part) for part in content]


def _as_part(part: Any) -> Any:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if isinstance(part, Audio | Image | Video):
        return _DecodedPart(type="text", item=part)
    return part


class SpokenTurn(Body):
    id: str


class EarlierCall(Body):
    type: Literal["function"] = "function"
    id: str
    name: str
    arguments: str = "{}"


class _CalledFunction(Body):
    name: str
    arguments: str = "{}"


class _NestedCall(Body):
    type: Literal["function"] = "function"
    id: str
    function: _CalledFunction


class ChatMessage(Body):
    unsupported: ClassVar = {"function_call": ()}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        Items[ContentPart], BeforeValidator(_as_parts, json_schema_input_type=str | list[ContentPart] | None)
    ] = ()
    audio: SpokenTurn | None = None
    tool_calls: Items[
        Annotated[EarlierCall, BeforeValidator(flattened, json_schema_input_type=_NestedCall | EarlierCall)]
    ] = ()
    tool_call_id: str | None = None
    name: str | None = None
    reasoning: str = Field("", validation_alias=AliasChoices("reasoning_content", "reasoning"))

    @model_validator(mode="before")
    @classmethod
    def _null_reasoning(cls, value: Any) -> Any:
        """`Body` drops a null only under a field's own name, and `reasoning_content` is an alias."""
        if not isinstance(value, dict):
            return value
        return {key: item for key, item in value.items() if item is not None}

    @model_validator(mode="after")
    def _filled(self) -> Self:
        if not (self.content or self.audio or self.tool_calls or self.reasoning or self.role == "tool"):
            raise ValueError("A message needs content, or the audio.id of an earlier answer")
        return self


def media_files(given: Mapping[str, ChatMessage]) -> list[MediaFile]:
    """The files in these messages, in order. `given` has each message under its place in the request."""
    return [
        MediaFile(_KINDS[part.type], part.value.data, f"{where}.content[{index}]")
        for where, message in given.items()
        for index, part in enumerate(message.content)
        if isinstance(part.value, Source)
    ]


def to_messages(given: Mapping[str, ChatMessage], media: Iterable[Audio | Image | Video]) -> list[Message]:
    """`media` is what the `media_files` of these messages were decoded into."""
    decoded = iter(media)
    transcript_room = _MAX_TRANSCRIPT_BYTES
    messages = []
    for where, message in given.items():
        values = [part.value for part in message.content]
        parts: list[Part] = [next(decoded) if isinstance(value, Source) else value for value in values]
        if message.audio and not any(parts):
            with blaming(f"{where}.audio.id"):
                transcript = read_audio_id(message.audio.id, transcript_room)
            transcript_room -= len(transcript)
            parts = [transcript]
        with blaming(where):
            messages.append(_to_message(message, parts))
    return messages


def _to_message(message: ChatMessage, parts: list[Part]) -> Message:
    return Message(
        "system" if message.role == "developer" else message.role,
        parts,
        tool_calls=tuple(ToolCall(call.id, call.name, call.arguments) for call in message.tool_calls),
        reasoning=message.reasoning,
        tool_call_id=message.tool_call_id,
        name=message.name,
    )
