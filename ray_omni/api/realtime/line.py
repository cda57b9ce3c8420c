"""What carries a call's events."""

from contextlib import suppress
from typing import Any, NamedTuple, Protocol

from starlette import status
from starlette.websockets import WebSocket, WebSocketDisconnect


class MicrophoneSound(NamedTuple):
    """Sound that came beside the events. It is in the session's input format."""

    data: bytes


class Line(Protocol):
    #: Whether the client has ended the call on purpose, so that there is nothing to resume.
    has_hung_up: bool

    async def receive(self) -> bytes | MicrophoneSound | None:
        """The client's next event as JSON, or its next sound. It is None once the client is gone."""

    async def send(self, event: dict[str, Any]) -> None:
        """If the client is gone, this does nothing. The session learns that from its next `receive`."""

    async def close(self, code: int) -> None:
        """`code` is a WebSocket's."""


class SocketLine:
    def __init__(self, socket: WebSocket) -> None:
        self.has_hung_up = False
        self._socket = socket

    async def accept(self) -> None:
        await self._socket.accept("realtime" if "realtime" in self._socket.scope.get("subprotocols", ()) else None)

    async def receive(self) -> bytes | None:
        message = await self._socket.receive()
        if message["type"] == "websocket.receive":
            return message.get("bytes") or (message.get("text") or "").encode()
        self.has_hung_up = message.get("code") == status.WS_1000_NORMAL_CLOSURE
        return None

    async def send(self, event: dict[str, Any]) -> None:
        with suppress(WebSocketDisconnect, RuntimeError):
            await self._socket.send_json(event)

    async def close(self, code: int) -> None:
        with suppress(WebSocketDisconnect, RuntimeError):
            await self._socket.close(code)
