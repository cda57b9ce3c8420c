"""Transcribes a turn in pieces, most of them while it is still being spoken.

At each pause, the sound since the last kept piece is transcribed as a tentative piece, in case the turn ends there.
If the speaker goes on, a short tentative piece is dropped, and a long one is kept. So when the turn does end, little
or nothing is left to do.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace

import torch

from ray_omni.api.errors import describe
from ray_omni.api.realtime.connection import Connection
from ray_omni.api.realtime.items import Item, TurnTranscript
from ray_omni.api.realtime.schema import TranscriptionSettings
from ray_omni.api.transcript import Transcript
from ray_omni.common.errors import Overloaded
from ray_omni.media.items import Audio
from ray_omni.pipeline.control.admission import confirmation
from ray_omni.pipeline.control.timings import shifted, summary
from ray_omni.pipeline.protocol.transcription import Transcription
from ray_omni.stages.pauses import split_at_pauses

logger = logging.getLogger("ray_omni")

#: A piece that ends at a pause is kept if it is this long. A shorter one is transcribed again, with what follows it.
_SHORTEST_PIECE_S = 5
#: Speech with no pause is cut at its quietest moment before this length.
LONGEST_PIECE_S = 14
#: How much of the turn's text so far goes into the next piece's prompt.
_CONTEXT_CHARACTERS = 120
_EVENT = "conversation.item.input_audio_transcription"


class PieceQueue:
    """Lets a session transcribe one piece at a time, in order."""

    def __init__(self, most_waiting: int) -> None:
        self._most_waiting = most_waiting
        self._count = 0
        self._lock = asyncio.Lock()

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        if self._count > self._most_waiting:
            raise Overloaded("Turns arrive faster than they are transcribed. This one gets no transcript.")
        self._count += 1
        try:
            async with self._lock:
                yield
        finally:
            self._count -= 1


@dataclass(frozen=True)
class _Piece:
    #: Where the piece ends, in samples from the start of the turn.
    end: int
    #: The same in seconds.
    end_s: float
    length_s: float
    #: It is set once the piece is kept. Until then its request leaves no log line or metric.
    confirmed: asyncio.Event
    #: It gives the transcript of the turn up to the end of this piece.
    task: asyncio.Task[TurnTranscript]


class TurnTranscriber:
    """Transcribes one turn. Each method's `audio` is all of the turn so far."""

    def __init__(self, connection: Connection, queue: PieceQueue, item_id: str) -> None:
        self._connection = connection
        self._queue = queue
        #: These are None if the client has not asked to see transcripts.
        self._settings = connection.settings.audio.input.transcription
        self._event_fields = {"item_id": item_id, "content_index": 0}
        #: The last piece that is kept.
        self._kept: _Piece | None = None
        #: The piece after that, which may be dropped if the speaker goes on.
        self._tentative: _Piece | None = None

    @property
    def seconds(self) -> float:
        """How much of the turn has been transcribed, or is being transcribed."""
        last = self._tentative or self._kept
        return last.end_s if last else 0

    def transcribe_so_far(self, audio: Audio) -> asyncio.Task[TurnTranscript]:
        """Transcribe the turn as if it ended here."""
        if self._tentative and self._tentative.end != len(audio.samples):
            self.speech_resumed()
        if not self._tentative and self._kept_samples < len(audio.samples):
            self._tentative = self._start_piece(audio)
        last = self._tentative or self._kept
        assert last
        return last.task

    def speech_resumed(self) -> None:
        """The turn did not end with the tentative piece, so drop that piece if it is short, and else keep it."""
        if self._tentative and self._tentative.length_s < _SHORTEST_PIECE_S:
            self._tentative.task.cancel()
            self._tentative = None
        self._keep_tentative()

    def catch_up(self, audio: Audio) -> None:
        """Transcribe the first part of a long stretch that has no pause."""
        self.speech_resumed()
        start = self._kept_samples
        *_, rest = split_at_pauses(torch.from_numpy(audio.samples[start:]), audio.sample_rate, LONGEST_PIECE_S)
        end = len(audio.samples) - len(rest)
        if end > start:
            self.transcribe_so_far(replace(audio, samples=audio.samples[:end]))
            self._keep_tentative()

    def finish(self, item: Item, audio: Audio) -> None:
        """The turn has ended. Its transcript is put in `item` and sent to the client once it is ready."""
        item.transcription = self.transcribe_so_far(audio)
        self._keep_tentative()
        self._connection.tasks.create_task(self._complete(item, item.transcription, audio.seconds))

    def cancel(self) -> None:
        for piece in (self._tentative, self._kept):
            if piece:
                piece.task.cancel()

    @property
    def _kept_samples(self) -> int:
        return self._kept.end if self._kept else 0

    def _start_piece(self, audio: Audio) -> _Piece:
        own = replace(audio, samples=audio.samples[self._kept_samples :])
        confirmed = asyncio.Event()
        task = self._connection.tasks.create_task(self._transcribe(own, self._kept, confirmed))
        return _Piece(len(audio.samples), audio.seconds, own.seconds, confirmed, task)

    def _keep_tentative(self) -> None:
        piece = self._tentative
        if not piece:
            return
        self._kept = piece
        self._tentative = None
        piece.confirmed.set()
        if self._settings:
            self._connection.tasks.create_task(self._send_delta(piece.task))

    async def _transcribe(self, audio: Audio, before: _Piece | None, confirmed: asyncio.Event) -> TurnTranscript:
        confirmation.set(confirmed)
        hints = self._settings or TranscriptionSettings()
        transcript = Transcript()
        try:
            async with self._queue.turn():
                # The shield lets the kept piece go on if this one is cancelled.
                earlier = await asyncio.shield(before.task) if before else TurnTranscript()
                if earlier.error:
                    return earlier
                takes_prompt = self._connection.service.info.takes_transcription_prompt
                request = Transcription(
                    audio,
                    hints.spoken_language,
                    prompt=f"{hints.context} {_last_words(earlier.text)}" if takes_prompt else "",
                    request_id=self._connection.request_id,
                    likely_language=earlier.language,
                    languages=hints.languages,
                )
                began = time.time()
                await transcript.read(self._connection.service, request)
        except Exception as error:
            return TurnTranscript(error=describe(error, self._connection.request_id))
        added = f" {transcript.text}" if earlier.text and transcript.text else transcript.text
        stages = shifted(transcript.timings.get("stages", {}), began)
        return TurnTranscript(earlier.text + added, added, transcript.language or earlier.language, stages)

    async def _send_delta(self, task: asyncio.Task[TurnTranscript]) -> None:
        transcript = await asyncio.shield(task)
        if transcript.added:
            await self._send("delta", delta=transcript.added)

    async def _complete(self, item: Item, task: asyncio.Task[TurnTranscript], seconds: float) -> None:
        connection = self._connection
        committed_at = time.time()
        transcript = await asyncio.shield(task)
        answers = connection.settings.answers
        if not transcript.error:
            item.set_transcript(transcript.text, in_place=connection.service.info.reads_transcripts or not answers)

        timings = {"stages": shifted(transcript.stages, -committed_at), "total_s": time.time() - committed_at}
        if not answers:  # Otherwise the response logs the turn.
            logger.info("request %s turn %s: %s", connection.request_id, item.id, summary(timings))

        if not self._settings:
            return
        if transcript.error:
            await self._send("failed", error=transcript.error)
            return
        extras = {"timings": timings} if connection.settings.return_timings else {}
        usage = {"type": "duration", "seconds": seconds}
        await self._send("completed", transcript=transcript.text, usage=usage, **extras)

    async def _send(self, step: str, **fields: object) -> None:
        await self._connection.send(f"{_EVENT}.{step}", **self._event_fields, **fields)


def _last_words(text: str) -> str:
    """The end of a text, from the start of a word."""
    if len(text) <= _CONTEXT_CHARACTERS:
        return text
    return text[-_CONTEXT_CHARACTERS:].split(" ", 1)[-1]
