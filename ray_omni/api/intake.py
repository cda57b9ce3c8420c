"""The inner middleware. It admits a request, reads its body within the limit, and aborts it if its client leaves."""

import asyncio
from contextlib import nullcontext

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ray_omni.common.errors import TooLarge
from ray_omni.pipeline.control.admission import Admission, Ticket, current_ticket


class Intake:
    def __init__(self, app: ASGIApp, admission: Admission, max_body_bytes: int) -> None:
        self._app = app
        self._admission = admission
        self._max_body_bytes = max_body_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            await self._serve_http(scope, receive, send)
            return
        if scope["type"] == "websocket":
            self._admission.check_open()
        await self._app(scope, receive, send)

    async def _serve_http(self, scope: Scope, receive: Receive, send: Send) -> None:
        """A POST is refused before its body is read, but takes a place only after, since a client may be slow."""
        needs_place = scope["method"] == "POST"
        if needs_place:
            self._admission.check()
        body = await self._read_body(Headers(scope=scope), receive)
        if body is None:
            return
        with self._admission.admit() if needs_place else nullcontext() as ticket:
            await self._run_until_disconnect(scope, body, ticket, receive, send)

    async def _read_body(self, headers: Headers, receive: Receive) -> bytes | None:
        """The whole body, or None if the client left before it had sent it."""
        too_large = TooLarge(f"The body is over {self._max_body_bytes:,} bytes (limits.max_body_bytes).")
        if int(headers.get("content-length", 0)) > self._max_body_bytes:
            raise too_large
        body = bytearray()
        while (message := await receive())["type"] == "http.request":
            body += message.get("body", b"")
            if len(body) > self._max_body_bytes:
                raise too_large
            if not message.get("more_body"):
                return bytes(body)
        return None

    async def _run_until_disconnect(
        self, scope: Scope, body: bytes, ticket: Ticket | None, receive: Receive, send: Send
    ) -> None:
        """An ASGI server reports a disconnect but lets the route run on. Cancelling the route aborts its request."""
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": body})

        async def run_route() -> None:
            current_ticket.set(ticket)
            await self._app(scope, inbox.get, send)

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
