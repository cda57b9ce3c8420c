"""The short cut between the replicas of one node."""

import asyncio
import tempfile
from pathlib import Path

import pytest

from ray_omni.cluster.neighbours import MOST_BYTES, Neighbours

pytestmark = pytest.mark.skipif(not Neighbours.is_available, reason="the short cut is for Linux alone")


@pytest.fixture
async def replica():
    """`replica(address, node)` gives its sockets, and the queue of what it receives."""

    def open_replica(address, node="here"):
        received = asyncio.Queue()
        return Neighbours(Path(folder), node, address, lambda message: received.put_nowait(bytes(message))), received

    with tempfile.TemporaryDirectory() as folder:
        yield open_replica
        assert {path.stat().st_mode & 0o777 for path in Path(folder).iterdir()} == {0o600}  # noqa: ASYNC240


async def test_messages_come_whole_and_in_order(replica):
    (sender, _), (_, received) = replica("a"), replica("b")
    messages = [b"x", bytes(200_000), b"y"]
    assert all(sender.send("b", message) for message in messages)
    assert [await received.get() for _ in messages] == messages


async def test_what_it_cannot_carry_is_left_to_ray(replica):
    (sender, _), _, _ = replica("a"), replica("b"), replica("c", node="there")
    assert not any(sender.send(*args) for args in [("b", bytes(MOST_BYTES + 1)), ("c", b"x"), ("gone", b"x")])


async def test_a_replica_that_does_not_read_holds_up_no_sender_and_loses_nothing_that_was_sent(replica):
    (sender, _), (_, received) = replica("a"), replica("b")
    sent = sum(sender.send("b", bytes(50_000)) for _ in range(1000))
    assert 0 < sent < 1000
    for _ in range(sent):
        assert await received.get() == bytes(50_000)
    assert sender.send("b", b"again") and await received.get() == b"again"
