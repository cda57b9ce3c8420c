"""The items of a conversation, and the prompt that they make."""

import asyncio
import uuid
from dataclasses import dataclass, field
from typing import Any, Literal

from ray_omni.api.errors import blaming
from ray_omni.api.loader import Loader, MediaFile
from ray_omni.api.realtime.schema import NewItem
from ray_omni.media.fetch import read_inline
from ray_omni.media.limits import Limits
from ray_omni.media.turns import InputBuffer
from ray_omni.pipeline.errors import BadRequest, quoted
from ray_omni.pipeline.protocol.request import Audio, Part, decoded_bytes

_MAX_ITEMS = 1000
_CHARACTERS_PER_SECOND = 15
#: What the model reads for a turn with no words. Given an empty turn, it would go on with its last answer.
_NO_WORDS = "(silence)"


def new_id(kind: str) -> str:
    return f"{kind}_{uuid.uuid4().hex[:24]}"


@dataclass(frozen=True)
class Heard:
    """A turn's transcript, up to the end of one of its pieces."""

    text: str = ""
    #: The end of `text` that this piece gave.
    added: str = ""
    language: str | None = None
    #: This piece's timings, on the wall clock.
    stages: dict[str, dict[str, float]] = field(default_factory=dict)
    error: dict[str, Any] | None = None


@dataclass(eq=False)
class Item:
    role: Literal["system", "user", "assistant"]
    #: What the model is given, and the protocol's name for each part.
    parts: list[Part]
    kinds: list[str]
    id: str = field(default_factory=lambda: new_id("item"))
    status: str = "completed"
    transcripts: dict[int, str] = field(default_factory=dict)
    #: For a spoken turn that is transcribed.
    heard: asyncio.Task[Heard] | None = None
    #: How much of an answer's speech was sent, and how fast it reads its text.
    seconds: float = 0
    characters_per_second: float = _CHARACTERS_PER_SECOND

    def wire(self) -> dict[str, Any]:
        content: list[dict[str, Any]] = [{"type": kind} for kind in self.kinds]
        for index, (entry, part) in enumerate(zip(content, self.parts, strict=True)):
            if entry["type"] != "input_image":
                key = "text" if entry["type"].endswith("text") else "transcript"
                entry[key] = self.transcripts.get(index, part if isinstance(part, str) else None)
        head = {"id": self.id, "object": "realtime.item", "type": "message"}
        return {**head, "role": self.role, "status": self.status, "content": content}

    def hear(self, transcript: str, in_place: bool) -> None:
        """With `in_place`, the model is given the transcript from now on, and not the sound."""
        self.transcripts[0] = transcript
        if in_place:
            self.parts[0] = transcript or _NO_WORDS

    def truncate(self, seconds: float) -> None:
        """Keep the words that were heard. No model aligns text with speech, so this goes by its pace."""
        if self.kinds != ["output_audio"]:
            raise BadRequest("Only a spoken answer can be truncated.", "item_id")
        if seconds > self.seconds + 0.001:
            raise BadRequest(f"The audio is only {int(self.seconds * 1000)} ms long.", "audio_end_ms")
        text, end = str(self.parts[0]), round(seconds * self.characters_per_second)
        if end < len(text):
            start_of_word = text.rfind(" ", 0, end + 1)
            # Some scripts have no spaces.
            self.parts[0] = text[: max(0, start_of_word) if end - start_of_word < 20 and " " in text else end]
        self.seconds = seconds


async def load_item(new: NewItem, param: str, loader: Loader, audio_format: str, limits: Limits) -> Item:
    parts: list[Part] = []
    for index, content in enumerate(new.content):
        where = f"{param}.content[{index}]"
        text = content.transcript if content.text is None else content.text
        if content.type == "input_image" and content.image_url:
            parts += await loader.load([MediaFile("image", content.image_url, where)])
        elif content.type == "input_audio" and content.audio:
            loader.count("audio", where)
            with blaming(where):
                buffer = InputBuffer(audio_format, limits.max_audio_seconds)
                buffer.append(read_inline(content.audio))
            parts.append(buffer.take() or "")
        elif content.type != "input_image" and text is not None:
            parts.append(text)
        else:
            raise BadRequest(f"{where} is empty.", where)
    return Item(new.role, parts, [content.type for content in new.content], new.id or new_id("item"))


def use_transcripts(items: list[Item], transcripts: list[str]) -> None:
    """A model that only reads what its listener heard need not hear earlier turns again."""
    places = [(item, i) for item in items for i, part in enumerate(item.parts) if isinstance(part, Audio)]
    if len(places) == len(transcripts):
        for (item, index), text in zip(places, transcripts, strict=True):
            item.parts[index] = text


def without_oldest(items: list[Item]) -> list[Item]:
    """Drop the oldest quarter of the turns. System items and the last turn stay."""
    starts = [index for index, item in enumerate(items) if item.role == "user"]
    if len(starts) < 2:
        return items
    cut = starts[max(1, len(starts) // 4)]
    return [item for index, item in enumerate(items) if index >= cut or item.role == "system"]


class Conversation:
    def __init__(self, limits: Limits) -> None:
        self.id = new_id("conv")
        self.items: list[Item] = []
        self._limits = limits

    def find(self, item_id: str, param: str = "item_id") -> Item:
        for item in self.items:
            if item.id == item_id:
                return item
        raise BadRequest(f"The conversation has no item {quoted(item_id)}.", param)

    def before(self, item: Item) -> str | None:
        index = self.items.index(item) if item in self.items else 0
        return self.items[index - 1].id if index else None

    def add(self, item: Item, after: str | None = None) -> list[Item]:
        """Returns the oldest items, if some had to go to keep the session's memory within the limits."""
        if any(other.id == item.id for other in self.items):
            raise BadRequest(f"The conversation already has an item {quoted(item.id)}.", "item.id")
        if after in (None, "root"):
            self.items.insert(0 if after else len(self.items), item)
        else:
            self.items.insert(self.items.index(self.find(str(after), "previous_item_id")) + 1, item)
        dropped, is_full = [], self._exceeds(1)
        # Down to half, since each drop makes the next turn compute its whole prompt again.
        while is_full and self._exceeds(0.5) and len(self.items) > 1:
            oldest = min((old for old in self.items if old is not item), key=lambda old: old.role == "system")
            if oldest.role == "system" and not self._exceeds(1):
                break
            dropped += self.remove([oldest])
        return dropped

    def remove(self, items: list[Item]) -> list[Item]:
        """Returns those that were there."""
        found = [item for item in self.items if item in items]
        self.items = [item for item in self.items if item not in found]
        return found

    def _exceeds(self, share: float) -> bool:
        parts = [part for item in self.items for part in item.parts]
        return (
            len(self.items) > share * _MAX_ITEMS
            or sum(not isinstance(part, str) for part in parts) > share * self._limits.max_items
            or sum(map(decoded_bytes, parts)) > share * self._limits.max_decoded_bytes
        )
