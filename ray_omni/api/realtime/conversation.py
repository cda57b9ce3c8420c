"""The items of a conversation in order, and which go when it is too long."""

from collections.abc import Sequence

from cachetools import FIFOCache

from ray_omni.api.realtime.errors import DuplicateItem, UnknownCall
from ray_omni.api.realtime.items import CallItem, Item, ResultItem
from ray_omni.common.errors import BadRequest, quoted
from ray_omni.media.items import Audio
from ray_omni.media.limits import Limits
from ray_omni.pipeline.control.calls import OpenCalls
from ray_omni.pipeline.protocol.tools import ToolCall

_MAX_ITEMS = 1000


def use_transcripts(items: list[Item], transcripts: list[str]) -> None:
    """Replace each clip by its transcript, so that the listener does not get earlier turns again."""
    places = [(item, index) for item in items for index, part in enumerate(item.parts) if isinstance(part, Audio)]
    if len(places) == len(transcripts):
        for (item, index), text in zip(places, transcripts, strict=True):
            item.parts[index] = text


def count_turns(items: list[Item]) -> int:
    return sum(item.role == "user" for item in items)


def without_oldest(items: list[Item], turns: int) -> list[Item]:
    """Drop this many of the oldest turns. System items, the last turn and the calls of later results stay."""
    starts = [index for index, item in enumerate(items) if item.role == "user"]
    if len(starts) < 2:
        return items
    cut = starts[min(turns, len(starts) - 1)]
    answered = {item.call.id for item in items[cut:] if isinstance(item, ResultItem)}

    def must_stay(item: Item) -> bool:
        return item.role == "system" or (isinstance(item, CallItem) and item.call.id in answered)

    return [*filter(must_stay, items[:cut]), *items[cut:]]


class Conversation:
    def __init__(self, id: str, items: list[Item], limits: Limits, calls: OpenCalls) -> None:
        self.id = id
        self.items = items
        self._calls = calls
        #: The oldest items, if a prompt without them is being prepared.
        self.expiring: list[Item] = []
        self._limits = limits
        #: The names of the latest calls that were removed, by id. A slow tool's result may come after that.
        self._removed_calls: FIFOCache[str, str] = FIFOCache(_MAX_ITEMS)

    def find(self, item_id: str, param: str = "item_id", refusal: type[BadRequest] = BadRequest) -> Item:
        for item in self.items:
            if item.id == item_id:
                return item
        raise refusal(f"The conversation has no item {quoted(item_id)}.", param)

    def find_call(self, call_id: str, param: str, others: Sequence[Item] = ()) -> CallItem:
        for item in reversed([*self.items, *others]):
            if isinstance(item, CallItem) and item.call.id == call_id:
                return item
        if call_id in self._removed_calls:
            return CallItem.of(ToolCall(call_id, self._removed_calls[call_id], "{}"))
        raise UnknownCall(f"The conversation has no call {quoted(call_id)}.", param)

    @property
    def last(self) -> Item | None:
        return self.items[-1] if self.items else None

    @property
    def size(self) -> int:
        return sum(item.size for item in self.items)

    def before(self, item: Item) -> str | None:
        """The id of the item before this one."""
        index = self.items.index(item) if item in self.items else 0
        return self.items[index - 1].id if index else None

    def add(self, item: Item, after: str | None = None) -> list[Item]:
        """Add an item after the one with this id, or at the end. "root" means at the start.

        Returns the oldest items, if some had to go to keep the session's memory within the limits.
        """
        if any(other.id == item.id for other in self.items):
            raise DuplicateItem(f"The conversation already has an item {quoted(item.id)}.", "item.id")
        if after is None:
            self.items.append(item)
        elif after == "root":
            self.items.insert(0, item)
        else:
            previous = self.find(after, "previous_item_id")
            self.items.insert(self.items.index(previous) + 1, item)
        return self._make_room(keeping=item) if self._exceeds(1) else []

    def remove(self, items: list[Item]) -> list[Item]:
        """Remove these items, and return those of them that were there."""
        found = [item for item in self.items if item in items]
        self.items = [item for item in self.items if item not in found]
        self.expiring = [item for item in self.expiring if item not in found]
        for item in found:
            if isinstance(item, CallItem):
                self._removed_calls[item.call.id] = item.call.name
        return found

    def _make_room(self, keeping: Item) -> list[Item]:
        """Drop items down to half of the limits, since each drop makes the next turn compute its whole prompt again."""
        dropped = []
        while self._exceeds(0.5) and len(self.items) > 1:
            others = [item for item in self.items if item is not keeping]
            # System items go last, and only while the conversation is over the limits themselves.
            oldest = next((item for item in others if item.role != "system"), others[0])
            if oldest.role == "system" and not self._exceeds(1):
                break
            results = [result for result in self._results_of(oldest) if result is not keeping]
            dropped += self.remove([oldest, *results])
        return dropped

    def _results_of(self, asked: Item) -> list[Item]:
        if not isinstance(asked, CallItem):
            return []
        return [item for item in self.items if isinstance(item, ResultItem) and item.call.id == asked.call.id]

    def _exceeds(self, share: float) -> bool:
        """Whether the items, their media parts or their bytes are over this share of a limit, or over the budget."""
        parts = [part for item in self.items for part in item.parts]
        return (
            len(self.items) > share * _MAX_ITEMS
            or sum(not isinstance(part, str) for part in parts) > share * self._limits.max_items
            or self.size > share * self._limits.max_decoded_bytes
            or self._calls.is_over_budget(self.size)
        )
