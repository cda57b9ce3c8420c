"""The routes by which a call begins."""

import asyncio
from contextlib import ExitStack
from importlib.util import find_spec
from typing import Any

from fastapi import APIRouter, Request, WebSocket, status
from starlette.responses import JSONResponse, Response

from ray_omni.api.errors import describe
from ray_omni.api.realtime.capacity import measured_call_limit
from ray_omni.api.realtime.credentials import Credentials
from ray_omni.api.realtime.items import new_id
from ray_omni.api.realtime.line import SocketLine
from ray_omni.api.realtime.schema import SecretBody
from ray_omni.api.realtime.session import Session, Switchboard
from ray_omni.common.errors import BadRequest, NotFound, Overloaded, Unsupported
from ray_omni.config import Config
from ray_omni.media.smart_turn import TurnModel
from ray_omni.media.voice_batch import VoiceBatch
from ray_omni.pipeline.control.call_store import CallStore
from ray_omni.pipeline.control.service import Service
from ray_omni.schemas.body import load_json, parse

#: A WebRTC call takes the place of this many, since it also costs Opus and encryption both ways.
_WEBRTC_WEIGHT = 12
#: The server encodes a WebRTC call's sound itself, whatever formats the client asks for.
_PCM = {"format": {"type": "audio/pcm", "rate": 24_000}}
_WEBRTC_FORMATS = {"audio": {"input": _PCM, "output": _PCM}}


def routes(service: Service, config: Config, turn_model: TurnModel, store: CallStore) -> APIRouter:
    router = APIRouter(prefix="/v1/realtime")
    calls = service.admission.calls
    if service.info.abilities & {"chat", "transcription"}:
        calls.limit = config.flow.max_calls or measured_call_limit()
    switchboard = Switchboard(service, config, turn_model, VoiceBatch())
    credentials = Credentials(store, service.info, config.flow.resume_timeout_s)
    #: The event loop holds tasks only weakly.
    webrtc_calls: set[asyncio.Task[None]] = set()

    @router.websocket("")
    async def call_by_websocket(socket: WebSocket) -> None:
        line = SocketLine(socket)
        with ExitStack() as held:
            try:
                # The place comes first, since resuming takes the call from any connection that still has it.
                place = held.enter_context(calls.admit())
                state, backup = await credentials.open_call(socket)
                session = Session(switchboard, line, socket.state.request_id, place, state, backup)
            except (Overloaded, NotFound) as refusal:
                if "origin" not in socket.headers:
                    raise
                await _refuse_page(line, refusal, socket.state.request_id)
                return
            await line.accept()
            await session.run()

    @router.post("/client_secrets")
    async def client_secret(http: Request) -> Response:
        body = parse(SecretBody, load_json(await http.body() or b"{}"))
        return JSONResponse(await credentials.make_secret(body), headers={"Cache-Control": "no-store"})

    @router.post("/calls")
    async def call_by_webrtc(http: Request) -> Response:
        service.admission.check_open()
        with ExitStack() as held:
            place = held.enter_context(calls.admit(_WEBRTC_WEIGHT))
            state, backup = await credentials.open_call(http)
            if not find_spec("aiortc"):
                raise Unsupported('WebRTC needs the "webrtc" extra on the server: pip install "ray-omni[webrtc]".')
            # The import is late because the extra is optional.
            from ray_omni.api.realtime.webrtc import RtcLine

            offer, changes = await _read_offer(http)
            line = RtcLine(config.webrtc)
            held.callback(line.end)
            session = Session(switchboard, line, http.state.request_id, place, state, backup, _WEBRTC_FORMATS)
            session.start_with(changes)
            answer = await line.answer(offer, arrived_at=(http.scope.get("server") or [""])[0])
            call = held.pop_all()

        async def hold_call() -> None:
            with call:
                if await line.opened():
                    await session.run()

        task = asyncio.create_task(hold_call())
        webrtc_calls.add(task)
        task.add_done_callback(webrtc_calls.discard)
        return Response(answer, 201, {"Location": f"/v1/realtime/calls/{new_id('rtc')}"}, "application/sdp")

    return router


async def _refuse_page(line: SocketLine, refusal: Exception, request_id: str) -> None:
    """A browser does not tell a page why a handshake failed, so the page is told in an event."""
    await line.accept()
    await line.send({"type": "error", "event_id": new_id("event"), "error": describe(refusal, request_id)})
    is_temporary = isinstance(refusal, Overloaded)
    await line.close(status.WS_1013_TRY_AGAIN_LATER if is_temporary else status.WS_1008_POLICY_VIOLATION)


async def _read_offer(http: Request) -> tuple[bytes, dict[str, Any]]:
    """The SDP offer, and the settings that came with it. A form can have both, each as a field or as a file."""
    if not http.headers.get("content-type", "").startswith("multipart/form-data"):
        return await http.body(), {}
    async with http.form(max_files=2) as form:
        fields = {
            name: value.encode() if isinstance(value, str) else await value.read() for name, value in form.items()
        }
    changes = load_json(fields.get("session") or b"{}")
    if not isinstance(changes, dict):
        raise BadRequest("session must be a JSON object.", "session")
    return fields.get("sdp", b""), changes
