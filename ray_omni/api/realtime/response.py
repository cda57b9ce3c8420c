"""One answer in a realtime session, from `response.created` to `response.done`."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any

from starlette.websockets import WebSocket, WebSocketDisconnect

from ray_omni.api.errors import describe
from ray_omni.api.realtime.conversation import Conversation, Item, new_id, use_transcripts, without_oldest
from ray_omni.api.realtime.schema import ResponseOptions, SessionSettings
from ray_omni.api.wire import b64, pick_voice
from ray_omni.media.encode import Encoder
from ray_omni.pipeline.control.service import Service
from ray_omni.pipeline.errors import ContextOverflow
from ray_omni.pipeline.protocol.events import AudioDelta, Done, Event, Started, TextDelta
from ray_omni.pipeline.protocol.request import Message, Request, Sampling

# Older turns are dropped to leave an answer this many tokens, or a quarter of a smaller context.
_ANSWER_TOKENS = 1024
_MAX_DELTA_BYTES = 48_000


@dataclass
class Connection:
    """What a session and its responses share."""

    socket: WebSocket
    service: Service
    conversation: Conversation

    @property
    def request_id(self) -> str:
        return self.socket.state.request_id

    async def send(self, type: str, **fields: Any) -> None:
        # If the client is gone, the session learns that from its next receive, and stops everything.
        with suppress(WebSocketDisconnect, RuntimeError):
            await self.socket.send_json({"type": type, "event_id": new_id("event"), **fields})

    async def announce(self, item: Item, step: str) -> None:
        previous = self.conversation.before(item)
        await self.send(f"conversation.item.{step}", item=item.wire(), previous_item_id=previous)

    async def announce_deleted(self, items: list[Item]) -> None:
        for item in items:
            await self.send("conversation.item.deleted", item_id=item.id)


class Response:
    def __init__(
        self, connection: Connection, settings: SessionSettings, options: ResponseOptions, prompt: list[Item]
    ) -> None:
        self.id = new_id("resp")
        self._connection, self._settings, self._options = connection, settings, options
        self._prompt = [item for item in prompt if any(item.parts)]
        self._speaks = "audio" in settings.output_modalities
        self._recorded = options.conversation == "auto"
        self.item = Item("assistant", [], [], status="in_progress")
        self._place = {"response_id": self.id, "item_id": self.item.id, "output_index": 0, "content_index": 0}
        self._usage = {"input_tokens": 0, "output_tokens": 0}
        self._text = ""
        self._cancelled_for = "client_cancelled"
        #: Set once the prompt's audio was heard, or never will be.
        self.begun = asyncio.Event()

    async def start(self, tasks: asyncio.TaskGroup) -> None:
        connection, item = self._connection, self.item
        await connection.send("response.created", response=self._wire("in_progress"))
        await connection.send("response.output_item.added", response_id=self.id, output_index=0, item=item.wire())
        if self._recorded:
            await connection.announce_deleted(connection.conversation.add(item))
            await connection.announce(item, "added")
        item.parts, item.kinds = [""], ["output_audio" if self._speaks else "output_text"]
        await connection.send("response.content_part.added", **self._place, part=self._part())
        # Two tasks, so that a cancel stops the stages at once and cannot cut the closing events short.
        self._answering = tasks.create_task(self._answer())
        self._closing = tasks.create_task(self._close())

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
        try:
            encoder = Encoder(connection.service.info.sample_rate, output.format.name, output.speed)
            self.item.characters_per_second *= output.speed
            async with aclosing(self._fitted_stream()) as events:
                async for event in events:
                    if isinstance(event, TextDelta):
                        await self._send_text(event)
                    elif isinstance(event, AudioDelta):
                        await self._send_audio(encoder.push(event.samples), encoder)
            assert isinstance(event, Done)
            await self._send_audio(encoder.push(last=True), encoder)
        except Exception as error:
            return {"type": "failed", "error": describe(error, connection.request_id)}
        self._usage["output_tokens"] = event.completion_tokens
        if event.finish_reason == "length":
            return {"type": "incomplete", "reason": "max_output_tokens"}
        if self.item.seconds:
            self.item.characters_per_second = len(self._text) / self.item.seconds
        return {"type": "completed"}

    async def _fitted_stream(self) -> AsyncGenerator[Event, None]:
        """Only the service can count a prompt's tokens, so ask with fewer turns until it fits."""
        connection, items = self._connection, self._prompt
        wanted = self._settings.max_output_tokens or _ANSWER_TOKENS
        while True:
            fewer = without_oldest(items) if self._settings.truncation == "auto" else items
            can_trim = len(fewer) < len(items)
            async with aclosing(connection.service.stream(self._request(items))) as events:
                try:
                    started = await anext(events)
                except ContextOverflow:
                    if not can_trim:
                        raise
                else:
                    assert isinstance(started, Started)
                    use_transcripts(items, started.transcripts)
                    room = started.room
                    if room is None or room >= min(wanted, (started.prompt_tokens + room) // 4) or not can_trim:
                        await self._begin(started, items)
                        async for event in events:
                            yield event
                        return
            items = fewer

    async def _begin(self, started: Started, kept: list[Item]) -> None:
        self._usage["input_tokens"] = started.prompt_tokens
        self.begun.set()
        if self._recorded and self._options.input is None:
            dropped = [item for item in self._prompt if item not in kept]
            await self._connection.announce_deleted(self._connection.conversation.remove(dropped))

    def _request(self, items: list[Item]) -> Request:
        settings = self._settings
        system = [Message("system", settings.instructions)] if settings.instructions else []
        return Request(
            system + [Message(item.role, tuple(item.parts)) for item in items],
            speak=self._speaks,
            voice=pick_voice(settings.audio.output.voice, self._connection.service.info) if self._speaks else None,
            seed=settings.seed,
            thinker=Sampling(max_tokens=settings.max_output_tokens, temperature=settings.temperature),
            request_id=self._connection.request_id,
        )

    async def _send_text(self, event: TextDelta) -> None:
        self._usage["output_tokens"] += len(event.token_ids)
        if event.text:
            self.item.parts[0] = self._text = self._text + event.text
            kind = "output_audio_transcript" if self._speaks else "output_text"
            await self._connection.send(f"response.{kind}.delta", **self._place, delta=event.text)

    async def _send_audio(self, data: bytes, encoder: Encoder) -> None:
        self.item.seconds = encoder.seconds
        for start in range(0, len(data), _MAX_DELTA_BYTES):  # Many clients refuse a message over 1 MiB.
            delta = b64(data[start : start + _MAX_DELTA_BYTES])
            await self._connection.send("response.output_audio.delta", **self._place, delta=delta)

    async def _close(self) -> None:
        await asyncio.wait([self._answering])
        self.begun.set()
        cancelled = {"type": "cancelled", "reason": self._cancelled_for}
        details = cancelled if self._answering.cancelled() else self._answering.result()
        connection, item, status = self._connection, self.item, details["type"]
        item.status = "completed" if status == "completed" else "incomplete"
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
