"""The outer middleware. It gives each request an id, checks its access, and turns any failure into an error reply."""

import uuid

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ray_omni.api.access import Access
from ray_omni.api.errors import describe
from ray_omni.common.errors import BadRequest, OmniError
from ray_omni.pipeline.control.tracing import trace_headers
from ray_omni.proxy import INVALID_ID_HEADER, is_valid_request_id

#: A client secret opens only these. Their routes check it, since it holds their call's settings.
_CALL_PATHS = ("/v1/realtime", "/v1/realtime/calls")


class Gate:
    def __init__(self, app: ASGIApp, access: Access, echo_request_id: bool) -> None:
        self._app = app
        self._access = access
        self._echo_request_id = echo_request_id

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return
        headers = Headers(scope=scope)
        given_id = headers.get("x-request-id", "")
        is_valid_id = is_valid_request_id(given_id) and INVALID_ID_HEADER not in headers
        request_id = given_id if given_id and is_valid_id else uuid.uuid4().hex
        scope["state"] = {**scope.get("state", {}), "request_id": request_id}
        trace_headers.set({name: headers[name] for name in ("traceparent", "tracestate") if name in headers})
        path = scope["path"].removeprefix(scope.get("root_path", "")) or "/"
        has_answered = False

        async def send_with_id(message: Message) -> None:
            nonlocal has_answered
            if not has_answered and self._echo_request_id:
                message.setdefault("headers", [])
                MutableHeaders(scope=message)["X-Request-Id"] = request_id
            has_answered = True
            await send(message)

        try:
            if path != "/health":
                scope["state"]["client_secret"] = self._access.check(scope, takes_secret=path in _CALL_PATHS)
            if not is_valid_id:
                raise BadRequest("X-Request-Id must be 1 to 128 printable ASCII characters.", "X-Request-Id")
            await self._app(scope, receive, send_with_id)
        except Exception as error:
            # The reply is made even if it is too late to send it, since that logs the error.
            reply = _error_reply(error, request_id, path)
            if not has_answered:
                await reply(scope, receive, send_with_id)


def _error_reply(error: Exception, request_id: str, path: str) -> JSONResponse:
    status = error.status if isinstance(error, OmniError) else 500
    headers = {}
    if status in (429, 503):
        headers["Retry-After"] = "1"
    if status == 408:
        headers["Connection"] = "close"
    if status == 401:
        # On the playground, Basic makes a browser ask for the key, and send it from then on.
        headers["WWW-Authenticate"] = 'Basic realm="ray-omni"' if path == "/" else "Bearer"
    return JSONResponse({"error": describe(error, request_id)}, status, headers)
