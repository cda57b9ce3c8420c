"""The application, and the routes that describe it."""

import time

from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response

from ray_omni.api import chat, open_webui, playground, realtime, responses, speech, speech_stream, transcription
from ray_omni.api.access import Access, CrossOrigin, configured_key
from ray_omni.api.errors import describe
from ray_omni.api.gate import Gate
from ray_omni.api.wire import check_model, served_routes
from ray_omni.config import Config
from ray_omni.models.smart_turn import TurnModel
from ray_omni.pipeline.control.service import Service
from ray_omni.pipeline.errors import BadRequest, Unavailable


def create_app(
    service: Service, config: Config, *, echo_request_id: bool = True, turn_model: TurnModel | None = None
) -> FastAPI:
    """Turn `echo_request_id` off behind Ray Serve's proxy, which adds that header itself."""
    app = FastAPI(openapi_url=None)  # Its documentation pages load scripts from a CDN.
    access = Access(configured_key(), config.allow_anonymous, config.allowed_origins)
    app.add_middleware(
        Gate,
        admission=service.admission,
        access=access,
        max_body_bytes=config.limits.max_body_bytes,
        echo_request_id=echo_request_id,
    )
    # This goes outside the gate, since a preflight carries no key and a page must be able to read a refusal.
    app.add_middleware(CrossOrigin, access=access)
    for module in (chat, responses, speech, speech_stream, transcription, open_webui):
        app.include_router(module.routes(service, config))
    turn_model = turn_model or config.open_turn_model()
    app.include_router(realtime.routes(service, config, turn_model))
    app.include_router(playground.routes())
    created = int(time.time())

    def card(name: str) -> dict[str, object]:
        info = service.info
        takes_text, gives_text = info.abilities & {"chat", "speech"}, info.abilities & {"chat", "transcription"}
        extras = {
            "inputs": ["text"] * bool(takes_text) + sorted(info.inputs),
            "outputs": ["text"] * bool(gives_text) + ["audio"] * bool(info.voices),
            "routes": served_routes(info),
            "max_model_len": info.context,
        }
        return {"id": name, "object": "model", "created": created, "owned_by": "ray-omni", **extras}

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
