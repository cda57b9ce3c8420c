"""Transcribes a turn once, in pieces, most of them while it is still being spoken."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace

import torch

from ray_omni.api.errors import describe
from ray_omni.api.realtime.connection import Connection
from ray_omni.api.realtime.items import Heard, Item
from ray_omni.api.realtime.schema import TranscriptionSettings
from ray_omni.api.transcript import Transcript
from ray_omni.pipeline.control.admission import confirmation
from ray_omni.pipeline.control.timings import shifted, summary
from ray_omni.pipeline.errors import Overloaded
from ray_omni.pipeline.protocol.request import Audio
from ray_omni.pipeline.protocol.transcription import Transcription
from ray_omni.stages.pauses import split_at_pauses

logger = logging.getLogger("ray_omni")

#: A piece that ends at a pause is kept if it is this long. A shorter one is heard again, with what follows it.
_SHORTEST_PIECE_S = 5
#: Speech with no pause is cut at its quietest moment, before this length.
LONGEST_PIECE_S = 14
#: How much of the turn's text so far goes into the next piece's prompt.
_CONTEXT_CHARACTERS = 120
_EVENT = "conversation.item.input_audio_transcription"


class PieceQueue:
    """A session has one piece transcribed at a time, in order."""

    def __init__(self, most: int) -> None:
        self._most, self._count, self._lock = most, 0, asyncio.Lock()

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        if self._count > self._most:
            raise Overloaded("Turns arrive faster than they are transcribed. This one gets no transcript.")
        self._count += 1
        try:
            async with self._lock:
                yield
        finally:
            self._count -= 1


class _Piece:
    def __init__(self, hearing: "Hearing", audio: Audio, before: "_Piece | None") -> None:
        #: Where it ends in the turn.
        self.samples: int = len(audio.samples) + (before.samples if before else 0)
        self.seconds, self.length_s = self.samples / audio.sample_rate, audio.seconds
        self.confirmed = asyncio.Event()
        self.task = hearing.connection.tasks.create_task(hearing.transcribe(audio, before, self.confirmed))


class Hearing:
    """Of one turn. Each `audio` is all of the turn so far."""

    def __init__(self, connection: Connection, queue: PieceQueue, item_id: str) -> None:
        self.connection, self._queue = connection, queue
        self._hints = connection.settings.audio.input.transcription
        self._place = {"item_id": item_id, "content_index": 0}
        #: The last piece that is kept, and the one after it that is dropped if the speaker goes on.
        self._kept: _Piece | None = None
        self._guess: _Piece | None = None

    @property
    def seconds(self) -> float:
        """How much of the turn is heard, or being heard."""
        return piece.seconds if (piece := self._guess or self._kept) else 0

    def guess(self, audio: Audio) -> "asyncio.Task[Heard]":
        """Hear the turn as if it ended here."""
        if self._guess and self._guess.samples != len(audio.samples):
            self.go_on()
        start = self._kept.samples if self._kept else 0
        if not self._guess and start < len(audio.samples):
            self._guess = _Piece(self, replace(audio, samples=audio.samples[start:]), self._kept)
        piece = self._guess or self._kept
        assert piece
        return piece.task

    def go_on(self) -> None:
        """The turn did not end where it was guessed to."""
        if self._guess and self._guess.length_s < _SHORTEST_PIECE_S:
            self._guess.task.cancel()
            self._guess = None
        self._keep()

    def catch_up(self, audio: Audio) -> None:
        """Hear the first part of a long stretch with no pause."""
        self.go_on()
        start = self._kept.samples if self._kept else 0
        *_, rest = split_at_pauses(torch.from_numpy(audio.samples[start:]), audio.sample_rate, LONGEST_PIECE_S)
        if (end := len(audio.samples) - len(rest)) > start:
            self.guess(replace(audio, samples=audio.samples[:end]))
            self._keep()

    def finish(self, item: Item, audio: Audio) -> None:
        item.heard = self.guess(audio)
        self._keep()
        self.connection.tasks.create_task(self._complete(item, item.heard, audio.seconds))

    def abandon(self) -> None:
        for piece in filter(None, (self._guess, self._kept)):
            piece.task.cancel()

    async def transcribe(self, audio: Audio, before: _Piece | None, confirmed: asyncio.Event) -> Heard:
        confirmation.set(confirmed)
        hints, transcript = self._hints or TranscriptionSettings(), Transcript()
        try:
            async with self._queue.turn():
                # Shielded, since a piece that is kept must outlive a guess that follows it.
                earlier = await asyncio.shield(before.task) if before else Heard()
                if earlier.error:
                    return earlier
                request = Transcription(
                    audio,
                    hints.spoken_language,
                    prompt=f"{hints.context} {_last_words(earlier.text)}",
                    request_id=self.connection.request_id,
                    likely_language=earlier.language,
                )
                began = time.time()
                await transcript.read(self.connection.service, request)
        except Exception as error:
            return Heard(error=describe(error, self.connection.request_id))
        added = f" {transcript.text}" if earlier.text and transcript.text else transcript.text
        stages = shifted(transcript.timings.get("stages", {}), began)
        return Heard(earlier.text + added, added, transcript.language or earlier.language, stages)

    def _keep(self) -> None:
        if piece := self._guess:
            self._kept, self._guess = piece, None
            piece.confirmed.set()
            if self._hints:
                self.connection.tasks.create_task(self._send_delta(piece.task))

    async def _send_delta(self, task: "asyncio.Task[Heard]") -> None:
        if added := (await asyncio.shield(task)).added:
            await self.connection.send(f"{_EVENT}.delta", **self._place, delta=added)

    async def _complete(self, item: Item, task: "asyncio.Task[Heard]", seconds: float) -> None:
        connection, committed = self.connection, time.time()
        heard = await asyncio.shield(task)
        if not heard.error:
            item.hear(heard.text, connection.service.info.reads_transcripts or not connection.settings.answers)
        timings = {"stages": shifted(heard.stages, -committed), "total_s": time.time() - committed}
        if not connection.settings.answers:
            logger.info("request %s turn %s: %s", connection.request_id, item.id, summary(timings))
        if self._hints and heard.error:
            await connection.send(f"{_EVENT}.failed", **self._place, error=heard.error)
        elif self._hints:
            extras = {"timings": timings} if connection.settings.return_timings else {}
            usage = {"type": "duration", "seconds": seconds}
            await connection.send(f"{_EVENT}.completed", **self._place, transcript=heard.text, usage=usage, **extras)


def _last_words(text: str) -> str:
    return text if len(text) <= _CONTEXT_CHARACTERS else text[-_CONTEXT_CHARACTERS:].split(" ", 1)[-1]
