"""Whatever the messages and the scheduler do, a request that survives gets what it gets alone."""

import asyncio
from contextlib import aclosing

import pytest

from ray_omni.pipeline.protocol.events import collect
from tests.support.chaos import Chaos
from tests.support.equality import assert_equal
from tests.support.rig import Rig
from tests.support.samples import varied

REQUESTS = varied(10)
_alone = {}


async def leaving(stream, events):
    """The caller is cancelled once it has had this many events."""
    async with aclosing(stream):
        async for event in stream:
            yield event
            if not (events := events - 1):
                raise asyncio.CancelledError


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 6))])
async def test_survivors_equal_their_solo_runs(qwen, seed):
    if qwen not in _alone:
        quiet = Rig(qwen)
        _alone[qwen] = [await quiet.one(request) for request in REQUESTS]
    tight = {"kv_cache_tokens": 192, "max_batch_tokens": (23, 64, 7)[seed % 3]}
    split = {"prefill": tight} if seed % 2 else {}
    rig = Rig(
        qwen, stages={"thinker": tight | split, "talker": tight | split}, flow={"tokens_ahead": 3, "seconds_ahead": 0.3}
    )
    chaos, calls = Chaos(rig, seed), []
    # Every reply has a second event before its last, so one abort is certain. The others come at any turn, or never.
    doomed = dict(zip(chaos.random.sample(range(len(REQUESTS)), 3), (2, 6, 12), strict=True))

    def turn():
        chaos.turn()
        scheduler = rig.runner(chaos.random.choice(rig.pools[:-1])).scheduler
        running = [seq for seq in scheduler.seqs.values() if seq.blocks]
        if running and (chaos.random.random() < 0.2 or not scheduler.preemptions):
            scheduler.preempt(chaos.random.choice(running))
        if len(calls) < len(REQUESTS) and chaos.random.random() < 0.3:
            stream = leaving(rig.stream(REQUESTS[len(calls)]), doomed.get(len(calls), -1))
            calls.append(asyncio.create_task(collect(stream)))
        for number in doomed.keys() & range(len(calls)):
            if chaos.random.random() < 0.03:
                calls[number].cancel()

    await rig.until(lambda: len(calls) == len(REQUESTS) and all(call.done() for call in calls), turn)
    for request, call, expected in zip(REQUESTS, calls, _alone[qwen], strict=True):
        if not call.cancelled():
            assert_equal(qwen, request, call.result(), expected)
    assert any(call.cancelled() for call in calls)
    assert rig.stage("thinker").stats()["preemptions"] and rig.stage("talker").stats()["preemptions"]
    await chaos.end()
    await rig.assert_empty()
