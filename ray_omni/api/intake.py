"""The inner middleware. It admits a request, reads its body within the limits, and aborts it if its client leaves."""

import asyncio
from collections import deque
from contextlib import nullcontext

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ray_omni.api.bodies import Bodies
from ray_omni.pipeline.control.admission import Admission, Ticket, current_ticket


class Intake:
    def __init__(self, app: ASGIApp, admission: Admission, bodies: Bodies) -> None:
        self._app = app
        self._admission = admission
        self._bodies = bodies

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            await self._serve_http(scope, receive, send)
            return
        if scope["type"] == "websocket":
            self._admission.check_open()
        await self._app(scope, receive, send)

    async def _serve_http(self, scope: Scope, receive: Receive, send: Send) -> None:
        """A POST is refused before its body is read, but takes a place only after, since a client may be slow."""
        # Calls have a limit of their own, so that other work cannot keep them out.
        needs_place = scope["method"] == "POST" and "/v1/realtime/" not in scope["path"]
        if needs_place:
            self._admission.check()
        declared_bytes = int(Headers(scope=scope).get("content-length", 0))
        has_secret = bool(scope["state"].get("client_secret"))
        async with self._bodies.read(declared_bytes, receive, is_unverified=has_secret) as body:
            if body is None:
                return
            with self._admission.admit() if needs_place else nullcontext() as ticket:
                await self._run_until_disconnect(scope, body, ticket, receive, send)

    async def _run_until_disconnect(
        self, scope: Scope, body: deque[bytes], ticket: Ticket | None, receive: Receive, send: Send
    ) -> None:
        """An ASGI server reports a disconnect but lets the route run on. Cancelling the route aborts its request."""

        async def next_piece() -> Message:
            """Each piece is let go as the route takes it, so the body is not held twice."""
            if not body:
                await asyncio.Future()
            return {"type": "http.request", "body": body.popleft(), "more_body": bool(body)}

        async def run_route() -> None:
            current_ticket.set(ticket)
            await self._app(scope, next_piece, send)

        route = asyncio.ensure_future(run_route())
        # The body has been read, so the only message that can still come is a disconnect.
        disconnect = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([route, disconnect], return_when=asyncio.FIRST_COMPLETED)
        finally:
            disconnect.cancel()
            route.cancel()
            await asyncio.wait([route])
        if not route.cancelled():
            route.result()
