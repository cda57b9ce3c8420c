"""The control plane, on a family that it has never heard of."""

import asyncio
import random
import string
from dataclasses import replace

import pytest

from ray_omni import BadRequest, Message, OmniError, Request, Sampling, TextDelta, TimedOut
from ray_omni.pipeline.protocol.graph import Work
from tests.support.chaos import Chaos
from tests.support.rig import Rig
from tests.support.toy import assert_woven

POOLS = ["shouter", "counter", "weaver"]


def letters(count, seed=0):
    return "".join(random.Random(seed).choices(string.ascii_lowercase, k=count))


def ask(text, **thinker):
    return Request([Message("user", text)], thinker=Sampling(**thinker))


def sent(rig, pool):
    return sum(count for name, count in rig.stage(pool).counters.items() if name.startswith("sent_"))


class Typist:
    """Input that stays open until it is given None."""

    def __init__(self):
        self.queue = asyncio.Queue()
        self.type = self.queue.put_nowait

    async def __aiter__(self):
        while (piece := await self.queue.get()) is not None:
            yield piece


async def test_requests_share_steps_and_the_mean_batch_size_says_so(toy):
    rig, texts = Rig(toy), [letters(200, seed) for seed in range(8)]
    for text, reply in zip(texts, await rig.run(*map(ask, texts)), strict=True):
        assert_woven(reply.text, text)
        assert list(reply.timings["stages"]) == POOLS
    for pool in POOLS:
        counters = rig.stage(pool).counters
        assert counters["stepped_requests"] == 8 * 201 and counters["steps"] < 2 * 201
    await rig.assert_empty()


@pytest.mark.parametrize(("held", "most"), [("weaver", [8, 8, 0]), ("counter", [8, 0, 0]), ("shouter", [0, 8, 0])])
async def test_every_source_waits_for_its_slowest_reader(toy, held, most):
    rig = Rig(toy, flow={"tokens_ahead": 8})
    rig.held = {held}
    call = rig.begin(ask(letters(100)))
    await rig.until(lambda: [sent(rig, pool) for pool in POOLS] == most)
    await rig.idle(60)
    assert [sent(rig, pool) for pool in POOLS] == most
    rig.held = set()
    await rig.until(call.done)
    assert_woven(call.result().text, letters(100))


async def test_a_caller_who_stops_reading_stops_even_an_endless_input(toy):
    rig, asked = Rig(toy, flow={"tokens_ahead": 8}), []

    async def endless():
        while True:
            asked.append("a")
            yield "a"

    stream = rig.stream(Request(say="a"), endless())
    first = asyncio.ensure_future(anext(stream))
    await rig.until(lambda: first.done() and sent(rig, "weaver") == 8)
    await rig.idle(100)
    assert sent(rig, "weaver") == 8 and len(asked) <= 3 * 8
    await stream.aclose()
    await rig.assert_empty()


@pytest.mark.parametrize("pool", POOLS)
async def test_an_open_request_answers_as_it_goes_and_its_input_is_replayed_after_a_crash(toy, pool):
    rig, typist, heard = Rig(toy), Typist(), []

    async def listen():
        async for event in rig.stream(Request(say=letters(30)), typist):
            heard.extend(event.text.split() if isinstance(event, TextDelta) else ())

    call = asyncio.create_task(listen())
    typist.type(letters(20, 1))
    await rig.until(lambda: len(heard) == 50)
    rig.crash(pool)
    typist.type(letters(10, 2))
    await rig.until(lambda: len(heard) == 60)
    assert not call.done() and rig.failovers == {pool: 1}
    typist.type("")
    typist.type(None)
    await rig.until(call.done)
    call.result()
    assert_woven(" ".join(heard), letters(30) + letters(20, 1) + letters(10, 2))
    await rig.assert_empty()


async def test_an_open_request_ends_when_its_stages_do_or_its_input_stalls(toy):
    rig = Rig(toy, flow={"stall_timeout_s": 1, "tokens_ahead": 8})
    limited = rig.begin(Request(say=letters(50), thinker=Sampling(max_tokens=5)), Typist())
    stalled = rig.begin(Request(say="a"), Typist())
    await rig.until(lambda: limited.done() and stalled.done())
    assert_woven(limited.result().text, letters(50)[:5])
    assert limited.result().finish_reason == "length" and isinstance(stalled.exception(), TimedOut)
    await rig.assert_empty()


async def test_the_error_of_a_callers_input_is_raised_to_that_caller_alone(toy):
    async def broken():
        yield "b"
        raise KeyError("mine")

    rig = Rig(toy)
    calls = [rig.begin(Request(say="a"), broken()), rig.begin(ask("c"), Typist()), rig.begin(Request(say="a"), ["b"])]
    assert_woven((await rig.one(ask("abc"))).text, "abc")
    await rig.until(lambda: all(call.done() for call in calls))
    assert [type(call.exception()) for call in calls] == [KeyError, BadRequest, BadRequest]
    await rig.assert_empty()


@pytest.mark.parametrize("fault", ["params", "stage"])
async def test_a_familys_mistake_fails_the_request_and_no_stage(toy, monkeypatch, fault):
    rig = Rig(toy)
    plan_chat, wrong = (
        rig.family.plan_chat,
        {"weaver": Work({"limit": "five"})} if fault == "params" else {"x": Work(0)},
    )
    with monkeypatch.context() as patch:
        patch.setattr(rig.family, "plan_chat", lambda r: replace(plan := plan_chat(r), work=plan.work | wrong))
        assert [type(error) for error in await rig.run(ask("abc"))] == [OmniError]
    assert_woven((await rig.one(ask("abc"))).text, "abc")
    await rig.assert_empty()


@pytest.mark.parametrize("seed", range(12))
async def test_replies_add_up_whatever_the_messages_and_the_replicas_do(toy, seed):
    rig = Rig(toy, flow={"tokens_ahead": (1, 3, 16)[seed % 3]})
    chaos, texts = Chaos(rig, seed), [letters(5 + 7 * n, seed + n) for n in range(5)]
    # Each pool crashes once, while the longest reply is under way.
    crashes = dict(zip(chaos.random.sample(POOLS, 3), (4, 11, 20), strict=True))

    def turn():
        chaos.turn()
        reached = max((task.sent["woven"] for task in rig.stage("weaver").tasks.values()), default=0)
        if crashes and reached >= crashes[pool := next(iter(crashes))]:
            del crashes[pool]
            rig.crash(pool)

    for text, reply in zip(texts, await rig.run(*map(ask, texts), each_turn=turn), strict=True):
        assert_woven(reply.text, text)
    assert not crashes and rig.failovers
    await chaos.end()
    await rig.assert_empty()
