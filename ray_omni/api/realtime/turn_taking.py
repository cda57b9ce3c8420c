"""Whose turn it is: follows the user's speech, and starts, drafts and interrupts answers."""

import asyncio
import time
from typing import NamedTuple

import numpy as np

from ray_omni.api.realtime.connection import Connection
from ray_omni.api.realtime.errors import EmptyCommit
from ray_omni.api.realtime.interjection import Interjection, Verdict
from ray_omni.api.realtime.items import Item, new_id
from ray_omni.api.realtime.preparation import Preparation
from ray_omni.api.realtime.prompt import FittedPrompt
from ray_omni.api.realtime.response import Response
from ray_omni.api.realtime.schema import ResponseOptions, SessionSettings, TurnDetection
from ray_omni.api.realtime.turn_transcriber import LONGEST_PIECE_S, PieceQueue, TurnTranscriber
from ray_omni.common.errors import Overloaded
from ray_omni.media.encode import PCM_RATE
from ray_omni.media.items import Audio
from ray_omni.media.smart_turn import TurnModel
from ray_omni.media.turns import Boundary, InputBuffer, TurnRules
from ray_omni.media.voice_batch import VoiceBatch

_DEFAULT_OPTIONS = ResponseOptions.model_validate({})
#: Up to this much sound is handled on the event loop. It is too little to hold both a pause's start and its judging.
_SHORT_SOUND_S = 0.12


class _DraftAnswer(NamedTuple):
    """An answer that was started at a pause, in case the turn ends there. The client does not know of it."""

    response: Response
    #: The user's turn, as it stood at that pause.
    turn: Item


