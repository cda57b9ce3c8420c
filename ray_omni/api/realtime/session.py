"""One realtime call on one connection. It keeps the call's settings, and handles the client's events in order."""

import asyncio
from collections.abc import Sequence
from typing import Any, NamedTuple

from fastapi import status

from ray_omni.api.errors import describe
from ray_omni.api.idle import IdleWatch
from ray_omni.api.loader import Loader
from ray_omni.api.realtime import errors, schema
from ray_omni.api.realtime.backup import Backup
from ray_omni.api.realtime.connection import Connection
from ray_omni.api.realtime.conversation import Conversation
from ray_omni.api.realtime.items import CallItem, Item, ResultItem, load_message, new_id
from ray_omni.api.realtime.line import Line, MicrophoneSound
from ray_omni.api.realtime.prompt import FittedPrompt
from ray_omni.api.realtime.reading import VerbatimPrompt, asks_for_reading
from ray_omni.api.realtime.response import Response
from ray_omni.api.realtime.saved import CallState, saved_items
from ray_omni.api.realtime.settings import check_tools, checked_settings
from ray_omni.api.realtime.turn_taking import TurnTaking
from ray_omni.common.blame import blaming
from ray_omni.common.errors import BadRequest, OmniError, TooLarge
from ray_omni.config import Config
from ray_omni.media.fetch import read_inline
from ray_omni.media.smart_turn import TurnModel
from ray_omni.media.voice_batch import VoiceBatch
from ray_omni.pipeline.control.admission import shutting_down
from ray_omni.pipeline.control.calls import CallPlace
from ray_omni.pipeline.control.priority import in_call
from ray_omni.pipeline.control.service import Service
from ray_omni.pipeline.protocol.tools import ToolCall
from ray_omni.schemas.body import load_json, parse

ClientEvent = dict[str, Any]

#: More base64 than this is decoded on a thread.
_LONG_BASE64 = 2**18


class Switchboard(NamedTuple):
    """What all the calls of an ingress share."""

    service: Service
    config: Config
    turn_model: TurnModel
    voice_batch: VoiceBatch


class _Closed(Exception):
    """Leaves the session's task group, which cancels all that is in it."""


