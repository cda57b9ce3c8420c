"""Whose turn it is: follows the user's speech, and starts, drafts and interrupts answers."""

import asyncio
import time

import numpy as np

from ray_omni.api.realtime.connection import Connection
from ray_omni.api.realtime.errors import EmptyCommit
from ray_omni.api.realtime.hearing import LONGEST_PIECE_S, Hearing, PieceQueue
from ray_omni.api.realtime.items import Item, new_id
from ray_omni.api.realtime.prompt import FittedPrompt
from ray_omni.api.realtime.response import Response
from ray_omni.api.realtime.schema import ResponseOptions, SessionSettings, TurnDetection
from ray_omni.media.encode import PCM_RATE
from ray_omni.media.fetch import read_inline
from ray_omni.media.turns import Boundary, InputBuffer
from ray_omni.models.smart_turn import TurnModel
from ray_omni.pipeline.protocol.request import Audio

_DEFAULT_OPTIONS = ResponseOptions.model_validate({})


class TurnTaking:
    def __init__(self, connection: Connection, turn_model: TurnModel) -> None:
        self._connection, self._turn_model = connection, turn_model
        self.buffer = InputBuffer("pcm", connection.limits.max_audio_seconds)
        #: The last response that the client was told of.
        self.response: Response | None = None
        #: An answer to the turn as it stands at a pause, and that turn. The client knows of neither.
        self._draft: tuple[Response, Item] | None = None
        self._prefilling: asyncio.Task[None] | None = None
        self._queue = PieceQueue(connection.limits.max_items)
        self._item_id = new_id("item")
        self._hearing = self._new_hearing(self._item_id)
        #: Where in the input the last answer ends as it is played, once that is known, and if a user is still to reply.
        self._idle_since: float | None = None
        self._awaits_reply = False

    @property
    def is_answering(self) -> bool:
        return self.response is not None and self.response.active

    def use(self, settings: SessionSettings) -> None:
        connection, before = self._connection, self._connection.settings
        connection.settings = settings
        if (format := settings.audio.input.format) != before.audio.input.format:
            self.buffer = InputBuffer(format.name, connection.limits.max_audio_seconds, self.buffer.end, format.rate)
        if settings.audio.input != before.audio.input:
            self._hearing.abandon()
            self._hearing = self._new_hearing(self._item_id)

    def drop_draft(self) -> None:
        if self._draft:
            self._draft[0].drop()
            self._draft = None

    async def append(self, encoded: str) -> None:
        buffer, detection = self.buffer, self._connection.settings.audio.input.turn_detection
        model = await self._turn_model.get() if detection and detection.type == "semantic_vad" else None
        arrived, rules = time.time(), detection.rules(model) if detection else None
        boundaries = await asyncio.to_thread(lambda: buffer.append(read_inline(encoded), rules))
        for boundary in boundaries:
            assert detection
            # A pause that this same message has ended is not worth any work.
            if boundary.kind != "paused" or boundary is boundaries[-1]:
                await self._cross(boundary, detection, arrived - (buffer.end - boundary.speech_end))
        is_long = buffer.end - buffer.start - self._hearing.seconds > LONGEST_PIECE_S + 1
        is_open = buffer.is_speaking or not detection
        if is_long and is_open and self._hears_early and (audio := await asyncio.to_thread(buffer.read, buffer.end)):
            self.drop_draft()
            self._hearing.catch_up(audio)
        if detection and detection.idle_timeout_ms:
            await self._check_idle(detection.idle_timeout_ms / 1000)

    async def commit(self) -> None:
        if (audio := self.buffer.take()) is None:
            raise EmptyCommit("The input audio buffer is empty.")
        await self._commit(self._item(audio), audio)

    def clear(self) -> None:
        self.buffer.take()
        self._hearing.abandon()
        self._next_turn()

    def hear(self, item: Item) -> None:
        """Transcribe an item that a client made of one clip, as if it had been spoken."""
        if self._hears_early and len(item.parts) == 1 and isinstance(audio := item.parts[0], Audio):
            self._new_hearing(item.id).finish(item, audio)

    async def respond(self, response: Response) -> None:
        if self.response:
            await self.response.stop()
        await response.release()
        self.response, self._idle_since, self._awaits_reply = response, None, True

    @property
    def _hears_early(self) -> bool:
        """A model that hears for itself needs transcripts only for show, and those must not hold up its answer."""
        return self._connection.service.info.reads_transcripts or not self._connection.settings.answers

    async def _cross(self, boundary: Boundary, detection: TurnDetection, speech_end: float) -> None:
        connection, at = self._connection, round(boundary.seconds * 1000)
        answers = detection.create_response and connection.settings.answers
        if boundary.kind == "paused":
            await self._begin_early(boundary, answers and not self.is_answering, speech_end)
        elif boundary.kind in ("unfinished", "resumed"):
            self.drop_draft()
            if boundary.kind == "resumed":
                self._hearing.go_on()
        elif boundary.audio is None:
            self._awaits_reply = False
            await connection.send("input_audio_buffer.speech_started", audio_start_ms=at, item_id=self._item_id)
            await self._interrupt(detection)
            self._prefill()
        else:
            await connection.send("input_audio_buffer.speech_stopped", audio_end_ms=at, item_id=self._item_id)
            await self._interrupt(detection)
            (draft, item), self._draft = self._draft or (None, self._item(boundary.audio)), None
            before = [*connection.conversation.items, item]
            await self._commit(item, boundary.audio)
            # A draft that failed may only have come at a busy moment, and adding a turn can drop old ones.
            if draft and not (draft.active and connection.conversation.items == before):
                draft.drop()
                draft = None
            if answers and not self.is_answering:
                await self.respond(draft or self._answer(connection.conversation.items, speech_end))

    def _prefill(self) -> None:
        """Once for a session, since each answer leaves its own prompt in the cache."""
        connection, settings = self._connection, self._connection.settings
        has_prefix = settings.instructions or settings.tools or connection.conversation.items
        if settings.answers and has_prefix and not (self.response or self._prefilling):
            prompt = FittedPrompt(connection, settings, connection.conversation.items)
            self._prefilling = connection.tasks.create_task(prompt.prefill())

    async def _begin_early(self, pause: Boundary, answers: bool, speech_end: float) -> None:
        if audio := await asyncio.to_thread(self.buffer.read, pause.seconds):
            item = self._item(audio)
            item.heard = self._hearing.guess(audio) if self._hears_early else None
            if answers:
                self.drop_draft()
                self._draft = self._answer([*self._connection.conversation.items, item], speech_end), item

    async def _interrupt(self, detection: TurnDetection) -> None:
        if self.response and detection.interrupt_response:
            await self.response.stop("turn_detected")

    async def _check_idle(self, timeout_s: float) -> None:
        buffer = self.buffer
        if not (self.response and self._awaits_reply) or self.is_answering or buffer.is_speaking:
            return
        if self._idle_since is None:
            self._idle_since = buffer.end + self.response.seconds_left_to_play
        if buffer.end >= self._idle_since + timeout_s:
            span = {"audio_start_ms": round(self._idle_since * 1000), "audio_end_ms": round(buffer.end * 1000)}
            await self._connection.send("input_audio_buffer.timeout_triggered", **span, item_id=self._item_id)
            # Speech too soft for the detector is still heard.
            audio = buffer.read(buffer.end, self._idle_since) or Audio(np.zeros(PCM_RATE, np.float32), PCM_RATE)
            buffer.take()
            await self._commit(self._item(audio), audio)
            await self.respond(self._answer(self._connection.conversation.items, None))

    async def _commit(self, item: Item, audio: Audio) -> None:
        connection, hearing = self._connection, self._hearing
        self._next_turn()
        previous = connection.conversation.items[-1].id if connection.conversation.items else None
        await connection.send("input_audio_buffer.committed", item_id=item.id, previous_item_id=previous)
        await connection.add(item)
        if self._hears_early or connection.settings.audio.input.transcription:
            hearing.finish(item, audio)

    def _next_turn(self) -> None:
        self._item_id = new_id("item")
        self._hearing = self._new_hearing(self._item_id)

    def _new_hearing(self, item_id: str) -> Hearing:
        return Hearing(self._connection, self._queue, item_id)

    def _item(self, audio: Audio) -> Item:
        return Item("user", [audio], ["input_audio"], self._item_id)

    def _answer(self, items: list[Item], speech_end: float | None) -> Response:
        connection, settings = self._connection, self._connection.settings
        return Response(connection, settings, _DEFAULT_OPTIONS, FittedPrompt(connection, settings, items), speech_end)
