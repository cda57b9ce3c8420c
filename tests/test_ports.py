"""The ports that other tests give to their servers."""

import socket
from contextlib import ExitStack

from tests.support.ports import free_port


def test_no_port_is_given_twice_or_taken_by_a_server_that_asks_for_any():
    given = {free_port() for _ in range(1000)}
    with ExitStack() as servers:
        others = [servers.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(100)]
        taken = {server.getsockname()[1] for server in others}
    assert len(given) == 1000
    assert not given & taken
