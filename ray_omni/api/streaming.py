"""Replies that are sent piece by piece."""

import json
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ray_omni.api.errors import describe

_EVENT_STREAM = "text/event-stream"


def sse(event: dict[str, Any]) -> bytes:
    """One server-sent event. It is all ASCII, since some clients split lines at characters such as U+2028."""
    return f"data: {json.dumps(event, separators=(',', ':'))}\n\n".encode()


class Streamed(Response):
    """Sends its headers with the first piece, so that an earlier failure is a plain HTTP error.

    The next piece is asked for only once the last was sent, and `pieces` is closed however this ends.
    """

    def __init__(
        self,
        pieces: AsyncGenerator[bytes, None],
        media_type: str = _EVENT_STREAM,
        late_headers: Callable[[], dict[str, str]] = dict,
    ) -> None:
        """`late_headers` gives the headers that are known only once the first piece has been made."""
        self.pieces = pieces
        self.media_type = media_type
        self.background = None
        self._late_headers = late_headers
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        ending = b""
        async with aclosing(self.pieces):
            piece: bytes | None = await anext(self.pieces, b"")
            self.headers.update(self._late_headers())
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            while piece is not None:
                await send({"type": "http.response.body", "body": piece, "more_body": True})
                try:
                    piece = await anext(self.pieces, None)
                except Exception as error:
                    if self.media_type != _EVENT_STREAM:
                        raise  # Raw audio has no place for an error, so the connection is cut.
                    ending = sse({"error": describe(error, scope["state"]["request_id"])})
                    break
        await send({"type": "http.response.body", "body": ending})
