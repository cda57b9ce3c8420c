"""The application, and the routes that describe it."""

import time

from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response

from ray_omni.api import (
    chat,
    open_webui,
    openapi,
    playground,
    realtime,
    responses,
    speech,
    speech_stream,
    transcription,
    voices,
)
from ray_omni.api.abilities import check_model, served_routes
from ray_omni.api.access import Access, CrossOrigin, configured_key
from ray_omni.api.bodies import Bodies
from ray_omni.api.errors import describe
from ray_omni.api.gate import Gate
from ray_omni.api.intake import Intake
from ray_omni.common.errors import BadRequest, Unavailable
from ray_omni.config import Config
from ray_omni.media.smart_turn import TurnModel
from ray_omni.pipeline.control.call_store import CallStore, MemoryCallStore
from ray_omni.pipeline.control.service import Service


def create_app(
    service: Service,
    config: Config,
    *,
    echo_request_id: bool = True,
    turn_model: TurnModel | None = None,
    call_store: CallStore | None = None,
) -> FastAPI:
    """Turn `echo_request_id` off behind Ray Serve's proxy, which adds that header itself."""
    app = FastAPI(openapi_url=None)  # Routes parse their own bodies, so FastAPI's description would be empty.
    access = Access(configured_key(), config.allow_anonymous, config.allowed_origins)
    # Each middleware goes outside those before it.
    bodies = Bodies(service.admission.uploads, config.flow, config.limits.max_body_bytes)
    app.add_middleware(Intake, admission=service.admission, bodies=bodies)
    app.add_middleware(Gate, access=access, echo_request_id=echo_request_id)
    # This goes outside the gate, since a preflight carries no key and a page must be able to read a refusal.
    app.add_middleware(CrossOrigin, access=access)
    for module in (chat, responses, speech, speech_stream, transcription, voices, open_webui):
        app.include_router(module.routes(service, config))
    turn_model = turn_model or config.open_turn_model()
    app.include_router(realtime.routes(service, config, turn_model, call_store or MemoryCallStore()))
    app.include_router(openapi.routes(service))
    app.include_router(playground.routes())
    created = int(time.time())

    def card(name: str) -> dict[str, object]:
        info = service.info
        inputs = sorted(info.inputs)
        if info.abilities & {"chat", "speech"}:
            inputs.insert(0, "text")
        outputs = ["text"] if info.abilities & {"chat", "transcription"} else []
        if info.voices:
            outputs.append("audio")
        return {
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "ray-omni",
            "inputs": inputs,
            "outputs": outputs,
            "routes": served_routes(info),
            "max_model_len": info.context,
        }

    @app.exception_handler(HTTPException)
    async def no_such_route(http: Request, error: HTTPException) -> Response:
        fault = BadRequest(f"{http.method} {http.url.path[:100]}: {error.detail}")
        return JSONResponse({"error": describe(fault, http.state.request_id)}, error.status_code, error.headers)

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": list(map(card, service.info.names))})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        check_model(name, service.info)
        return JSONResponse(card(name if name in service.info.names else service.info.name))

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        service.admission.check_open()
        if missing := await service.missing_stages():
            message = f"No replica can serve: {', '.join(missing)}."
            error = {"message": message, "type": "server_error", "param": None, "code": Unavailable.code}
            return JSONResponse({"status": "unavailable", "missing": missing, "error": error}, 503)
        return JSONResponse({"status": "ok"})

    @app.get("/v1/status")
    async def status() -> Response:
        return JSONResponse(await service.status() | turn_model.status())

    return app
