"""One connection: its settings, its input buffer, and the client's events in order."""

import asyncio
from typing import Any

from fastapi import APIRouter, WebSocket, status

from ray_omni.api.errors import TooLarge, blaming, describe
from ray_omni.api.loader import Loader
from ray_omni.api.realtime import schema
from ray_omni.api.realtime.conversation import Conversation, Item, load_item, new_id
from ray_omni.api.realtime.response import Connection, Response
from ray_omni.api.wire import check_model, check_route, load_json, parse, pick_voice
from ray_omni.config import Config
from ray_omni.media.fetch import read_inline
from ray_omni.media.limits import Limits
from ray_omni.media.turns import Boundary, InputBuffer
from ray_omni.pipeline.control.admission import shutting_down
from ray_omni.pipeline.control.service import Service
from ray_omni.pipeline.errors import BadRequest, Overloaded
from ray_omni.pipeline.protocol.request import Audio

ClientEvent = dict[str, Any]


# Clients expect these two in the normal course of a conversation, and know them by their codes.
class NothingToCancel(BadRequest):
    code = "response_cancel_not_active"


class AlreadyAnswering(BadRequest):
    code = "conversation_already_has_active_response"


def routes(service: Service, config: Config) -> APIRouter:
    router = APIRouter()

    @router.websocket("/v1/realtime")
    async def realtime(socket: WebSocket) -> None:
        check_route("chat", service.info)
        check_model(socket.query_params.get("model"), service.info)
        await socket.accept("realtime" if "realtime" in socket.scope.get("subprotocols", ()) else None)
        await _Session(Connection(socket, service, Conversation(config.limits)), config.limits).run()

    return router


class _Closed(Exception):
    """Leaves the session's task group, which cancels all that is in it."""


