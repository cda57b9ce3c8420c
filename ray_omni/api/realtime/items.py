"""What a conversation holds: messages, calls of tools, and their results."""

import asyncio
import uuid
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from ray_omni.api.loader import Loader
from ray_omni.api.realtime.played import played_by_pace, played_by_times
from ray_omni.api.realtime.schema import NewMessage, WireFormat
from ray_omni.common.blame import blaming
from ray_omni.common.errors import BadRequest
from ray_omni.media.fetch import read_inline
from ray_omni.media.limits import Limits
from ray_omni.media.turns import InputBuffer
from ray_omni.pipeline.protocol.events import SpokenWord
from ray_omni.pipeline.protocol.request import Part, decoded_bytes
from ray_omni.pipeline.protocol.tools import ToolCall
from ray_omni.schemas.messages import MediaFile

#: The pace of speech that is assumed until an answer has ended, and its own pace is known.
_CHARACTERS_PER_SECOND = 15
#: What the model reads for a turn with no words. Given an empty turn, it would go on with its last answer.
NO_WORDS = "(silence)"


def new_id(kind: str) -> str:
    return f"{kind}_{uuid.uuid4().hex[:24]}"


@dataclass(frozen=True)
class TurnTranscript:
    """A turn's transcript, up to the end of one of its pieces."""

    text: str = ""
    #: The end of `text` that this piece gave.
    added: str = ""
    language: str | None = None
    #: This piece's timings, on the wall clock.
    stages: dict[str, dict[str, float]] = field(default_factory=dict)
    #: The `error` object for the client, if the transcription failed.
    error: dict[str, Any] | None = None


@dataclass(eq=False)
class Item:
    role: Literal["system", "user", "assistant", "tool"]
    #: What the model is given.
    parts: list[Part]
    #: The protocol's type for each part, such as "input_audio".
    kinds: list[str]
    id: str = field(default_factory=lambda: new_id("item"))
    status: str = "completed"
    #: The transcripts that the client is shown, by the index of their part.
    transcripts: dict[int, str] = field(default_factory=dict)
    #: The task that transcribes a spoken turn.
    transcription: asyncio.Task[TurnTranscript] | None = None
    #: How much of an answer's speech was sent.
    seconds: float = 0
    #: How fast that speech reads the answer's text.
    characters_per_second: float = _CHARACTERS_PER_SECOND
    #: The words of that speech, if the voice tells their times.
    words: list[SpokenWord] = field(default_factory=list)
    #: What the model thought before this item. Only the model is shown it.
    reasoning: str = ""

    @property
    def is_for_model(self) -> bool:
        return any(self.parts)

    @property
    def size(self) -> int:
        return sum(map(decoded_bytes, self.parts)) + len(self.reasoning)

    def wire(self) -> dict[str, Any]:
        return {"id": self.id, "object": "realtime.item", "status": self.status, **self._own_fields()}

    def _own_fields(self) -> dict[str, Any]:
        content: list[dict[str, Any]] = [{"type": kind} for kind in self.kinds]
        for index, (entry, part) in enumerate(zip(content, self.parts, strict=True)):
            if entry["type"] != "input_image":
                key = "text" if entry["type"].endswith("text") else "transcript"
                entry[key] = self.transcripts.get(index, part if isinstance(part, str) else None)
        return {"type": "message", "role": self.role, "content": content}

    def set_transcript(self, transcript: str, in_place: bool) -> None:
        """With `in_place`, the model is given the transcript from now on, and not the sound."""
        self.transcripts[0] = transcript
        if in_place:
            self.parts[0] = transcript or NO_WORDS

    def truncate(self, seconds: float) -> None:
        """Keep the words that were heard."""
        if self.kinds != ["output_audio"]:
            raise BadRequest("Only a spoken answer can be truncated.", "item_id")
        if seconds > self.seconds + 0.001:
            raise BadRequest(f"The audio is only {int(self.seconds * 1000)} ms long.", "audio_end_ms")
        text = str(self.parts[0])
        if self.words:
            self.parts[0] = played_by_times(text, self.words, seconds, is_whole=self.status == "completed")
        else:
            self.parts[0] = played_by_pace(text, seconds * self.characters_per_second)


@dataclass(eq=False)
class CallItem(Item):
    call: ToolCall = field(kw_only=True)

    @classmethod
    def of(cls, call: ToolCall) -> Self:
        return cls("assistant", [], [], call=call)

    @property
    def is_for_model(self) -> bool:
        """A call that was cut short was never run, so the model should not see it."""
        return self.status == "completed"

    @property
    def size(self) -> int:
        return super().size + len(self.call.arguments)

    def _own_fields(self) -> dict[str, Any]:
        call = self.call
        return {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": call.arguments}


@dataclass(eq=False)
class ResultItem(Item):
    """A tool's result. It holds its call too, so that it makes sense whichever other items are dropped."""

    call: ToolCall = field(kw_only=True)

    @classmethod
    def of(cls, asked: CallItem, output: str) -> Self:
        return cls("tool", [output], ["output_text"], call=asked.call, reasoning=asked.reasoning)

    @property
    def is_for_model(self) -> bool:
        return True

    @property
    def size(self) -> int:
        return super().size + len(self.call.arguments)

    def _own_fields(self) -> dict[str, Any]:
        return {"type": "function_call_output", "call_id": self.call.id, "output": self.parts[0]}


async def load_message(new: NewMessage, param: str, loader: Loader, sound: WireFormat, limits: Limits) -> Item:
    parts: list[Part] = []
    for index, content in enumerate(new.content):
        where = f"{param}.content[{index}]"
        text = content.transcript if content.text is None else content.text
        if content.type == "input_image" and content.image_url:
            parts += await loader.load([MediaFile("image", content.image_url, where)])
        elif content.type == "input_audio" and content.audio:
            loader.count("audio", where)
            with blaming(where):
                buffer = InputBuffer(sound.name, limits.max_audio_seconds, rate=sound.rate)
                buffer.append(read_inline(content.audio))
            parts.append(buffer.take() or "")
        elif content.type != "input_image" and text is not None:
            parts.append(text)
        else:
            raise BadRequest(f"{where} is empty.", where)
    return Item(new.role, parts, [content.type for content in new.content])
