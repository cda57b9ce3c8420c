"""One answer in a realtime session, from `response.created` to `response.done`."""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import aclosing
from typing import Any, TypeVar

from ray_omni.api.errors import describe
from ray_omni.api.realtime.connection import Connection
from ray_omni.api.realtime.items import Item, new_id
from ray_omni.api.realtime.output import CallOutput, MessageOutput, ResponseOutput
from ray_omni.api.realtime.prompt import FittedPrompt
from ray_omni.api.realtime.schema import ResponseOptions, RetentionRatio, SessionSettings
from ray_omni.api.reply_fields import left_out_field
from ray_omni.media.encode import Encoder
from ray_omni.pipeline.control.admission import confirmation
from ray_omni.pipeline.control.brake import Brake, brake
from ray_omni.pipeline.control.timings import shifted, summary
from ray_omni.pipeline.protocol.events import (
    AudioDelta,
    Done,
    SpokenWord,
    Started,
    TextDelta,
    ToolCallDelta,
    WordsDelta,
)
from ray_omni.pipeline.worker.stage import URGENT_S

logger = logging.getLogger("ray_omni")

T = TypeVar("T", bound=ResponseOutput)


class Response:
    """The stages start on it at once. It stays a draft, of which nothing is sent or recorded, until `release`."""

    def __init__(
        self,
        connection: Connection,
        settings: SessionSettings,
        options: ResponseOptions,
        prompt: FittedPrompt,
        speech_end: float | None = None,
    ) -> None:
        """Its timings count from `speech_end`, on the wall clock, if it answers a detected turn."""
        self.id = new_id("resp")
        self._connection = connection
        self._settings = settings
        self._options = options
        self._prompt = prompt
        self._recorded = options.conversation == "auto"
        self._outputs: list[ResponseOutput] = []
        self._message: MessageOutput | None = None
        self._calls: dict[int, CallOutput] = {}
        #: Reasoning that came before there was an item to put it in.
        self._reasoning = ""
        #: White space that came before the first word. It alone opens no message.
        self._blanks = ""
        #: The item that the next output follows, even if the client adds others meanwhile.
        self._last: Item | None = None
        #: The task that is telling the client of the latest output.
        self._opening: asyncio.Task[None] | None = None
        self._input_tokens = 0
        self._output_tokens = 0
        self._cached_tokens = 0
        self._left_out: Sequence[str] = ()
        self._cancelled_for = "client_cancelled"
        self._is_turn = speech_end is not None
        #: The time from which the timings count, on the wall clock.
        self._origin = speech_end or time.time()
        self._timings: dict[str, Any] = {"stages": {}}
        #: Whether the client has been told, or has said, that it stops playing this answer.
        self.is_silenced = False
        self._released = asyncio.Event()
        self._brake = Brake()
        self._answering = connection.tasks.create_task(self._answer())

    async def release(self) -> None:
        """Turn the draft into a real response, and start sending it."""
        connection = self._connection
        if self._is_turn:
            self._mark("turn_end_s")
        await connection.send("response.created", response=self._wire("in_progress"))
        self._last = connection.conversation.last
        if not self._settings.tools:  # With tools, the answer may have no message.
            await self._open_message()
        self._released.set()
        # Closing has its own task, so that a cancel stops the stages at once and cannot cut the closing events short.
        self._closing = connection.tasks.create_task(self._close())

    def drop(self) -> None:
        """Abort a draft. The client never learns of it."""
        self._answering.cancel()

    @property
    def seconds_left_to_play(self) -> float:
        """How much speech is left, if the client began to play it as soon as its first sound was sent."""
        playback_start = self._origin + self._timings.get("first_audio_s", 0)
        length = self._message.item.seconds if self._message and not self.is_silenced else 0
        return max(0, playback_start + length - time.time())

    @property
    def items(self) -> list[Item]:
        return [output.item for output in self._outputs]

    @property
    def active(self) -> bool:
        return not self._answering.done()

    @property
    def needs_preparation(self) -> bool:
        """Whether the next turn's prompt is worth computing early. Otherwise this answer has left it in the cache."""
        has_calls = bool(self._calls)
        # With tools there may be a choice step, whose prompt has yet to read this answer.
        is_stale = (
            self._settings.tools or self._prompt.is_nearly_full or isinstance(self._settings.truncation, RetentionRatio)
        )
        return bool(is_stale) and self._recorded and not (has_calls or self._answering.cancelled())

    @property
    def is_playing(self) -> bool:
        """Whether the user is being answered aloud, or is about to be."""
        return self._settings.speaks and (self.active or self.seconds_left_to_play > 0)

    def make_way(self, seconds: float) -> None:
        """Pause the stages for up to this long, but not for so long that playback would run dry."""
        spare_s = self.seconds_left_to_play - URGENT_S
        if spare_s > 0:
            self._brake.pause(min(seconds, spare_s))

    async def stop(self, reason: str = "client_cancelled") -> None:
        """Abort the answer if it is still running, and wait until `response.done` is sent."""
        self._cancelled_for = reason
        self.is_silenced = True
        self._answering.cancel()
        await self.ended()

    async def ended(self) -> None:
        await asyncio.wait([self._closing])

    async def _answer(self) -> dict[str, Any]:
        """Stream the answer to the client, and return its `status_details`."""
        output = self._settings.audio.output
        connection = self._connection
        confirmation.set(self._released)
        brake.set(self._brake)
        try:
            rate = connection.service.info.sample_rate
            encoder = Encoder(rate, output.format.name, output.speed, to_rate=output.format.rate) if rate else None
            await self._prompt.wait_for_transcripts()
            self._time_listener()
            asked = time.time()
            async with aclosing(self._prompt.stream()) as events:
                async for event in events:
                    if isinstance(event, Started):
                        await self._begin(event)
                    elif isinstance(event, TextDelta):
                        await self._send_text(event)
                    elif isinstance(event, WordsDelta) and event.words:
                        await self._keep_words(event.words)
                    elif isinstance(event, AudioDelta) and encoder:
                        await self._send_audio(encoder.push(event.samples), encoder)
            assert isinstance(event, Done)
            if encoder:
                await self._send_audio(encoder.push(last=True), encoder)
        except Exception as error:
            return {"type": "failed", "error": describe(error, connection.request_id)}
        self._input_tokens = event.prompt_tokens
        self._output_tokens = event.completion_tokens
        self._cached_tokens = event.cached_tokens
        self._left_out = event.left_out
        self._timings["stages"] |= shifted(event.timings["stages"], asked - self._origin)
        if event.finish_reason == "length":
            return {"type": "incomplete", "reason": "max_output_tokens"}
        message = self._message
        if message and message.item.seconds:
            message.item.characters_per_second = len(message.text) / message.item.seconds
        return {"type": "completed"}

    async def _begin(self, started: Started) -> None:
        # Meanwhile the stages run ahead as far as their credit goes, and the journal holds what they make.
        await self._released.wait()
        self._input_tokens = started.prompt_tokens
        if self._recorded and self._options.input is None:
            await self._connection.announce_deleted(self._connection.conversation.remove(self._prompt.dropped))

    def _mark(self, name: str) -> None:
        """Record the time of a step, unless it has happened before."""
        self._timings.setdefault(name, time.time() - self._origin)

    def _time_listener(self) -> None:
        """Add the listener's timings for the last turn, which was transcribed by a request of its own."""
        transcription = self._prompt.items[-1].transcription if self._prompt.items else None
        if transcription and self._connection.service.info.reads_transcripts:
            self._timings["stages"] |= shifted(transcription.result().stages, -self._origin)

    async def _open(self, output: T) -> T:
        after = self._last
        self._last = output.item
        output.item.reasoning = self._reasoning
        self._reasoning = ""
        self._outputs.append(output)
        # A cancel must not stop this, or the closing events would name an item that the client was never told of.
        self._opening = self._connection.tasks.create_task(output.open(after))
        await asyncio.shield(self._opening)
        return output

    async def _open_message(self) -> MessageOutput:
        if self._message is None:
            speaks = self._settings.speaks
            index = len(self._outputs)
            self._message = MessageOutput(self._connection, speaks, self.id, index, self._recorded)
            self._message.item.characters_per_second *= self._settings.audio.output.speed
            await self._open(self._message)
        return self._message

    async def _send_text(self, event: TextDelta) -> None:
        self._output_tokens += len(event.token_ids)
        self._cached_tokens += event.cached_tokens
        if self._outputs:
            self._outputs[0].item.reasoning += event.reasoning
        else:
            self._reasoning += event.reasoning
        text = self._blanks + event.text
        self._blanks = ""
        if text.strip() or (text and self._message):
            self._mark("first_text_s")
            message = await self._open_message()
            await message.add_text(text)
        else:
            self._blanks = text
        for delta in event.tool_calls:
            await self._send_call(delta)

    async def _send_call(self, delta: ToolCallDelta) -> None:
        if delta.index not in self._calls:
            output = CallOutput(self._connection, delta, self.id, len(self._outputs), self._recorded)
            self._calls[delta.index] = await self._open(output)
        if delta.arguments:
            await self._calls[delta.index].add_arguments(delta.arguments)

    async def _keep_words(self, words: Sequence[SpokenWord]) -> None:
        speed = self._settings.audio.output.speed
        message = await self._open_message()
        message.item.words += [SpokenWord(word.text, word.start_s / speed, word.end_s / speed) for word in words]

    async def _send_audio(self, data: bytes, encoder: Encoder) -> None:
        if data:
            self._mark("first_audio_s")
            message = await self._open_message()
            await message.add_audio(data, encoder.seconds)

    async def _close(self) -> None:
        """Send the closing events. Calls are completed only here, so that an interrupted answer runs none."""
        await asyncio.wait([self._answering])
        if self._opening:
            await self._opening
        self._mark("total_s")
        cancelled = {"type": "cancelled", "reason": self._cancelled_for}
        details = cancelled if self._answering.cancelled() else self._answering.result()
        connection = self._connection
        status = details["type"]
        logger.info("request %s turn %s %s: %s", connection.request_id, self.id, status, summary(self._timings))
        for output in self._outputs:
            await output.close(is_whole=status == "completed")
        ending = {"output": [item.wire() for item in self.items], "usage": self._usage(), "status_details": details}
        if self._settings.return_timings:
            ending["timings"] = self._timings
        ending |= left_out_field(self._left_out)
        # A failure is told here alone. After an `error` event, Pipecat would hear nothing more.
        await connection.send("response.done", response=self._wire(status) | ending)

    def _usage(self) -> dict[str, Any]:
        """The thinker's tokens, which all count as text."""
        read = self._input_tokens
        written = self._output_tokens
        nothing = {"text_tokens": 0, "audio_tokens": 0, "image_tokens": 0}
        cached_details = nothing | {"text_tokens": self._cached_tokens}
        cached = {"cached_tokens": self._cached_tokens, "cached_tokens_details": cached_details}
        return {
            "input_tokens": read,
            "output_tokens": written,
            "total_tokens": read + written,
            "input_token_details": nothing | {"text_tokens": read} | cached,
            "output_token_details": {"text_tokens": written, "audio_tokens": 0},
        }

    def _wire(self, status: str) -> dict[str, Any]:
        settings = self._settings
        return {
            "id": self.id,
            "object": "realtime.response",
            "status": status,
            "status_details": None,
            "output": [],
            "conversation_id": self._connection.conversation.id if self._recorded else None,
            "output_modalities": ["audio" if settings.speaks else "text"],
            "max_output_tokens": settings.max_output_tokens or "inf",
            "audio": {"output": settings.audio.output.model_dump(include={"format", "voice"})},
            "usage": None,
            "metadata": self._options.metadata,
        }
