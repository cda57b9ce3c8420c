"""Small messages to the replicas on this same node, over Unix sockets. They cost far less than Ray calls.

This is only a short cut. A message that cannot be sent at once and whole is left to Ray, so no sender ever waits. The
sockets lie in Ray's own folder, where only this user can open them, and nothing listens on the network.
"""

import asyncio
import hashlib
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from cachetools import LRUCache

#: A larger message goes through Ray. So does one over twice `net.core.wmem_max`, which is 208 KB on many systems.
MOST_BYTES = 2**20
_MOST_CONNECTIONS = 256
#: How many messages of one sender are read before the event loop gets a turn.
_READS_AT_ONCE = 32


class Neighbours:
    """Make it on the event loop on which `on_message` is to be called. It can send from any thread."""

    #: Other systems have no local socket that keeps messages whole.
    is_available = sys.platform == "linux"

    def __init__(self, folder: Path, node: str, address: str, on_message: Callable[[memoryview], None]) -> None:
        self._folder = folder
        self._node = node
        self._on_message = on_message
        self._loop = asyncio.get_running_loop()
        self._buffer = memoryview(bytearray(MOST_BYTES))
        #: The connection to each address. It is None for a replica that is on another node, or is gone.
        self._connections: LRUCache[str, socket.socket | None] = LRUCache(_MOST_CONNECTIONS)
        self._lock = threading.Lock()
        self._server = _new_socket()
        path = self._path(address)
        self._server.bind(str(path))
        path.chmod(0o600)
        self._server.listen(socket.SOMAXCONN)
        self._loop.add_reader(self._server, self._accept)

    def send(self, address: str, message: bytes) -> bool:
        """Whether the message was sent. If it was not, none of it was."""
        if len(message) <= MOST_BYTES and (connection := self._connection(address)):
            with suppress(OSError):
                connection.send(message)
                return True
        return False

    def _path(self, address: str) -> Path:
        # A socket's path has little room. Ray has checked that a name of this length fits its folder.
        return self._folder / hashlib.blake2b(f"{self._node}/{address}".encode(), digest_size=6).hexdigest()

    def _connection(self, address: str) -> socket.socket | None:
        with self._lock:
            if address not in self._connections:
                self._connections[address] = self._connect(address)
            return self._connections[address]

    def _connect(self, address: str) -> socket.socket | None:
        connection = _new_socket()
        # The system grants as much of this as it allows.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2 * MOST_BYTES)
        try:
            connection.connect(str(self._path(address)))
        except OSError:
            connection.close()
            return None
        return connection

    def _accept(self) -> None:
        with suppress(BlockingIOError):
            connection, _ = self._server.accept()
            connection.setblocking(False)
            self._loop.add_reader(connection, self._read, connection)

    def _read(self, connection: socket.socket) -> None:
        with suppress(BlockingIOError):
            for _ in range(_READS_AT_ONCE):
                size = connection.recv_into(self._buffer)
                if not size:
                    self._loop.remove_reader(connection)
                    connection.close()
                    return
                self._on_message(self._buffer[:size])


def _new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
