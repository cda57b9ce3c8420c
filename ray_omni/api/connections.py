"""uvicorn's connections, with what it lacks: time limits for headers and for replies, and reading calls in rounds."""

import asyncio
from typing import Any

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from ray_omni.pipeline.settings import Flow

_MAX_HEADER_BYTES = 2**20
#: With this many calls or more, they are read in rounds.
_MANY_CALLS = 8
#: Two frames of a usual microphone. A round of less than one would find most calls with nothing to read.
_ROUND_S = 0.04


class ReadingRounds:
    """Reads all calls at the same moments.

    Waking the thread for a frame costs several times as much as handling that frame, and each waking also interrupts
    the stages that share its cores. In rounds, it wakes 25 times a second however many calls there are.
    """

    def __init__(self) -> None:
        self.calls: set[SocketConnection] = set()
        self._waiting: list[asyncio.Transport] = []

    def resume_reading(self, transport: asyncio.Transport) -> None:
        if not self._waiting:
            loop = asyncio.get_running_loop()
            loop.call_later(_ROUND_S - loop.time() % _ROUND_S, self._begin_round)
        self._waiting.append(transport)

    def _begin_round(self) -> None:
        waiting = self._waiting
        self._waiting = []
        for transport in waiting:
            if not transport.is_closing():
                transport.resume_reading()


class ServerConfig(uvicorn.Config):
    flow: Flow
    rounds: ReadingRounds


class _DropsStalledReader(asyncio.Protocol):
    """Drops a connection whose client has taken nothing for `flow.stall_timeout_s`."""

    config: Any
    transport: asyncio.Transport
    _write_timer: asyncio.TimerHandle | None = None

    def pause_writing(self) -> None:
        super().pause_writing()
        loop = asyncio.get_running_loop()
        self._write_timer = loop.call_later(self.config.flow.stall_timeout_s, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._stop_write_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._stop_write_timer()

    def _stop_write_timer(self) -> None:
        if self._write_timer:
            self._write_timer.cancel()


class SocketConnection(_DropsStalledReader, WebSocketsSansIOProtocol):
    """uvicorn stops reading when a message has come, and goes on when its route has taken all that came."""

    async def receive(self) -> Any:
        rounds = self.config.rounds
        message = await self.queue.get()
        if message["type"] == "websocket.connect" and self.scope["path"] == "/v1/realtime":
            rounds.calls.add(self)
        if self.read_paused and self.queue.empty():
            self.read_paused = False
            if len(rounds.calls) >= _MANY_CALLS and self in rounds.calls:
                rounds.resume_reading(self.transport)
            else:
                self.transport.resume_reading()
        return message

    def on_task_complete(self, task: asyncio.Task[None]) -> None:
        super().on_task_complete(task)
        self.config.rounds.calls.discard(self)


class HttpConnection(_DropsStalledReader, HttpToolsProtocol):
    """Bytes that no route is reading must all come within `flow.read_timeout_s`.

    Those are a request's headers, and the body of a request that has been refused.
    """

    _read_timer: asyncio.TimerHandle | None = None
    #: How much has come of headers that have not ended. It is None between them.
    _header_bytes: int | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._start_read_timer()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._header_bytes is not None:
            self._header_bytes += len(data)
            if self._header_bytes > _MAX_HEADER_BYTES:
                self.transport.abort()
        is_upgraded = self not in self.connections
        if is_upgraded or (self.cycle and not self.cycle.response_complete):
            self._stop_read_timer()
        elif not self._read_timer:
            self._start_read_timer()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._header_bytes = 0

    def on_headers_complete(self) -> None:
        self._header_bytes = None
        super().on_headers_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._stop_read_timer()

    def close_when_answered(self) -> None:
        """A connection that has yet to send its first request is left open, since that request is on its way."""
        if self.cycle:
            self.shutdown()

    def _start_read_timer(self) -> None:
        self._read_timer = self.loop.call_later(self.config.flow.read_timeout_s, self.transport.close)

    def _stop_read_timer(self) -> None:
        if self._read_timer:
            self._read_timer.cancel()
            self._read_timer = None
