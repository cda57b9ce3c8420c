"""Ports for servers that start later, in another process.

Binding port 0 and closing it reserves nothing: the system may give that port to the next such socket, and a Ray
cluster opens hundreds. So these ports lie below those that Linux and macOS give out, and above those of Ray's workers.
"""

import os
import random
import socket

PORTS = range(20_000, 32_768)


def _own_ports():
    """This process's share of the ports. The order is random, so that two runs on one machine seldom meet."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    worker_count = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
    share = PORTS[worker::worker_count]
    return iter(random.SystemRandom().sample(share, len(share)))


_unused = _own_ports()


def free_port():
    """A port of loopback that nothing has bound, and that no other call or test process is given."""
    for port in _unused:
        try:
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            continue
        return port
    raise RuntimeError("Every port for tests has been used.")
