"""The socket on which the ingress replicas listen.

`ray-omni serve` binds it once and hands it to each replica. So the port stays open through a crash, and a client that
connects meanwhile waits for the new replica. Anywhere else, each replica binds the port itself.
"""

import os
import socket
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ray_omni.common.errors import ConfigError

#: Ray's workers inherit this variable. It has the path at which the launcher hands out its socket.
_VARIABLE = "RAY_OMNI_LISTENING_SOCKET"


def bind(host: str, port: int, key: str, *, is_shared: bool = False) -> socket.socket:
    """`key` is the setting to blame. Several processes can each bind a port that `is_shared`."""
    bound = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, is_shared)
    try:
        bound.bind((host, port))
    except OSError as error:
        bound.close()
        raise ConfigError(f"{key}: cannot listen on {host}:{port} ({error.strerror})") from None
    return bound


@contextmanager
def handing_out(bound: socket.socket) -> Iterator[None]:
    """Start Ray within this block. Only this user can reach the socket, since its folder is private."""
    with tempfile.TemporaryDirectory(prefix="ray-omni-") as folder, socket.socket(socket.AF_UNIX) as counter:
        os.environ[_VARIABLE] = os.path.join(folder, "socket")
        counter.bind(os.environ[_VARIABLE])
        counter.listen()
        threading.Thread(target=_hand_out, args=(counter, bound), daemon=True).start()
        yield


def listening_socket(host: str, port: int) -> socket.socket:
    """A replica's socket. It is the launcher's if there is one."""
    if _VARIABLE not in os.environ:
        return bind(host, port, "ingress.port", is_shared=True)
    with socket.socket(socket.AF_UNIX) as launcher:
        launcher.connect(os.environ[_VARIABLE])
        _, (descriptor,), _, _ = socket.recv_fds(launcher, 1, 1)
    os.set_inheritable(descriptor, False)
    return socket.socket(fileno=descriptor)


def _hand_out(counter: socket.socket, bound: socket.socket) -> None:
    while counter.fileno() >= 0:
        with suppress(OSError), counter.accept()[0] as replica:
            socket.send_fds(replica, [b"."], [bound.fileno()])
