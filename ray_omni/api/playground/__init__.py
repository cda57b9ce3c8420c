"""GET /: the playground's page, and the scripts and styles in this folder."""

from importlib.resources import files
from pathlib import PurePath

from fastapi import APIRouter
from starlette.exceptions import HTTPException
from starlette.responses import HTMLResponse, Response

_TYPES = {".js": "text/javascript", ".css": "text/css"}
# After an upgrade, a browser must not mix old scripts with new ones.
_HEADERS = {"Cache-Control": "no-cache"}
_POLICY = {"Content-Security-Policy": "default-src 'self'; img-src blob: data:; media-src blob:"}


def routes() -> APIRouter:
    router = APIRouter()
    folder = files(__name__)
    page = folder.joinpath("index.html").read_bytes()
    assets = {file.name: file.read_bytes() for file in folder.iterdir() if PurePath(file.name).suffix in _TYPES}

    @router.get("/")
    async def playground() -> Response:
        return HTMLResponse(page, headers=_HEADERS | _POLICY)

    @router.get("/playground/{name}")
    async def asset(name: str) -> Response:
        if name not in assets:
            raise HTTPException(404)
        return Response(assets[name], headers=_HEADERS, media_type=_TYPES[PurePath(name).suffix])

    return router
