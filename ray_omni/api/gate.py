"""What surrounds every route: the request id, the API key, admission, the body limit, disconnects and failures."""

import asyncio
import base64
import hmac
import uuid
from contextlib import nullcontext, suppress

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ray_omni.api.errors import TooLarge, Unauthorized, describe
from ray_omni.pipeline.control.admission import Admission, Ticket, current_ticket
from ray_omni.pipeline.control.tracing import trace_headers
from ray_omni.pipeline.errors import BadRequest, OmniError

# A browser cannot set headers on a WebSocket, so OpenAI's clients send the key as a subprotocol.
_KEY_PROTOCOL = "openai-insecure-api-key."


class Gate:
    def __init__(
        self, app: ASGIApp, admission: Admission, api_key: str, max_body_bytes: int, echo_request_id: bool
    ) -> None:
        self._app = app
        self._admission = admission
        self._api_key = api_key.encode()
        self._max_body_bytes = max_body_bytes
        self._echo_request_id = echo_request_id

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        given = headers.get("x-request-id", "")
        valid = len(given) <= 128 and given.isascii() and given.isprintable()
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
            if self._api_key and path != "/health" and not self._has_key(headers):
                raise Unauthorized("The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'.")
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

    def _has_key(self, headers: Headers) -> bool:
        scheme, _, secret = headers.get("authorization", "").partition(" ")
        protocols = [name.strip() for name in headers.get("sec-websocket-protocol", "").split(",")]
        offers = [name.removeprefix(_KEY_PROTOCOL) for name in protocols if name.startswith(_KEY_PROTOCOL)]
        if scheme.lower() == "bearer":
            offers.append(secret.strip())
        elif scheme.lower() == "basic" and not _from_another_site(headers):
            with suppress(ValueError):
                offers.append(base64.b64decode(secret).partition(b":")[2].decode("latin-1"))
        return any(hmac.compare_digest(offer.encode("latin-1"), self._api_key) for offer in offers)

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


def _from_another_site(headers: Headers) -> bool:
    """A browser adds remembered Basic credentials to the requests of other sites' pages too."""
    origin = headers.get("origin")
    same = origin is None or origin.partition("://")[2] == headers.get("host")
    return not same and headers.get("sec-fetch-site") != "same-origin"