class Session:
    def __init__(
        self,
        switchboard: Switchboard,
        line: Line,
        request_id: str,
        place: CallPlace,
        state: CallState,
        backup: Backup | None,
        formats: dict[str, Any] | None = None,
    ) -> None:
        """`formats` are settings that the line needs, and that the client cannot change."""
        service = switchboard.service
        self._limits = switchboard.config.limits
        self._info = service.info
        self._id = state.session_id
        self._fixed = state.fixed
        self._formats = formats or {}
        self._idle = IdleWatch(switchboard.config.flow.idle_timeout_s)
        items = [item.restore() for item in state.items]
        self._conversation = Conversation(state.conversation_id, items, self._limits, service.admission.calls)
        settings = checked_settings(state.settings, "session", self._info)
        self._connection = Connection(line, request_id, service, self._limits, settings, self._conversation, backup)
        self._turns = TurnTaking(self._connection, switchboard.turn_model, switchboard.voice_batch)
        place.held_bytes = lambda: self._turns.buffer.size + self._conversation.size
        #: The settings with which the call begins.
        self._first_settings = settings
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
            "output_audio_buffer.clear": self._clear_output,
        }

    def start_with(self, changes: dict[str, Any]) -> None:
        """Change the settings before `run`."""
        self._first_settings = self._changed(changes, "session")

    async def run(self) -> None:
        connection = self._connection
        in_call.set(True)
        try:
            async with connection.tasks as tasks:
                self._turns.use(self._first_settings)
                await self._greet()
                tasks.create_task(self._end_with_server())
                tasks.create_task(self._end_when_idle())
                while (message := await connection.line.receive()) is not None:
                    self._idle.touch()
                    await self._handle(message)
                    del message  # It may be megabytes, and the next may be long in coming.
                raise _Closed
        except* _Closed:
            pass
        finally:
            await self._let_go()

    async def _greet(self) -> None:
        extras = {}
        if backup := self._connection.backup:
            backup.snapshot = self._snapshot
            await backup.save(patience_s=None)
            self._connection.tasks.create_task(self._end_when_superseded(backup))
            extras["resume"] = backup.wire([item.id for item in self._conversation.items])
        await self._send_settings("session.created", **extras)

    def _snapshot(self) -> CallState:
        settings = self._connection.settings.model_dump()
        items = saved_items(self._conversation.items)
        return CallState(settings, self._fixed, items, self._id, self._conversation.id)

    async def _let_go(self) -> None:
        """Free the call's sound now. The session's objects refer to each other, so they may linger for long."""
        connection = self._connection
        self._turns.buffer.clear()
        if connection.backup and connection.backup.snapshot:
            await connection.backup.end(connection.line.has_hung_up)
        for item in self._conversation.items:
            item.parts = []

    async def _end_with_server(self) -> None:
        await self._connection.service.admission.closed.wait()
        if self._turns.response:
            await self._turns.response.ended()
        await self._end(shutting_down(), status.WS_1012_SERVICE_RESTART)

    async def _end_when_idle(self) -> None:
        await self._end(await self._idle.expired(), status.WS_1001_GOING_AWAY)

    async def _end_when_superseded(self, backup: Backup) -> None:
        await backup.renew_until_superseded()
        await self._end(errors.Superseded("The call was resumed on another connection."), status.WS_1001_GOING_AWAY)

    async def _end(self, reason: OmniError, code: int) -> None:
        connection = self._connection
        await connection.send("error", error=describe(reason, connection.request_id))
        await connection.line.close(code)
        raise _Closed

    async def _handle(self, message: bytes | MicrophoneSound) -> None:
        event_id = None
        try:
            if isinstance(message, MicrophoneSound):
                await self._hear(message.data)
                return
            if len(message) > self._limits.max_body_bytes:
                raise TooLarge(f"The event is over {self._limits.max_body_bytes:,} bytes (limits.max_body_bytes).")
            event = load_json(message)
            if not isinstance(event, dict):
                raise BadRequest("An event must be a JSON object.")
            event_id = event["event_id"] if isinstance(event.get("event_id"), str) else None
            handler = self._handlers.get(str(event.get("type")))
            if handler is None:
                raise BadRequest(f"type must be one of: {', '.join(self._handlers)}.", "type")
            if handler not in (self._append, self._retrieve):
                self._turns.drop_draft()  # Any other event may change what the answer should be.
            await handler(event)
        except Exception as error:
            details = describe(error, self._connection.request_id)
            await self._connection.send("error", error=details | {"event_id": event_id})

    def _changed(self, changes: dict[str, Any], root: str) -> schema.SessionSettings:
        """The settings with these changes, but for any to what the client secret or the line has fixed."""
        values = self._connection.settings.changed_by(changes, self._fixed, self._formats)
        return checked_settings(values, root, self._info)

    async def _send_settings(self, type: str, **extras: Any) -> None:
        session = self._connection.settings.wire() | {"id": self._id, "model": self._info.name}
        await self._connection.send(type, session=session, **extras)

    async def _update(self, event: ClientEvent) -> None:
        self._turns.use(self._changed(parse(schema.UpdateSession, event).session, "session"))
        await self._send_settings("session.updated")

    async def _append(self, event: ClientEvent) -> None:
        encoded = parse(schema.Append, event).audio
        with blaming("audio"):
            is_long = len(encoded) > _LONG_BASE64
            sound = await asyncio.to_thread(read_inline, encoded) if is_long else read_inline(encoded)
        await self._hear(sound)

    async def _hear(self, sound: bytes) -> None:
        if "audio" not in self._info.inputs:
            self._loader().count("audio", "audio")  # This raises the usual refusal.
        with blaming("audio"):
            await self._turns.append(sound)

    async def _commit(self, event: ClientEvent) -> None:
        await self._turns.commit()

    async def _clear(self, event: ClientEvent) -> None:
        self._turns.clear()
        await self._connection.send("input_audio_buffer.cleared")

    def _loader(self) -> Loader:
        return Loader(self._connection.service, self._limits)

    async def _load(self, given: dict[str, Any], param: str, loader: Loader, earlier: Sequence[Item] = ()) -> Item:
        """Make an item of what the client gave. A tool's result needs its call, in the conversation or in `earlier`."""
        head = parse(schema.NewItem, given, param)
        if head.type == "message":
            sound = self._connection.settings.audio.input.format
            item = await load_message(parse(schema.NewMessage, given, param), param, loader, sound, self._limits)
        elif head.type == "function_call":
            call = parse(schema.NewCall, given, param)
            item = CallItem.of(ToolCall(call.call_id or new_id("call"), call.name, call.arguments))
        else:
            result = parse(schema.NewResult, given, param)
            asked = self._conversation.find_call(result.call_id, f"{param}.call_id", earlier)
            item = ResultItem.of(asked, result.output)
        item.id = head.id or item.id
        return item

    async def _create_item(self, event: ClientEvent) -> None:
        body = parse(schema.CreateItem, event)
        item = await self._load(body.item, "item", self._loader())
        await self._connection.add(item, body.previous_item_id)
        self._turns.transcribe(item)

    async def _retrieve(self, event: ClientEvent) -> None:
        item = self._conversation.find(parse(schema.ItemReference, event).item_id, refusal=errors.NothingToRetrieve)
        await self._connection.send("conversation.item.retrieved", item=item.wire())

    async def _settled(self, item_id: str, refusal: type[BadRequest]) -> Item:
        """Find an item, and stop any response that is still adding to it."""
        item = self._conversation.find(item_id, refusal=refusal)
        response = self._turns.response
        if response and item in response.items:
            await response.stop()
        return item

    async def _truncate(self, event: ClientEvent) -> None:
        body = parse(schema.Truncate, event)
        item = await self._settled(body.item_id, errors.NothingToTruncate)
        item.truncate(body.audio_end_ms / 1000)
        await self._connection.send("conversation.item.truncated", **body.model_dump())

    async def _delete(self, event: ClientEvent) -> None:
        item = await self._settled(parse(schema.ItemReference, event).item_id, errors.NothingToDelete)
        await self._connection.announce_deleted(self._conversation.remove([item]))

    async def _create_response(self, event: ClientEvent) -> None:
        options = parse(schema.CreateResponse, event).response
        settings = self._changed(options.model_extra or {}, "response")
        if not settings.answers:
            raise BadRequest("A transcription session makes no responses.", "type")
        if self._turns.is_answering:
            raise errors.AlreadyAnswering("A response is in progress. Wait for response.done, or cancel it.")
        if self._turns.response:
            await self._turns.response.ended()  # Its calls are settled only as it closes.
        items = self._conversation.items if options.input is None else await self._load_input(options.input)
        if options.input is not None and asks_for_reading(settings, items):
            prompt: FittedPrompt = VerbatimPrompt(self._connection, settings, items)
        else:
            check_tools(settings, settings.tool_choice, "response")
            prompt = FittedPrompt(self._connection, settings, items)
        await self._turns.respond(Response(self._connection, settings, options, prompt))

    async def _load_input(self, entries: Sequence[dict[str, Any]]) -> list[Item]:
        items: list[Item] = []
        loader = self._loader()
        for index, entry in enumerate(entries):
            param = f"response.input[{index}]"
            if entry.get("type") == "item_reference":
                item = self._conversation.find(str(entry.get("id")), f"{param}.id")
                if item in items:  # A reference is small, but what it names is not.
                    raise BadRequest(f"{param} names an item for the second time.", param)
            else:
                item = await self._load(entry, param, loader, items)
            items.append(item)
        return items

    async def _cancel(self, event: ClientEvent) -> None:
        wanted = parse(schema.Cancel, event).response_id
        response = self._turns.response
        if not (response and response.active and wanted in (None, response.id)):
            # LiveKit recognises this message by its first two words.
            raise errors.NothingToCancel("Cancellation failed: that response is not in progress.")
        await response.stop()

    async def _clear_output(self, event: ClientEvent) -> None:
        """Sound is sent as it is made, so all that the server can clear is what it has yet to make."""
        if response := self._turns.response:
            await response.stop()
        await self._connection.send("output_audio_buffer.cleared", response_id=response.id if response else "")
