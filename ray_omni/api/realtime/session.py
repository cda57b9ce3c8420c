"""One connection: its settings, and the client's events in order."""

from collections.abc import Sequence
from typing import Any

from fastapi import APIRouter, WebSocket, status

from ray_omni.api.abilities import check_model, check_route
from ray_omni.api.errors import describe
from ray_omni.api.loader import Loader
from ray_omni.api.realtime import errors, schema
from ray_omni.api.realtime.connection import Connection
from ray_omni.api.realtime.conversation import Conversation
from ray_omni.api.realtime.items import CallItem, Item, ResultItem, load_message, new_id
from ray_omni.api.realtime.prompt import FittedPrompt
from ray_omni.api.realtime.reading import VerbatimPrompt, asks_for_reading
from ray_omni.api.realtime.response import Response
from ray_omni.api.realtime.turn_taking import TurnTaking
from ray_omni.common.blame import blaming
from ray_omni.common.errors import BadRequest, TooLarge
from ray_omni.config import Config
from ray_omni.media.smart_turn import TurnModel
from ray_omni.pipeline.control.admission import shutting_down
from ray_omni.pipeline.control.model_info import ModelInfo
from ray_omni.pipeline.control.service import Service
from ray_omni.pipeline.protocol.request import Request
from ray_omni.pipeline.protocol.tools import ToolCall
from ray_omni.schemas.body import load_json, parse
from ray_omni.schemas.tools import WireChoice, tool_fields

ClientEvent = dict[str, Any]


def routes(service: Service, config: Config, turn_model: TurnModel) -> APIRouter:
    router = APIRouter()

    @router.websocket("/v1/realtime")
    async def realtime(socket: WebSocket) -> None:
        info = service.info
        answers = "chat" in info.abilities and socket.query_params.get("intent") != "transcription"
        check_route("chat" if answers else "transcription", info)
        check_model(socket.query_params.get("model"), info)
        await socket.accept("realtime" if "realtime" in socket.scope.get("subprotocols", ()) else None)
        session = {
            "type": "realtime" if answers else "transcription",
            "audio": {"input": {"turn_detection": {}}, "output": {"voice": next(iter(info.voice_names()), None)}},
            "output_modalities": ["audio" if info.voices else "text"],
        }
        settings = _checked(session, "", info)
        connection = Connection(socket, service, config.limits, settings, Conversation(config.limits))
        await _Session(connection, turn_model).run()

    return router


def _checked(values: dict[str, Any], root: str, info: ModelInfo) -> schema.SessionSettings:
    """Parse a session's settings, and check them against the model. `root` is where they are in the event."""
    settings = parse(schema.SessionSettings, values, root)
    check_model(settings.model, info)
    check_route("chat" if settings.answers else "transcription", info)
    # Clients may set `tool_choice` before the tools, so it is checked against them only when a response is made.
    _check_tools(settings, "auto", root)
    if voice := info.unaliased(settings.audio.output.voice):
        with blaming(f"{root}.audio.output.voice"):
            info.voice(voice)
    if hints := settings.audio.input.transcription:
        with blaming(f"{root}.audio.input.transcription.prompt"):
            info.check_transcription_prompt(hints.context)
    if not (settings.answers or settings.audio.input.transcription):
        # A session that makes no answers always transcribes.
        return parse(schema.SessionSettings, settings.changed_by({"audio": {"input": {"transcription": {}}}}))
    return settings


def _check_tools(settings: schema.SessionSettings, choice: WireChoice, root: str) -> None:
    try:
        Request(say="Any request checks its tools.", **tool_fields(settings.tools, choice, None))
    except BadRequest as error:
        raise BadRequest(f"{root}.{error}", f"{root}.{error.param}") from None


class _Closed(Exception):
    """Leaves the session's task group, which cancels all that is in it."""


class _Session:
    def __init__(self, connection: Connection, turn_model: TurnModel) -> None:
        self._connection = connection
        self._limits = connection.limits
        self._info = connection.service.info
        self._conversation = connection.conversation
        self._id = new_id("sess")
        self._turns = TurnTaking(connection, turn_model)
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

    async def run(self) -> None:
        await self._send_settings("session.created")
        try:
            async with self._connection.tasks as tasks:
                tasks.create_task(self._end_with_server())
                while (message := await self._connection.socket.receive())["type"] == "websocket.receive":
                    await self._handle(message.get("bytes") or (message.get("text") or "").encode())
                raise _Closed
        except* _Closed:
            pass

    async def _end_with_server(self) -> None:
        connection = self._connection
        await connection.service.admission.closed.wait()
        if self._turns.response:
            await self._turns.response.ended()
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
        return _checked(self._connection.settings.changed_by(changes), root, self._info)

    async def _send_settings(self, type: str) -> None:
        session = self._connection.settings.wire() | {"id": self._id, "model": self._info.name}
        await self._connection.send(type, session=session)

    async def _update(self, event: ClientEvent) -> None:
        self._turns.use(self._changed(parse(schema.UpdateSession, event).session, "session"))
        await self._send_settings("session.updated")

    async def _append(self, event: ClientEvent) -> None:
        encoded = parse(schema.Append, event).audio
        self._loader().count("audio", "audio")
        with blaming("audio"):
            await self._turns.append(encoded)

    async def _commit(self, event: ClientEvent) -> None:
        await self._turns.commit()

    async def _clear(self, event: ClientEvent) -> None:
        self._turns.clear()
        await self._connection.send("input_audio_buffer.cleared")

    def _loader(self) -> Loader:
        return Loader(self._connection.service, self._limits)

    async def _load(self, given: dict[str, Any], param: str, loader: Loader, earlier: Sequence[Item] = ()) -> Item:
        """A result's call is in the conversation, or among the `earlier` items of a response's own input."""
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
            _check_tools(settings, settings.tool_choice, "response")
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
