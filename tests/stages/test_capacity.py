"""A vocoder admits no more streams than it can feed."""

import asyncio
from itertools import count

import torch

from ray_omni.pipeline.worker.loop import Worker
from ray_omni.stages.vocoder import streams_fed
from tests.support.equality import assert_same
from tests.support.rig import CPU, Rig, family_of
from tests.support.samples import endless


@torch.inference_mode()
def test_capacity_follows_from_the_sound_of_a_full_batch_and_its_time(qwen):
    vocoder = family_of(qwen, stages={"vocoder": {"max_requests": 1}}).build_stage("vocoder", CPU).vocoder
    # One row of its longest chunk is 1.28 s for Qwen3 and 1.92 s for Qwen2.5.
    assert streams_fed(vocoder, count(0, 0.1).__next__) == (8 if "qwen3" in qwen.name else 13)
    assert streams_fed(vocoder, count(0, 60).__next__) == 1


async def test_streams_past_the_capacity_wait_their_turn(qwen3):
    rig, requests = Rig(qwen3), [endless("text", 4, 20)] * 5
    expected = await rig.one(requests[0])
    rig.stage("vocoder").capacity = 2
    worker = rig.workers["vocoder"] = Worker(rig.stage("vocoder"), rig.connect("vocoder"))
    rig.held, calls = {"vocoder"}, list(map(rig.begin, requests))
    await rig.until(lambda: worker.waiting == 3)
    assert (worker.report()["leases"], worker.report()["capacity"]) == (2, 2)
    calls.pop().cancel()
    rig.held, seen = set(), []
    await rig.until(lambda: all(call.done() for call in calls), lambda: seen.append(worker.report()["leases"]))
    assert max(seen) == 2 and worker.waiting == 0
    for reply in await asyncio.gather(*calls):
        assert_same(reply, expected)
    await rig.assert_empty()
