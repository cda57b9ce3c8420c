"""Leases that share a Serve call: both sides in one process, with a stand-in for Serve alone."""

import asyncio
from contextlib import aclosing
from types import SimpleNamespace

import pytest

from ray_omni.cluster import lease_calls, transport
from ray_omni.cluster.lease_calls import LeaseCalls, LeaseRequest
from ray_omni.cluster.liveness import Liveness
from ray_omni.cluster.open_calls import PoolCalls
from ray_omni.pipeline.channel import Channel
from ray_omni.pipeline.connector import InlineConnector
from ray_omni.pipeline.protocol.messages import Abort
from ray_omni.pipeline.worker.loop import Worker

PLACES = 8


async def settle():
    for _ in range(20):
        await asyncio.sleep(0)


class Pool:
    """Two replicas. A new call goes to the one that `next_replica` names."""

    def __init__(self, monkeypatch):
        self.next_replica, self.made, self.copies = "a", 0, 1
        self.workers, self.replicas, self.holders = {}, {}, {}
        for address in "ab":
            stage = SimpleNamespace(pool="talker", capacity=None, context=None)
            self.workers[address] = Worker(stage, Channel(address, InlineConnector(), None))
            self.replicas[address] = LeaseCalls(self.workers[address], PLACES, lambda request: None)
        self.liveness = Liveness("app", "talker")
        self.calls = PoolCalls("talker", SimpleNamespace(options=lambda **_: self), self.liveness)
        monkeypatch.setattr(transport, "post", self.post)

    def remote(self, ingress, request, **routing):
        self.made += 1
        return Call(self.replicas[self.next_replica].serve(ingress, request))

    def post(self, address, name, *args):
        """Ray may deliver a message again, and late."""
        loop = asyncio.get_running_loop()
        if name == "lease_again":
            deliver = self.replicas[address]._on_lease_again
        else:
            deliver, args = self.calls.on_granted if name == "lease_granted" else self.calls.on_ended, args[1:]
        loop.call_soon(deliver, *args)
        if self.copies > 1:
            loop.call_later(0.01, deliver, *args)

    async def take(self, key, homes=()):
        """The lease's address. The task in `holders` ends with the lease."""
        granted = asyncio.Future()

        async def hold():
            async with aclosing(self.calls.lease("ingress", LeaseRequest(key, False, False, 0), homes)) as leases:
                async for lease in leases:
                    granted.set_result(lease.address)

        self.holders[key] = asyncio.create_task(hold())
        return await granted

    async def release(self, *keys):
        for worker in self.workers.values():
            worker.channel.deliver([Abort(key) for key in keys])
        await asyncio.gather(*map(self.holders.pop, keys))

    def open_calls(self, address="a"):
        return self.replicas[address]._open_calls


class Call:
    def __init__(self, leases):
        self._leases = leases

    def __aiter__(self):
        return self._leases

    def cancel(self):
        """Cancelling the task that reads it has closed it."""


@pytest.fixture
async def pool(monkeypatch):
    made = Pool(monkeypatch)
    yield made
    for replica in made.replicas.values():
        replica.keep_no_spares()
    await made.release(*made.holders)
    await settle()
    assert made.open_calls("a") == made.open_calls("b") == 0


@pytest.mark.parametrize("copies", [1, 2])
async def test_requests_one_after_another_make_one_call(pool, copies):
    pool.copies = copies
    for key in "123":
        await pool.take(key)
        await asyncio.sleep(0.02)
        assert list(pool.workers["a"]._holders) == [key] and not pool.holders[key].done()
        await pool.release(key)
    assert pool.made == 1


async def test_a_lease_that_the_replica_ends_is_seen_to_end(pool):
    await pool.take("1")
    await pool.release("1")
    await pool.take("2")
    pool.workers["a"].evict()
    await pool.holders["2"]


async def test_spare_calls_make_way_as_a_replica_fills(pool):
    keys = list(map(str, range(PLACES)))
    for key in keys:
        await pool.take(key)
    await pool.release(*keys)
    assert pool.open_calls() == 6
    another_ingress = pool.replicas["a"].serve("other", LeaseRequest("x", False, False, 0))
    await anext(another_ingress)
    await settle()
    assert pool.open_calls() == 6
    await another_ingress.aclose()


async def test_a_spare_call_that_ends_as_it_is_asked_costs_only_a_new_call(pool):
    await pool.take("1")
    await pool.release("1")
    pool.replicas["a"].keep_no_spares()
    pool.next_replica = "b"
    assert await pool.take("2") == "b"


async def test_a_spare_call_ends_by_itself(pool, monkeypatch):
    monkeypatch.setattr(lease_calls, "_SPARE_S", 0)
    await pool.take("1")
    await pool.release("1")
    await asyncio.sleep(0.01)
    assert pool.open_calls() == 0


async def test_a_spare_call_draws_no_request_from_where_it_should_go(pool):
    pool.liveness._known = {"a", "b"}
    for key in "12":
        await pool.take(key)
    await pool.release("2")
    pool.next_replica = "b"
    assert await pool.take("to the less loaded") == "b"
    assert await pool.take("to its conversation", homes=["b"]) == "b"
    pool.liveness.silent = {"a"}
    assert await pool.take("not to the silent") == "b"
    pool.liveness.silent = set()
    assert (await pool.take("at last"), pool.made) == ("a", 5)
