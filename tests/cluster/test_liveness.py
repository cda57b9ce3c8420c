"""When a replica counts as silent. The pings are the test's own, and each check stands for half a second."""

import asyncio

import pytest

from ray_omni.cluster import ray_internals, transport
from ray_omni.cluster.liveness import Liveness


class Pool:
    def __init__(self, monkeypatch, *addresses):
        self.liveness = Liveness("app", "pool")
        self.awake = {address: asyncio.Event() for address in addresses}
        self.thaw(*addresses)
        monkeypatch.setattr(ray_internals, "replica_names", lambda app, pool: addresses)
        monkeypatch.setattr(transport, "ask_report", lambda address, timeout_s: self.awake[address].wait())

    def thaw(self, *addresses):
        for address in addresses:
            self.awake[address].set()

    async def checks(self, count):
        for _ in range(count):
            await asyncio.sleep(0.001)
            await self.liveness.check()
        await asyncio.sleep(0.001)

    def hold(self, address):
        async def wait():
            async with self.liveness.watching(address):
                await asyncio.Event().wait()

        return asyncio.create_task(wait())


async def test_a_silent_replica_loses_its_leases_and_the_calls_that_may_be_on_their_way_to_it(monkeypatch):
    pool = Pool(monkeypatch, "a", "b")
    on_a, on_b, unrouted = map(pool.hold, ["a", "b", None])
    pool.awake["a"].clear()
    await pool.checks(6)
    assert not pool.liveness.silent and not on_a.done()
    await pool.checks(1)
    assert (pool.liveness.silent, pool.liveness.responsive) == ({"a"}, {"b"})
    assert [type(task.exception()) for task in (on_a, unrouted)] == [TimeoutError] * 2 and not on_b.done()
    pool.thaw("a")
    await pool.checks(1)
    assert not pool.liveness.silent
    on_b.cancel()


@pytest.mark.parametrize("stalled", ["a", "ab"])
async def test_a_slow_replica_or_a_stall_of_all_moves_nothing(monkeypatch, stalled):
    pool = Pool(monkeypatch, "a", "b")
    on_a = pool.hold("a")
    for _ in range(4):
        for address in stalled:
            pool.awake[address].clear()
        await pool.checks(5 if stalled == "a" else 20)
        pool.thaw("a", "b")
        await pool.checks(1)
    assert not on_a.done()
    on_a.cancel()