class _Session:
    def __init__(self, connection: Connection, limits: Limits) -> None:
        self._connection, self._limits = connection, limits
        self._info, self._conversation = connection.service.info, connection.conversation
        audio = {"input": {"turn_detection": {}}, "output": {"voice": next(iter(self._info.voices), None)}}
        modalities = ["audio" if self._info.voices else "text"]
        self._settings = parse(schema.SessionSettings, {"audio": audio, "output_modalities": modalities})
        self._id = new_id("sess")
        self._buffer = InputBuffer("pcm", limits.max_audio_seconds)
        self._next_item_id = new_id("item")
        self._response: Response | None = None
        self._tasks = asyncio.TaskGroup()
        self._transcribing = asyncio.Lock()
        self._untranscribed = 0
        self._handlers = {
            "session.update": self._update,
            "input_audio_buffer.append": self._append,
            "input_audio_buffer.commit": self._commit,
            "input_audio_buffer.clear": self._clear,
            "conversation.item.create": self._create_item,
            "conversation.item.retrieve": self._retrieve,
            "conversation.item.truncate": self._truncate,
            "conversation.item.delete": self._delete,
            "response.create": self._create_response,
            "response.cancel": self._cancel,
        }

    async def run(self) -> None:
        await self._send_settings("session.created")
        try:
            async with self._tasks:
                self._tasks.create_task(self._end_with_server())
                while (message := await self._connection.socket.receive())["type"] == "websocket.receive":
                    await self._handle(message.get("bytes") or (message.get("text") or "").encode())
                raise _Closed
        except* _Closed:
            pass

    async def _end_with_server(self) -> None:
        connection = self._connection
        await connection.service.admission.closed.wait()
        if self._response:
            await self._response.ended()
        await connection.send("error", error=describe(shutting_down(), connection.request_id))
        await connection.socket.close(status.WS_1012_SERVICE_RESTART)
        raise _Closed

    async def _handle(self, data: bytes) -> None:
        event_id = None
        try:
            if len(data) > self._limits.max_body_bytes:
                raise TooLarge(f"The event is over {self._limits.max_body_bytes:,} bytes (limits.max_body_bytes).")
            event = load_json(data)
            if not isinstance(event, dict):
                raise BadRequest("An event must be a JSON object.")
            event_id = event["event_id"] if isinstance(event.get("event_id"), str) else None
            if (handler := self._handlers.get(str(event.get("type")))) is None:
                raise BadRequest(f"type must be one of: {', '.join(self._handlers)}.", "type")
            await handler(event)
        except Exception as error:
            await self._connection.send(
                "error", error=describe(error, self._connection.request_id) | {"event_id": event_id}
            )

    def _changed(self, changes: dict[str, Any], root: str) -> schema.SessionSettings:
        settings = parse(schema.SessionSettings, self._settings.changed_by(changes), root)
        check_model(settings.model, self._info)
        voice = pick_voice(settings.audio.output.voice, self._info)
        if voice and voice.lower() not in map(str.lower, self._info.voices):
            with blaming(f"{root}.audio.output.voice"):
                raise BadRequest(f"The voices are: {', '.join(self._info.voices) or 'none'}.")
        return settings

    async def _send_settings(self, type: str) -> None:
        await self._connection.send(
            type, session=self._settings.model_dump() | {"id": self._id, "model": self._info.name}
        )

    async def _update(self, event: ClientEvent) -> None:
        self._settings = self._changed(parse(schema.UpdateSession, event).session, "session")
        if (format := self._settings.audio.input.format.name) != self._buffer.format:
            self._buffer = InputBuffer(format, self._limits.max_audio_seconds, self._buffer.end)
        await self._send_settings("session.updated")

    async def _append(self, event: ClientEvent) -> None:
        encoded = parse(schema.Append, event).audio
        detection = self._settings.audio.input.turn_detection
        self._loader().count("audio", "audio")
        with blaming("audio"):
            rules = detection.rules if detection else None
            boundaries = await asyncio.to_thread(lambda: self._buffer.append(read_inline(encoded), rules))
        for boundary in boundaries:
            assert detection
            await self._cross(boundary, detection)

    async def _cross(self, boundary: Boundary, detection: schema.TurnDetection) -> None:
        at, item_id = round(boundary.seconds * 1000), self._next_item_id
        if boundary.audio is None:
            await self._connection.send("input_audio_buffer.speech_started", audio_start_ms=at, item_id=item_id)
        else:
            await self._connection.send("input_audio_buffer.speech_stopped", audio_end_ms=at, item_id=item_id)
        if self._response and detection.interrupt_response:
            await self._response.stop("turn_detected")
        if boundary.audio:
            await self._end_turn(boundary.audio, respond=detection.create_response)

    async def _commit(self, event: ClientEvent) -> None:
        if (audio := self._buffer.take()) is None:
            raise BadRequest("The input audio buffer is empty.")
        await self._end_turn(audio, respond=False)

    async def _clear(self, event: ClientEvent) -> None:
        self._buffer.take()
        await self._connection.send("input_audio_buffer.cleared")

    async def _end_turn(self, audio: Audio, respond: bool) -> None:
        item = Item("user", [audio], ["input_audio"], self._next_item_id)
        self._next_item_id = new_id("item")
        previous = self._conversation.items[-1].id if self._conversation.items else None
        await self._connection.send("input_audio_buffer.committed", item_id=item.id, previous_item_id=previous)
        await self._add(item)
        if respond and not (self._response and self._response.active):
            await self._create_response({})
        if transcription := self._settings.audio.input.transcription:
            if self._untranscribed >= self._limits.max_items:
                raise Overloaded("Turns arrive faster than they are transcribed. This one gets no transcript.")
            self._untranscribed += 1
            self._tasks.create_task(self._transcribe(item, audio, transcription.language or None))

    async def _transcribe(self, item: Item, audio: Audio, language: str | None) -> None:
        prefix, place = (
            "conversation.item.input_audio_transcription",
            {"item_id": item.id, "content_index": 0},
        )
        async with self._transcribing:
            self._untranscribed -= 1
            if self._response:  # The answer goes first, and the listener stage may do this work anyway.
                await self._response.begun.wait()
            try:
                text = item.parts[0]
                if language or not isinstance(text, str):
                    text = await self._connection.service.transcribe(audio, language)
            except Exception as error:
                await self._connection.send(
                    f"{prefix}.failed", **place, error=describe(error, self._connection.request_id)
                )
                return
            item.transcripts[0] = text
            usage = {"type": "duration", "seconds": audio.seconds}
            await self._connection.send(f"{prefix}.delta", **place, delta=text)
            await self._connection.send(f"{prefix}.completed", **place, transcript=text, usage=usage)

    def _loader(self) -> Loader:
        return Loader(self._connection.service, self._limits)

    async def _add(self, item: Item, after: str | None = None) -> None:
        await self._connection.announce_deleted(self._conversation.add(item, after))
        await self._connection.announce(item, "added")
        await self._connection.announce(item, "done")

    async def _create_item(self, event: ClientEvent) -> None:
        body = parse(schema.CreateItem, event)
        item = await load_item(body.item, "item", self._loader(), self._buffer.format, self._limits)
        await self._add(item, body.previous_item_id)

    async def _retrieve(self, event: ClientEvent) -> None:
        item = self._conversation.find(parse(schema.ItemReference, event).item_id)
        await self._connection.send("conversation.item.retrieved", item=item.wire())

    async def _settled(self, item_id: str) -> Item:
        """The item, once nothing is being added to it."""
        item = self._conversation.find(item_id)
        if self._response and self._response.item is item:
            await self._response.stop()
        return item

    async def _truncate(self, event: ClientEvent) -> None:
        body = parse(schema.Truncate, event)
        (await self._settled(body.item_id)).truncate(body.audio_end_ms / 1000)
        await self._connection.send("conversation.item.truncated", **body.model_dump())

    async def _delete(self, event: ClientEvent) -> None:
        item = await self._settled(parse(schema.ItemReference, event).item_id)
        await self._connection.announce_deleted(self._conversation.remove([item]))

    async def _create_response(self, event: ClientEvent) -> None:
        options = parse(schema.CreateResponse, event).response
        settings = self._changed(options.model_extra or {}, "response")
        if self._response:
            if self._response.active:
                raise AlreadyAnswering("A response is in progress. Wait for response.done, or cancel it.")
            await self._response.stop()
        prompt = list(self._conversation.items) if options.input is None else []
        loader = self._loader()
        for index, entry in enumerate(options.input or ()):
            param = f"response.input[{index}]"
            if entry.get("type") == "item_reference":
                item = self._conversation.find(str(entry.get("id")), f"{param}.id")
                if item in prompt:  # A reference is small, but what it names is not.
                    raise BadRequest(f"{param} names an item for the second time.", param)
                prompt.append(item)
            else:
                new = parse(schema.NewItem, entry, param)
                prompt.append(await load_item(new, param, loader, self._buffer.format, self._limits))
        self._response = Response(self._connection, settings, options, prompt)
        await self._response.start(self._tasks)

    async def _cancel(self, event: ClientEvent) -> None:
        wanted = parse(schema.Cancel, event).response_id
        if not (self._response and self._response.active and wanted in (None, self._response.id)):
            raise NothingToCancel("That response is not in progress.")
        await self._response.stop()
