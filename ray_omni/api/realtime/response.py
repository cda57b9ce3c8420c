"""One answer in a realtime session, from `response.created` to `response.done`."""

import asyncio
import logging
import time
from contextlib import aclosing
from typing import Any

from ray_omni.api.errors import describe
from ray_omni.api.realtime.connection import Connection
from ray_omni.api.realtime.conversation import Item, new_id
from ray_omni.api.realtime.prompt import FittedPrompt
from ray_omni.api.realtime.schema import ResponseOptions, SessionSettings
from ray_omni.api.wire import b64
from ray_omni.media.encode import Encoder
from ray_omni.pipeline.control.admission import confirmation
from ray_omni.pipeline.control.timings import shifted, summary
from ray_omni.pipeline.protocol.events import AudioDelta, Done, Started, TextDelta

logger = logging.getLogger("ray_omni")

_MAX_DELTA_BYTES = 48_000


class Response:
    """The stages start on it at once. It stays a draft, of which nothing is sent or recorded, until `release`."""

    def __init__(
        self,
        connection: Connection,
        settings: SessionSettings,
        options: ResponseOptions,
        items: list[Item],
        speech_end: float | None = None,
    ) -> None:
        """Its timings count from `speech_end`, on the wall clock, if it answers a detected turn."""
        self.id = new_id("resp")
        self._connection, self._settings, self._options = connection, settings, options
        self._prompt = FittedPrompt(connection, settings, items)
        self._speaks = settings.speaks
        self._recorded = options.conversation == "auto"
        self.item = Item("assistant", [], [], status="in_progress")
        self._place = {"response_id": self.id, "item_id": self.item.id, "output_index": 0, "content_index": 0}
        self._usage = {"input_tokens": 0, "output_tokens": 0}
        self._text = ""
        self._cancelled_for = "client_cancelled"
        self._is_turn, self._origin = speech_end is not None, speech_end or time.time()
        self._timings: dict[str, Any] = {"stages": {}}
        self._released = asyncio.Event()
        self._answering = connection.tasks.create_task(self._answer())

    async def release(self) -> None:
        connection, item = self._connection, self.item
        if self._is_turn:
            self._mark("turn_end_s")
        await connection.send("response.created", response=self._wire("in_progress"))
        await connection.send("response.output_item.added", response_id=self.id, output_index=0, item=item.wire())
        if self._recorded:
            await connection.announce_deleted(connection.conversation.add(item))
            await connection.announce(item, "added")
        item.parts, item.kinds = [""], ["output_audio" if self._speaks else "output_text"]
        await connection.send("response.content_part.added", **self._place, part=self._part())
        self._released.set()
        # A task of its own, so that a cancel stops the stages at once and cannot cut the closing events short.
        self._closing = connection.tasks.create_task(self._close())

    def drop(self) -> None:
        """End a draft."""
        self._answering.cancel()

    @property
    def seconds_left_to_play(self) -> float:
        """If the client has played it since its first sound."""
        return max(0, self._origin + self._timings.get("first_audio_s", 0) + self.item.seconds - time.time())

    @property
    def active(self) -> bool:
        return not self._answering.done()

    async def stop(self, reason: str = "client_cancelled") -> None:
        """Abort the answer if it is still running, and wait until `response.done` is sent."""
        self._cancelled_for = reason
        self._answering.cancel()
        await self.ended()

    async def ended(self) -> None:
        await asyncio.wait([self._closing])

    async def _answer(self) -> dict[str, Any]:
        """Returns the status details."""
        output, connection = self._settings.audio.output, self._connection
        confirmation.set(self._released)
        try:
            encoder = Encoder(connection.service.info.sample_rate, output.format.name, output.speed)
            self.item.characters_per_second *= output.speed
            await self._prompt.wait_for_transcripts()
            self._time_listener()
            asked = time.time()
            async with aclosing(self._prompt.stream()) as events:
                async for event in events:
                    if isinstance(event, Started):
                        await self._begin(event)
                    elif isinstance(event, TextDelta):
                        await self._send_text(event)
                    elif isinstance(event, AudioDelta):
                        await self._send_audio(encoder.push(event.samples), encoder)
            assert isinstance(event, Done)
            await self._send_audio(encoder.push(last=True), encoder)
        except Exception as error:
            return {"type": "failed", "error": describe(error, connection.request_id)}
        self._usage["output_tokens"] = event.completion_tokens
        self._timings["stages"] |= shifted(event.timings["stages"], asked - self._origin)
        if event.finish_reason == "length":
            return {"type": "incomplete", "reason": "max_output_tokens"}
        if self.item.seconds:
            self.item.characters_per_second = len(self._text) / self.item.seconds
        return {"type": "completed"}

    async def _begin(self, started: Started) -> None:
        # Meanwhile the stages run ahead as far as their credit goes, and the journal holds what they make.
        await self._released.wait()
        self._usage["input_tokens"] = started.prompt_tokens
        if self._recorded and self._options.input is None:
            await self._connection.announce_deleted(self._connection.conversation.remove(self._prompt.dropped))

    def _mark(self, name: str) -> None:
        self._timings.setdefault(name, time.time() - self._origin)

    def _time_listener(self) -> None:
        heard = self._prompt.items[-1].heard if self._prompt.items else None
        if heard and self._connection.service.info.reads_transcripts:
            self._timings["stages"] |= shifted(heard.result().stages, -self._origin)

    async def _send_text(self, event: TextDelta) -> None:
        self._usage["output_tokens"] += len(event.token_ids)
        if event.text:
            self._mark("first_text_s")
            self.item.parts[0] = self._text = self._text + event.text
            kind = "output_audio_transcript" if self._speaks else "output_text"
            await self._connection.send(f"response.{kind}.delta", **self._place, delta=event.text)

    async def _send_audio(self, data: bytes, encoder: Encoder) -> None:
        self.item.seconds = encoder.seconds
        for start in range(0, len(data), _MAX_DELTA_BYTES):  # Many clients refuse a message over 1 MiB.
            self._mark("first_audio_s")
            delta = b64(data[start : start + _MAX_DELTA_BYTES])
            await self._connection.send("response.output_audio.delta", **self._place, delta=delta)

    async def _close(self) -> None:
        await asyncio.wait([self._answering])
        self._mark("total_s")
        cancelled = {"type": "cancelled", "reason": self._cancelled_for}
        details = cancelled if self._answering.cancelled() else self._answering.result()
        connection, item, status = self._connection, self.item, details["type"]
        item.status = "completed" if status == "completed" else "incomplete"
        logger.info("request %s turn %s %s: %s", connection.request_id, self.id, status, summary(self._timings))
        if status == "failed":
            await connection.send("error", error=details["error"])
        if self._speaks:
            await connection.send("response.output_audio.done", **self._place)
            await connection.send("response.output_audio_transcript.done", **self._place, transcript=self._text)
        else:
            await connection.send("response.output_text.done", **self._place, text=self._text)
        await connection.send("response.content_part.done", **self._place, part=self._part())
        await connection.send("response.output_item.done", response_id=self.id, output_index=0, item=item.wire())
        if self._recorded:
            await connection.announce(item, "done")
        usage = {**self._usage, "total_tokens": sum(self._usage.values())}
        ending = {"output": [item.wire()], "usage": usage, "status_details": details}
        ending |= {"timings": self._timings} if self._settings.return_timings else {}
        await connection.send("response.done", response=self._wire(status) | ending)

    def _part(self) -> dict[str, str]:
        return {"type": "audio", "transcript": self._text} if self._speaks else {"type": "text", "text": self._text}

    def _wire(self, status: str) -> dict[str, Any]:
        return {
            "id": self.id,
            "object": "realtime.response",
            "status": status,
            "output": [],
            "conversation_id": self._connection.conversation.id if self._recorded else None,
            "output_modalities": ["audio" if self._speaks else "text"],
            "max_output_tokens": self._settings.max_output_tokens or "inf",
            "metadata": self._options.metadata,
        }
