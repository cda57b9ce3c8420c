"""The lists of speech models and voices, as Open WebUI reads them."""

from collections.abc import Iterable

from fastapi import APIRouter
from starlette.responses import JSONResponse, Response

from ray_omni.api import speech
from ray_omni.config import Config
from ray_omni.pipeline.control.service import Service

#: It wants objects where `/v1/audio/voices` has strings, and nothing else tells its requests from others.
_BASE = "/open-webui"


def routes(service: Service, config: Config) -> APIRouter:
    router = APIRouter()

    @router.get("/v1/audio/models")
    @router.get(f"{_BASE}/v1/audio/models")
    async def models() -> Response:
        return _listing("models", service.info.names if "speech" in service.info.abilities else ())

    @router.get(f"{_BASE}/v1/audio/voices")
    async def voices() -> Response:
        return _listing("voices", service.info.voice_names())

    router.include_router(speech.routes(service, config), prefix=_BASE)
    return router


def _listing(key: str, names: Iterable[str]) -> Response:
    return JSONResponse({key: [{"id": name, "name": name} for name in names]})
