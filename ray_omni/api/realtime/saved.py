"""A call as text: all that another ingress needs to go on with it."""

from typing import Any, Literal

import msgspec

from ray_omni.api.realtime.items import CallItem, Item, ResultItem, new_id
from ray_omni.pipeline.protocol.events import SpokenWord
from ray_omni.pipeline.protocol.tools import ToolCall

#: The most JSON that a saved call or a client secret may take. A longer call is saved without its oldest items.
MAX_SAVED_BYTES = 2**20


class SavedItem(msgspec.Struct, omit_defaults=True):
    id: str
    role: Literal["system", "user", "assistant", "tool"]
    status: str
    texts: list[str]
    kinds: list[str]
    reasoning: str = ""
    call: ToolCall | None = None
    #: These three let a spoken answer still be truncated. Only the last such answer has its words.
    seconds: float = 0
    characters_per_second: float = 0
    words: list[SpokenWord] = []

    def restore(self) -> Item:
        fields: dict[str, Any] = {"role": self.role, "parts": list(self.texts), "kinds": self.kinds}
        if self.call:
            item: Item = (ResultItem if self.role == "tool" else CallItem)(**fields, call=self.call)
        else:
            item = Item(**fields)
        item.id = self.id
        item.status = self.status
        item.reasoning = self.reasoning
        item.seconds = self.seconds
        item.characters_per_second = self.characters_per_second
        item.words = self.words
        return item


class CallState(msgspec.Struct):
    """What a call starts from. A new call, a client secret and a saved call each give one."""

    settings: dict[str, Any]
    #: The settings that the call's client secret named. The client cannot change these.
    fixed: dict[str, Any] = {}
    items: list[SavedItem] = []
    session_id: str = msgspec.field(default_factory=lambda: new_id("sess"))
    conversation_id: str = msgspec.field(default_factory=lambda: new_id("conv"))

    def to_json(self) -> str | None:
        """It is None if the state is too large even with no items."""
        items = self.items
        while len(data := msgspec.json.encode(msgspec.structs.replace(self, items=items))) > MAX_SAVED_BYTES:
            others = [item for item in items if item.role != "system"] or items
            if not others:
                return None
            oldest = {item.id for item in others[: len(others) // 4 + 1]}
            items = [item for item in items if item.id not in oldest]
        return data.decode()

    @staticmethod
    def from_json(text: str) -> "CallState":
        return msgspec.json.decode(text, type=CallState)


def saved_items(items: list[Item]) -> list[SavedItem]:
    """Sound is saved as its transcript. Pictures, sound with no transcript yet, and unfinished answers are left out."""
    last_spoken = next((item for item in reversed(items) if item.words), None)
    saved = []
    for item in items:
        texts = []
        kinds = []
        for index, (part, kind) in enumerate(zip(item.parts, item.kinds, strict=True)):
            text = part if isinstance(part, str) else item.transcripts.get(index)
            if text is not None:
                texts.append(text)
                kinds.append(kind)
        call = item.call if isinstance(item, CallItem | ResultItem) else None
        if item.status == "in_progress" or not (texts or call):
            continue
        words = item.words if item is last_spoken else []
        pace = (item.seconds, item.characters_per_second)
        saved.append(SavedItem(item.id, item.role, item.status, texts, kinds, item.reasoning, call, *pace, words))
    return saved
