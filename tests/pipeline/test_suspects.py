"""Repeated crashes and sends that fail, on the toy family."""

import asyncio
import random
import string
from dataclasses import replace

import pytest

from ray_omni import Message, OmniError, Reply, Request
from ray_omni.common.errors import CrashesStage
from ray_omni.pipeline.control import attempt
from ray_omni.pipeline.protocol.messages import Abort, Credit, Job
from tests.support.rig import Rig
from tests.support.toy import assert_woven

TEXTS = ["".join(random.Random(n).choices(string.ascii_lowercase, k=150)) for n in range(12)]
REQUESTS = [Request([Message("user", text)], request_id=str(n)) for n, text in enumerate(TEXTS)]


def assert_right(replies, but=None):
    for number, (reply, text) in enumerate(zip(replies, TEXTS, strict=True)):
        if number != but:
            assert isinstance(reply, Reply), reply
            assert_woven(reply.text, text)


@pytest.mark.parametrize("pool", ["shouter", "counter", "weaver"])
@pytest.mark.parametrize("crashes", [2, 3, 5])
@pytest.mark.slow
async def test_innocent_requests_run_together_again_after_unrelated_crashes(toy, pool, crashes):
    rig = Rig(toy, flow={"tokens_ahead": 4})
    calls = list(map(rig.begin, REQUESTS))
    for _ in range(crashes):
        await until_all_hold_a_lease(rig, pool)
        rig.crash(pool)
    await until_all_hold_a_lease(rig, pool)
    assert not any(call.done() for call in calls)
    await rig.until(lambda: all(call.done() for call in calls))
    assert_right([call.result() for call in calls])
    assert rig.failovers == {pool: crashes * len(calls)}
    await rig.assert_empty()


async def until_all_hold_a_lease(rig, pool):
    """The weaver steps only for requests on probation, so that none can finish while others wait to try again."""
    async with asyncio.timeout(10):
        while len(rig.stage(pool).tasks) < len(REQUESTS):
            weaver = rig.stage("weaver")
            on_probation = {r.attempt.key for r in rig._requests.values() if r.attempt and r.attempt.probation}
            weaver._ready = lambda task, weaver=weaver, keys=on_probation: (
                task.key in keys and type(weaver)._ready(weaver, task)
            )
            await rig.turn()
            del weaver._ready


@pytest.mark.parametrize("pool", ["shouter", "counter", "weaver"])
@pytest.mark.parametrize(("at", "creep", "most_crashes"), [(0, 0, 5), (30, 0, 6), (10, 12, 8)])
@pytest.mark.slow
async def test_a_request_that_crashes_a_stage_is_found_in_a_few_tries(toy, pool, at, creep, most_crashes):
    """With `creep`, it gets further each time."""
    rig, crashes = Rig(toy, flow={"tokens_ahead": 4}), []

    def poison():
        for task in rig.stage(pool).tasks.values():
            if task.job.request_id == "5" and task.sent.total() >= at + creep * len(crashes):
                crashes.append(rig.crash(pool))
                return

    replies = await rig.run(*REQUESTS, each_turn=poison)
    assert type(replies[5]) is CrashesStage and replies[5].status == 400 and len(crashes) <= most_crashes
    assert_right(replies, but=5)
    await rig.assert_empty()


@pytest.mark.parametrize("kind", [Job, Credit, Abort])
async def test_a_send_that_fails_ends_only_its_own_request_and_leaks_no_lease(toy, monkeypatch, kind):
    monkeypatch.setattr(attempt, "_RELEASE_S", 0.05)
    rig, victims = Rig(toy, flow={"tokens_ahead": 8}), []
    pack = rig.connector.pack

    def fail_for_one(tree):
        keys = [message.key for _, message in tree if isinstance(message, kind)]
        victims.extend(keys[:1] if not victims else [])
        if victims and victims[0] in keys:
            raise OSError("The store is full.")
        return pack(tree)

    monkeypatch.setattr(rig.connector, "pack", fail_for_one)
    replies = await rig.run(*(replace(request, timeout_s=20) for request in REQUESTS))
    failed = [number for number, reply in enumerate(replies) if type(reply) is OmniError]
    assert victims and len(failed) == (kind is not Abort)
    assert_right(replies, *failed)
    await asyncio.sleep(0.1)
    await rig.assert_empty()
