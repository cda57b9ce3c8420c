"""What surrounds every route: the request id, access, admission, the body limit, disconnects and failures."""

import asyncio
import uuid
from contextlib import nullcontext

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ray_omni.api.access import Access
from ray_omni.api.errors import TooLarge, describe
from ray_omni.pipeline.control.admission import Admission, Ticket, current_ticket
from ray_omni.pipeline.control.tracing import trace_headers
from ray_omni.pipeline.errors import BadRequest, OmniError
from ray_omni.proxy import INVALID_ID_HEADER, is_valid_request_id


class Gate:
    def __init__(
        self, app: ASGIApp, admission: Admission, access: Access, max_body_bytes: int, echo_request_id: bool
    ) -> None:
        self._app = app
        self._admission = admission
        self._access = access
        self._max_body_bytes = max_body_bytes
        self._echo_request_id = echo_request_id

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        given = headers.get("x-request-id", "")
        valid = is_valid_request_id(given) and INVALID_ID_HEADER not in headers
        request_id = given if given and valid else uuid.uuid4().hex
        scope["state"] = {**scope.get("state", {}), "request_id": request_id}
        trace_headers.set({name: headers[name] for name in ("traceparent", "tracestate") if name in headers})
        path = scope["path"].removeprefix(scope.get("root_path", "")) or "/"
        answered = False

        async def send_with_id(message: Message) -> None:
            nonlocal answered
            if not answered and self._echo_request_id:
                message.setdefault("headers", [])
                MutableHeaders(scope=message)["X-Request-Id"] = request_id
            answered = True
            await send(message)

        try:
            if path != "/health":
                self._access.check(scope)
            if not valid:
                raise BadRequest("X-Request-Id must be 1 to 128 printable ASCII characters.", "X-Request-Id")
            if scope["type"] == "websocket":
                self._admission.check_open()
                await self._app(scope, receive, send_with_id)
            else:
                await self._serve_http(scope, headers, receive, send_with_id)
        except Exception as error:
            content = {"error": describe(error, request_id)}
            if not answered:
                status = error.status if isinstance(error, OmniError) else 500
                extra = {"Retry-After": "1"} if status in (429, 503) else {}
                if status == 401:  # Basic makes a browser ask for the key, and send it from then on.
                    extra["WWW-Authenticate"] = 'Basic realm="ray-omni"' if path == "/" else "Bearer"
                await JSONResponse(content, status, extra)(scope, receive, send_with_id)

    async def _serve_http(self, scope: Scope, headers: Headers, receive: Receive, send: Send) -> None:
        """A POST is refused before its body is read, and takes a place only after, since a client may be slow."""
        is_work = scope["method"] == "POST"
        if is_work:
            self._admission.check()
        if (body := await self._read_body(headers, receive)) is not None:
            with self._admission.admit() if is_work else nullcontext() as ticket:
                await self._run_until_disconnect(scope, body, ticket, receive, send)

    async def _read_body(self, headers: Headers, receive: Receive) -> bytes | None:
        """None if the client left."""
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
        """An ASGI server reports a disconnect but lets the route run on. Cancelling it aborts the request."""
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": body})

        async def run_route() -> None:
            current_ticket.set(ticket)
            await self._app(scope, inbox.get, send)

        route = asyncio.ensure_future(run_route())
        disconnect = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([route, disconnect], return_when=asyncio.FIRST_COMPLETED)
        finally:
            disconnect.cancel()
            route.cancel()
            await asyncio.wait([route])
        if not route.cancelled():
            route.result()
