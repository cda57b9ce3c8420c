"""The ingress's record of one request: what has been settled, and so will never be sampled again."""

import asyncio
import time
from collections import Counter
from typing import Any

from ray_omni.pipeline.errors import OmniError
from ray_omni.pipeline.protocol.events import AudioDelta, CodesDelta, Event, FinishReason, TextDelta
from ray_omni.pipeline.protocol.messages import ANSWER, AUDIO, CODES, TRANSCRIPTS, Chunk
from ray_omni.pipeline.protocol.stream import Stream


class Journal:
    def __init__(self, sample_rate: int, return_codes: bool = False) -> None:
        self.streams = {TRANSCRIPTS: Stream(), ANSWER: Stream(), CODES: Stream(), AUDIO: Stream(keep=False)}
        self.events: asyncio.Queue[Event | OmniError] = asyncio.Queue()
        #: How many items of each stream the caller has taken.
        self.taken: Counter[str] = Counter()
        self.timings: dict[str, Any] = {"attempts": 1, "stages": {}}
        self._sample_rate = sample_rate
        self._return_codes = return_codes
        self._arrived = time.time()
        self._unfounded: list[Chunk] = []
        self._plays_until: float | None = None

    @property
    def finish_reason(self) -> FinishReason:
        return "length" if any(stream.finish == "length" for stream in self.streams.values()) else "stop"

    def age(self, moment: float | None = None) -> float:
        return (time.time() if moment is None else moment) - self._arrived

    def accept(self, chunk: Chunk) -> None:
        """Log a chunk once all that it rests on is logged, so that a replay can always reproduce it."""
        self._unfounded.append(chunk)
        while founded := next(filter(self._is_founded, self._unfounded), None):
            self._unfounded.remove(founded)
            for items in self.streams[founded.stream].accept(founded):
                self._announce(founded.stream, items)

    def begin_again(self) -> None:
        self.timings["attempts"] += 1
        self._unfounded.clear()
        for stream in self.streams.values():
            stream.forget_early()

    def mark_taken(self, event: Event) -> None:
        if isinstance(event, TextDelta):
            self.taken[ANSWER] += len(event.token_ids)
        elif isinstance(event, AudioDelta):
            self.taken[AUDIO] += len(event.samples)

    def record_stage(self, pool: str, timings: dict[str, float]) -> None:
        marks = {f"{name}_s": self.age(timings[name]) for name in ("start", "first_output", "end") if name in timings}
        totals = {name: timings.get(name, 0) for name in ("busy_s", "transfer_s", "transfer_bytes")}
        self.timings["stages"][pool] = marks | totals

    def _is_founded(self, chunk: Chunk) -> bool:
        others = ((self.streams[name], count) for name, count in chunk.depends_on.items() if name != chunk.stream)
        return all(logged.length + logged.complete >= count for logged, count in others)

    def _announce(self, stream: str, items: Any) -> None:
        if stream == ANSWER:
            self.timings.setdefault("first_text_s", self.age())
            self.events.put_nowait(TextDelta("".join(text for _, text in items), [token for token, _ in items]))
        elif stream == CODES and self._return_codes:
            self.events.put_nowait(CodesDelta([list(frame) for frame in items]))
        elif stream == AUDIO:
            self._time_playback(len(items) / self._sample_rate)
            self.events.put_nowait(AudioDelta(items.clone().numpy(), self._sample_rate))

    def _time_playback(self, seconds: float) -> None:
        """Follow a listener who plays each chunk as soon as it can."""
        now, timings = self.age(), self.timings
        if self._plays_until is None:
            self._plays_until = now
            timings.update(first_audio_s=now, audio_s=0.0, playback_gaps=0, playback_gap_s=0.0)
        elif now > self._plays_until:
            timings["playback_gaps"] += 1
            timings["playback_gap_s"] += now - self._plays_until
        self._plays_until = max(self._plays_until, now) + seconds
        timings["audio_s"] += seconds
