"""The ingress's record of one request: what is settled, and so is never sampled again."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from ray_omni.pipeline.protocol.events import AudioDelta, Event, FinishReason, TextDelta
from ray_omni.pipeline.protocol.graph import INGRESS, StreamSpec
from ray_omni.pipeline.protocol.messages import Chunk
from ray_omni.pipeline.protocol.stream import Stream

STAGE_TOTALS = ("busy_s", "transfer_s", "transfer_bytes")


class _JournalEntry(NamedTuple):
    event: Event | Exception
    #: The stream that the event was made from.
    stream: str = ""
    #: How many of that stream's items went into it.
    items: int = 0


class Journal:
    def __init__(self) -> None:
        self.streams: dict[str, Stream] = {}
        #: How many items of each stream the caller has taken.
        self.taken: Counter[str] = Counter()
        self.completion_tokens = 0
        self.cached_tokens = 0
        #: The pieces of text that were given to the caller.
        self.texts: list[str] = []
        self.timings: dict[str, Any] = {"attempts": 1, "stages": {}}
        self._specs: dict[str, StreamSpec] = {}
        self._entries: asyncio.Queue[_JournalEntry] = asyncio.Queue()
        self._arrived = time.time()
        #: The chunks that wait for what they depend on.
        self._held: list[Chunk] = []
        #: The request's age at which a player would run out of the sound so far.
        self._plays_until: float | None = None

    @property
    def finish_reason(self) -> FinishReason:
        finishes = {stream.finish for stream in self.streams.values()}
        if "length" in finishes:
            return "length"
        return "tool_calls" if "tool_calls" in finishes else "stop"

    @property
    def has_unread_events(self) -> bool:
        return not self._entries.empty()

    @property
    def seconds_left_to_play(self) -> float:
        return max((self._plays_until or 0) - self.age(), 0)

    def age(self, moment: float | None = None) -> float:
        """The seconds from the request's arrival until `moment`, or until now."""
        return (time.time() if moment is None else moment) - self._arrived

    def open_streams(self, specs: Iterable[StreamSpec]) -> None:
        for spec in specs:
            if spec.reaches_ingress:
                self._specs[spec.name] = spec
                self.streams[spec.name] = Stream(keep=spec.journaled or spec.source == INGRESS)

    def accept(self, chunk: Chunk) -> None:
        """Record a chunk once all that it depends on is recorded, so that a replay can always make it again."""
        self._held.append(chunk)
        while settled := next(filter(self._has_its_dependencies, self._held), None):
            self._held.remove(settled)
            for items in self.streams[settled.stream].accept(settled):
                if to_event := self._specs[settled.stream].to_event:
                    event = to_event(items)
                    self._measure(event)
                    self._entries.put_nowait(_JournalEntry(event, settled.stream, len(items)))

    def begin_again(self) -> None:
        """Prepare for another attempt, by forgetting whatever is not settled."""
        self._held.clear()
        for stream in self.streams.values():
            stream.forget_early()

    def tell(self, event: Event | Exception) -> None:
        """Queue for the caller something that belongs to no stream."""
        self._entries.put_nowait(_JournalEntry(event))

    async def take(self) -> tuple[Event, str]:
        """The caller's next event, and the stream that it came from. A failure is raised."""
        event, stream, items = await self._entries.get()
        if isinstance(event, Exception):
            raise event
        self.taken[stream] += items
        return event, stream

    def record_stage(self, pool: str, timings: dict[str, float]) -> None:
        marks = {f"{name}_s": self.age(timings[name]) for name in ("start", "first_output", "end") if name in timings}
        totals = {name: timings.get(name, 0) for name in STAGE_TOTALS}
        self.timings["stages"][pool] = marks | totals

    def _has_its_dependencies(self, chunk: Chunk) -> bool:
        for name, count in chunk.depends_on.items():
            stream = self.streams[name]
            recorded = stream.length + 1 if stream.complete else stream.length  # The end counts as an item.
            if name != chunk.stream and recorded < count:
                return False
        return True

    def _measure(self, event: Event) -> None:
        if isinstance(event, TextDelta):
            self.texts.append(event.text)
            self.completion_tokens += len(event.token_ids)
            self.cached_tokens += event.cached_tokens
            if event.token_ids or event.text:
                self.timings.setdefault("first_text_s", self.age())
        elif isinstance(event, AudioDelta):
            self._time_playback(len(event.samples) / event.sample_rate)

    def _time_playback(self, seconds: float) -> None:
        """Follow a player that plays each chunk as soon as it can."""
        now = self.age()
        timings = self.timings
        if self._plays_until is None:
            self._plays_until = now
            timings.update(first_audio_s=now, audio_s=0.0, playback_gaps=0, playback_gap_s=0.0)
        elif now > self._plays_until:
            timings["playback_gaps"] += 1
            timings["playback_gap_s"] += now - self._plays_until
        self._plays_until = max(self._plays_until, now) + seconds
        timings["audio_s"] += seconds
