"""The ingress's own HTTP server, which takes Serve's proxy out of the path.

It runs on the event loop of the routes. So a frame of sound crosses no process or thread, a body is read only when
there is room for it, and a client that reads slowly slows its own stages.
"""

import asyncio
import logging
import resource
import socket
import sys
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import uvicorn
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from ray_omni.api.connections import HttpConnection, ReadingRounds, ServerConfig, SocketConnection
from ray_omni.pipeline.settings import Flow

#: A request passes through several threads. At Python's 5 ms, each would wait that long for a busy event loop.
SWITCH_INTERVAL_S = 0.0005
#: This is Serve's default. It is longer than that of most load balancers, so they are the ones to close.
_KEEP_ALIVE_S = 90
#: The kernel holds no more unsent bytes than this for a client. By default it would hold minutes of speech.
_UNSENT_BYTES = 128 * 2**10
#: Linux's option for that. Not every build of Python has its name.
_TCP_NOTSENT_LOWAT = 25
_POLL_S = 0.1


class _Uvicorn(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        """The signals belong to the process that this runs in."""
        return nullcontext()


class HttpServer:
    def __init__(self, app: ASGIApp, flow: Flow) -> None:
        #: Once this is set, /-/healthz tells load balancers to send clients elsewhere.
        self.is_leaving = False
        self._app = app
        self._flow = flow
        config = ServerConfig(
            self._serve,
            interface="asgi3",
            http=HttpConnection,
            ws=SocketConnection,
            # Sound hardly compresses, and the attempt would cost more than all else that a frame needs.
            ws_per_message_deflate=False,
            timeout_keep_alive=_KEEP_ALIVE_S,
            lifespan="off",
            # The access rule reads forwarding headers itself, and must see the true peer.
            proxy_headers=False,
            access_log=False,
            log_config=None,
        )
        config.flow = flow
        config.rounds = ReadingRounds()
        self._server = _Uvicorn(config)

    @property
    def requests(self) -> set[asyncio.Task[Any]]:
        """The task of each request or WebSocket that is being served."""
        return self._server.server_state.tasks

    async def start(self, listening: socket.socket) -> None:
        """Serve on a socket that is already bound."""
        # uvicorn logs each malformed request and each reply that was cut. The routes log all that is their own fault.
        logging.getLogger("uvicorn.error").setLevel(logging.CRITICAL)
        _allow_many_connections()
        _set_options(listening, self._flow)
        self._task = asyncio.create_task(self._server.serve([listening]))
        while not self._server.started:
            if self._task.done():
                self._task.result()
            await asyncio.sleep(0)

    async def drain(self) -> None:
        """Take no more connections, and wait until the open ones have ended."""
        self.stop_accepting()
        while connections := list(self._server.server_state.connections):
            for connection in connections:
                if isinstance(connection, HttpConnection):
                    connection.close_when_answered()
            await asyncio.sleep(_POLL_S)

    def stop_accepting(self) -> None:
        self._task.cancel()
        for server in self._server.servers:
            server.close()

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["path"] == "/-/healthz" and scope["type"] == "http":
            app = PlainTextResponse("draining", 503) if self.is_leaving else PlainTextResponse("success")
        await app(scope, receive, send)


def _allow_many_connections() -> None:
    """Each connection is an open file, and a process usually starts with room for 1,024."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # macOS calls its limit infinite, and then refuses that.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _set_options(listening: socket.socket, flow: Flow) -> None:
    """Each connection inherits these."""
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if sys.platform != "linux":
        return
    listening.setsockopt(socket.IPPROTO_TCP, _TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
    # This ends a connection that we have closed, and whose client never takes the last bytes.
    milliseconds = min(round(2000 * flow.stall_timeout_s), 2**31 - 1)
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