class TurnTaking:
    def __init__(self, connection: Connection, turn_model: TurnModel, voice_batch: VoiceBatch) -> None:
        self._connection = connection
        self._conversation = connection.conversation
        self._turn_model = turn_model
        self._voice_batch = voice_batch
        sound = connection.settings.audio.input.format
        self.buffer = InputBuffer(sound.name, connection.limits.max_audio_seconds, rate=sound.rate)
        #: The last response that the client was told of.
        self.response: Response | None = None
        self._draft: _DraftAnswer | None = None
        self._preparation = Preparation(connection)
        #: Speech during an answer, of which the client has not been told.
        self._interjection: Interjection | None = None
        self._queue = PieceQueue(connection.limits.max_items)
        #: The id that the user's current turn will have.
        self._item_id = new_id("item")
        self._transcriber = self._new_transcriber(self._item_id)
        #: Whether the user has said nothing since the last answer.
        self._awaits_reply = False
        #: The input time, in seconds, at which the last answer stops playing. It is None until that answer is whole.
        self._idle_since: float | None = None

    @property
    def is_answering(self) -> bool:
        return self.response is not None and self.response.active

    def use(self, settings: SessionSettings) -> None:
        """Switch to new settings."""
        old = self._connection.settings
        old_input = old.audio.input
        new_input = settings.audio.input
        self._connection.settings = settings
        if new_input.format != old_input.format:
            longest_s = self._connection.limits.max_audio_seconds
            self.buffer = InputBuffer(new_input.format.name, longest_s, self.buffer.end, new_input.format.rate)
        if new_input != old_input:
            self._transcriber.cancel()
            self._transcriber = self._new_transcriber(self._item_id)
            self._end_interjection()
        has_new_prefix = (settings.instructions, settings.tools) != (old.instructions, old.tools)
        if has_new_prefix and not self.is_answering:
            self._preparation.start()

    def drop_draft(self) -> None:
        if self._draft:
            self._draft.response.drop()
            self._draft = None

    async def append(self, sound: bytes) -> None:
        """Take more of the microphone's sound, and act on whatever the detector finds in it."""
        buffer = self.buffer
        if self._connection.service.admission.calls.is_over_budget(buffer.size, adding=len(sound)):
            cause = "the calls' sound fills the server (flow.max_call_bytes)"
            raise Overloaded(f"This audio was dropped, since {cause}. Commit or clear the buffer.")
        detection = self._connection.settings.audio.input.turn_detection
        rules = await self._rules(detection) if detection else None
        arrived_at = time.time()
        boundaries = await self._find_boundaries(sound, rules)
        for boundary in boundaries:
            assert detection
            if boundary.kind == "paused" and boundary is not boundaries[-1]:
                continue  # This same message has ended the pause, so it is not worth any work.
            speech_end = arrived_at - (buffer.end - boundary.speech_end)
            await self._cross(boundary, detection, speech_end)
        if self._interjection and detection:
            await self._follow_interjection(self._interjection.verdict(), detection)
        if buffer.is_speaking or not detection:
            await self._keep_up_with_long_turn()
        if detection and detection.idle_timeout_ms:
            await self._check_idle(detection.idle_timeout_ms / 1000)

    async def _find_boundaries(self, sound: bytes, rules: TurnRules | None) -> list[Boundary]:
        """A microphone's frame costs less than a hop to a thread would. Only slow work goes to one."""
        buffer = self.buffer
        may_judge_pause = rules and rules.has_finished and buffer.paused_at is not None
        if may_judge_pause or buffer.seconds_of(sound) > _SHORT_SOUND_S:
            return await asyncio.to_thread(buffer.append, sound, rules)
        detector = buffer.add(sound, detects=rules is not None)
        if not (rules and detector and detector.has_frame):
            return []
        return buffer.follow(await self._voice_batch.score(detector), rules)

    async def commit(self) -> None:
        self._end_interjection()
        audio = self.buffer.take_for_commit()
        if audio is None:
            raise EmptyCommit("The input audio buffer is empty.")
        await self._commit(self._turn_item(audio), audio)

    def clear(self) -> None:
        self._end_interjection()
        self.buffer.clear()
        self._transcriber.cancel()
        self._next_turn()

    def transcribe(self, item: Item) -> None:
        """If a client has made an item of one clip, transcribe it as if it had been spoken."""
        if self._keeps_transcripts and len(item.parts) == 1 and isinstance(item.parts[0], Audio):
            self._new_transcriber(item.id).finish(item, item.parts[0])

    async def respond(self, response: Response) -> None:
        """Make this the response that the client is sent."""
        if self.response:
            await self.response.stop()
        self._preparation.stop()
        await response.release()
        self.response = response
        self._idle_since = None
        self._awaits_reply = True
        self._connection.tasks.create_task(self._prepare_after(response))

    async def _prepare_after(self, response: Response) -> None:
        await response.ended()
        if response.needs_preparation and not (self.is_answering or self._draft):
            self._preparation.start()

    @property
    def _transcribes_early(self) -> bool:
        """Whether to transcribe a turn before it ends.

        A model that takes sound itself needs transcripts only to show them, and those must not hold up its answer.
        """
        return self._connection.service.info.reads_transcripts or not self._connection.settings.answers

    @property
    def _keeps_transcripts(self) -> bool:
        """Whether each turn needs a transcript, even if the client is shown none. A call is saved as text."""
        is_saved = self._connection.backup is not None and "transcription" in self._connection.service.info.abilities
        return self._transcribes_early or is_saved

    async def _rules(self, detection: TurnDetection) -> TurnRules:
        smart_turn = await self._turn_model.get() if detection.type == "semantic_vad" else None
        return detection.rules(smart_turn)

    async def _cross(self, boundary: Boundary, detection: TurnDetection, speech_end: float) -> None:
        """`speech_end` is when the user was last heard, on the wall clock."""
        if self._interjection and boundary.audio:
            verdict = await self._interjection.verdict_on_whole(boundary.audio)
            if verdict == "backchannel" and self._is_being_answered(detection):
                self._end_interjection()
                return
            await self._follow_interjection("turn", detection)
        elif self._interjection:
            return
        match boundary.kind:
            case "started" if self.response and self._is_being_answered(detection):
                self._interjection = Interjection(self._connection, self.buffer, boundary, self.response)
            case "started":
                await self._on_start(boundary, detection)
            case "paused":
                await self._on_pause(boundary, detection, speech_end)
            case "unfinished":
                self.drop_draft()
            case "resumed":
                self.drop_draft()
                self._transcriber.speech_resumed()
            case "ended":
                await self._on_end(boundary, detection, speech_end)

    def _is_being_answered(self, detection: TurnDetection) -> bool:
        """Whether speech now could be a backchannel, and the listener could tell."""
        can_tell = detection.type == "semantic_vad" and "transcription" in self._connection.service.info.abilities
        return can_tell and self.response is not None and self.response.is_playing

    async def _follow_interjection(self, verdict: Verdict, detection: TurnDetection) -> None:
        """A hum that outlasts the answer is a reply to it, and so a turn like any other."""
        assert self._interjection
        start = self._interjection.start
        if verdict == "turn" or not self._is_being_answered(detection):
            self._end_interjection()
            await self._on_start(start, detection)
        elif verdict == "backchannel":
            self._end_interjection()
            self.buffer.clear()

    def _end_interjection(self) -> None:
        if self._interjection:
            self._interjection.cancel()
            self._interjection = None

    async def _on_start(self, start: Boundary, detection: TurnDetection) -> None:
        self._awaits_reply = False
        await self._send_buffer_event("speech_started", audio_start_ms=_milliseconds(start.seconds))
        await self._interrupt(detection)
        # Before the first turn, the client may have added items that nothing has read yet.
        if not self.response:
            self._preparation.start()

    async def _on_pause(self, pause: Boundary, detection: TurnDetection, speech_end: float) -> None:
        """Start on the transcript and the answer now, so that they are ready if the turn ends here."""
        should_draft = self._should_answer(detection) and self._connection.service.info.drafts
        audio = await asyncio.to_thread(self.buffer.read, pause.seconds)
        if not audio:
            return
        turn = self._turn_item(audio)
        if self._transcribes_early:
            turn.transcription = self._transcriber.transcribe_so_far(audio)
        if should_draft:
            self.drop_draft()
            response = self._start_answer([*self._conversation.items, turn], speech_end)
            self._draft = _DraftAnswer(response, turn)

    async def _on_end(self, end: Boundary, detection: TurnDetection, speech_end: float) -> None:
        assert end.audio
        await self._send_buffer_event("speech_stopped", audio_end_ms=_milliseconds(end.seconds))
        await self._interrupt(detection)

        turn = self._draft.turn if self._draft else self._turn_item(end.audio)
        drafted_items = [*self._conversation.items, turn]
        await self._commit(turn, end.audio)

        # A draft that failed may only have come at a busy moment, and adding a turn can drop old ones.
        if self._draft and not (self._draft.response.active and self._conversation.items == drafted_items):
            self.drop_draft()
        draft = self._draft
        self._draft = None
        if self._should_answer(detection):
            response = draft.response if draft else self._start_answer(self._conversation.items, speech_end)
            await self.respond(response)

    def _should_answer(self, detection: TurnDetection) -> bool:
        return detection.create_response and self._connection.settings.answers and not self.is_answering

    async def _interrupt(self, detection: TurnDetection) -> None:
        if self.response and detection.interrupt_response:
            await self.response.stop("turn_detected")

    async def _keep_up_with_long_turn(self) -> None:
        """Transcribe speech that has gone on for long with no pause, so that little is left when it ends."""
        untranscribed_s = self.buffer.end - self.buffer.start - self._transcriber.seconds
        if untranscribed_s <= LONGEST_PIECE_S + 1 or not self._transcribes_early:
            return
        if audio := await asyncio.to_thread(self.buffer.read, self.buffer.end):
            self.drop_draft()
            self._transcriber.catch_up(audio)

    async def _check_idle(self, timeout_s: float) -> None:
        """If the user has been silent for so long since the last answer, commit that silence and answer it."""
        buffer = self.buffer
        if not (self.response and self._awaits_reply) or self.is_answering or buffer.is_speaking:
            return
        if self._idle_since is None:
            self._idle_since = buffer.end + self.response.seconds_left_to_play
        if buffer.end < self._idle_since + timeout_s:
            return
        await self._send_buffer_event(
            "timeout_triggered", audio_start_ms=_milliseconds(self._idle_since), audio_end_ms=_milliseconds(buffer.end)
        )
        # The real sound is committed, since it may hold speech that was too soft for the detector.
        audio = buffer.read(buffer.end, since=self._idle_since) or Audio(np.zeros(PCM_RATE, np.float32), PCM_RATE)
        buffer.clear()
        await self._commit(self._turn_item(audio), audio)
        await self.respond(self._start_answer(self._conversation.items, speech_end=None))

    async def _commit(self, turn: Item, audio: Audio) -> None:
        """Add the user's turn to the conversation."""
        transcriber = self._transcriber
        self._next_turn()
        last = self._conversation.last
        previous_id = last.id if last else None
        await self._connection.send("input_audio_buffer.committed", item_id=turn.id, previous_item_id=previous_id)
        await self._connection.add(turn)
        if self._keeps_transcripts or self._connection.settings.audio.input.transcription:
            transcriber.finish(turn, audio)

    async def _send_buffer_event(self, name: str, **fields: int) -> None:
        await self._connection.send(f"input_audio_buffer.{name}", **fields, item_id=self._item_id)

    def _next_turn(self) -> None:
        self._item_id = new_id("item")
        self._transcriber = self._new_transcriber(self._item_id)

    def _new_transcriber(self, item_id: str) -> TurnTranscriber:
        return TurnTranscriber(self._connection, self._queue, item_id)

    def _turn_item(self, audio: Audio) -> Item:
        return Item("user", [audio], ["input_audio"], self._item_id)

    def _start_answer(self, items: list[Item], speech_end: float | None) -> Response:
        self._preparation.stop()
        settings = self._connection.settings
        prompt = FittedPrompt(self._connection, settings, items)
        return Response(self._connection, settings, _DEFAULT_OPTIONS, prompt, speech_end)


def _milliseconds(seconds: float) -> int:
    return round(seconds * 1000)
