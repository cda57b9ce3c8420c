"""Middleware for Ray Serve's HTTP proxy, which sees each request before the ingress does.

The proxy decodes `X-Request-Id` and a few headers of its own as UTF-8, and answers a plain 500 if that fails. It also
logs the request id and sends it back unchecked. The proxy's process imports this module, so it must stay light. It is
not in `cluster/`, whose import sets a process up to be a replica.
"""

from starlette.middleware import Middleware
from starlette.types import ASGIApp, Receive, Scope, Send

#: With this in the environment of a Ray node, Serve's proxy on that node calls `middleware`.
PROXY_ENVIRONMENT = {"RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": "ray_omni.proxy.middleware"}
#: An invalid request id travels under this name. Serve then makes an id of its own, and the ingress answers 400.
INVALID_ID_HEADER = "x-invalid-request-id"


def middleware() -> list[Middleware]:
    return [Middleware(CleanHeaders)]


def is_valid_request_id(text: str) -> bool:
    """An empty id is valid, and asks the server to choose one."""
    return len(text) <= 128 and text.isascii() and text.isprintable()


class CleanHeaders:
    """Makes every header's value valid UTF-8, and hides an invalid request id from Serve."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = []
        for name, value in scope["headers"]:
            text = value.decode(errors="replace")
            if name == b"x-request-id" and not text:
                continue  # Serve would send the empty id back.
            if name == b"x-request-id" and not is_valid_request_id(text):
                name = INVALID_ID_HEADER.encode()
            headers.append((name, text.encode()))
        await self._app({**scope, "headers": headers}, receive, send)
