"""Overlap, credit, overload and cancellation."""

import asyncio
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

from ray_omni import AudioDelta, BadRequest, Message, Overloaded, Reply, Request, Sampling, TextDelta, TimedOut
from ray_omni.common.errors import ContextOverflow
from ray_omni.local import open_pipeline
from ray_omni.pipeline.control.brake import Brake, brake
from ray_omni.pipeline.protocol.messages import Chunk
from ray_omni.pipeline.worker.stage import most_urgent
from ray_omni.stages.streams import SPEECH_TEXT
from tests.support.equality import assert_equal
from tests.support.rig import Rig
from tests.support.samples import endless, greedy, varied


def sent(rig, pool, stream):
    return rig.stage(pool).counters[f"sent_{stream}"]


async def test_speech_starts_while_the_text_is_being_written(qwen):
    rig = Rig(qwen)

    async def kinds():
        return [type(event) async for event in rig.stream(endless(tokens=60, frames=30))]

    call = asyncio.create_task(kinds())
    await rig.until(call.done)
    assert TextDelta in call.result()[call.result().index(AudioDelta) :]


async def test_stages_run_on_threads_for_a_script(qwen3):
    async with open_pipeline(str(qwen3)) as pipeline:
        replies = await asyncio.gather(*map(pipeline.generate, varied(4)))
    for request, reply, expected in zip(varied(4), replies, await Rig(qwen3).run(*varied(4)), strict=True):
        assert_equal(qwen3, request, reply, expected)


async def test_a_request_that_waits_for_a_word_holds_up_nobody(qwen):
    rig, withheld = Rig(qwen), []
    starved = rig.begin(greedy("Starved"))
    await rig.until(lambda: rig.stage("thinker").tasks)
    (key,) = rig.stage("thinker").tasks

    def withhold(address, message):
        late = (
            isinstance(message, Chunk) and message.key == key and message.stream == SPEECH_TEXT and message.offset > 2
        )
        return withheld.append(message) or [] if late else [message]

    rig.tamper = withhold
    assert len((await rig.one(greedy())).codes) == 14 and not starved.done()
    rig.deliver("talker", withheld)
    await rig.until(starved.done)
    assert_equal(qwen, greedy("Starved"), starved.result(), await rig.one(greedy("Starved")))


async def test_a_slow_stage_slows_its_upstream_and_no_other_request(qwen3):
    rig = Rig(qwen3, flow={"tokens_ahead": 8, "seconds_ahead": 0.8})
    rig.held = {"vocoder"}
    call = rig.begin(endless(tokens=80, frames=60))
    await rig.until(lambda: sent(rig, "talker", "codes") == 10)
    await rig.idle(60)
    assert sent(rig, "talker", "codes") == 10 and sent(rig, "thinker", "words") <= 10 + 8
    assert len((await rig.one(greedy(frames=0, tokens=30, ignore_eos=True))).token_ids) == 30
    rig.held = set()
    await rig.until(call.done)
    assert (len(call.result().token_ids), len(call.result().codes)) == (80, 60)


async def test_a_reader_that_stops_is_not_run_ahead_of_and_times_out(qwen3):
    rig = Rig(qwen3, flow={"tokens_ahead": 40, "seconds_ahead": 0.4, "stall_timeout_s": 1})
    stream = rig.stream(endless())
    first = asyncio.ensure_future(anext(stream))
    await rig.until(lambda: first.done() and sent(rig, "vocoder", "audio"))
    await rig.until(lambda: not rig.stage("thinker").tasks)
    assert sent(rig, "thinker", "answer") <= 40 and sent(rig, "talker", "codes") < 20
    with pytest.raises(TimedOut):
        _ = [event async for event in stream]
    await rig.assert_empty()


async def test_stalled_requests_cannot_keep_the_blocks(qwen):
    small = {"kv_cache_tokens": 96}
    rig = Rig(qwen, stages={"thinker": small, "talker": small}, flow={"tokens_ahead": 20})
    stream = rig.stream(endless(tokens=50, frames=50))
    first = asyncio.ensure_future(anext(stream))
    await rig.until(lambda: first.done() and sent(rig, "talker", "codes") >= 19)
    request = endless("Another", tokens=50, frames=50)
    reply = await rig.one(request)
    assert rig.stage("thinker").stats()["preemptions"] and rig.stage("talker").stats()["preemptions"]
    assert_equal(qwen, request, reply, await Rig(qwen).one(request))
    await stream.aclose()
    await rig.assert_empty()


async def test_past_the_limit_the_answer_is_overloaded(qwen3):
    rig = Rig(qwen3, flow={"max_requests": 3})
    replies = await rig.run(*[greedy()] * 30)
    assert [type(reply) for reply in replies] == [Reply] * 3 + [Overloaded] * 27
    await rig.assert_empty()


@pytest.mark.parametrize(
    ("stage", "request_", "param"),
    [
        ("thinker", greedy("x" * 70), "messages"),
        ("thinker", greedy(tokens=60), "max_tokens"),
        ("talker", greedy("x" * 70), "messages"),
        ("talker", greedy(frames=60), "max_tokens"),
        ("talker", Request(say="x" * 30, speak=True), "messages"),
    ],
)
async def test_a_request_that_can_never_fit_is_refused_before_any_event(qwen3, stage, request_, param):
    rig = Rig(qwen3, stages={stage: {"kv_cache_tokens": 64}})
    first = asyncio.ensure_future(anext(rig.stream(request_)))
    await rig.until(first.done)
    assert isinstance(first.exception(), ContextOverflow) and first.exception().param == param
    await rig.assert_empty()


async def test_an_answer_with_no_limit_ends_where_the_cache_does(qwen):
    small = {"kv_cache_tokens": 64}
    request = replace(endless(), thinker=Sampling(temperature=0, ignore_eos=True), talker=Sampling(ignore_eos=True))
    reply = await Rig(qwen, stages={"thinker": small, "talker": small}).one(request)
    assert (reply.finish_reason, reply.prompt_tokens + reply.completion_tokens) == ("length", 63)


async def test_one_seed_fixes_every_stage(qwen):
    rig, brief = Rig(qwen), {"thinker": Sampling(max_tokens=8), "talker": Sampling(max_tokens=10), "speak": True}
    requests = [
        Request([Message("user", "Hi")], seed=seed, return_codes=True, **brief) for seed in (5, 5, 6, None, None)
    ]
    first, again, *others = [await rig.one(request) for request in requests]
    assert (first.token_ids, first.codes) == (again.token_ids, again.codes)
    assert abs(first.audio.samples - again.audio.samples).max() < 1e-4
    assert len({str(reply.codes) for reply in (first, *others)}) == 4


@pytest.mark.parametrize(
    ("make", "param"),
    [
        (lambda: Sampling(temperature=float("nan")), "temperature"),
        (lambda: Sampling(max_tokens=0), "max_tokens"),
        (lambda: Sampling(top_k=1.5), "top_k"),
        (lambda: Sampling(stop=[""]), "stop"),
        (lambda: Message("robot", "Hi"), "role"),
        (lambda: Message("user", "\ud800"), "content"),
        (lambda: Message("user", [b"bytes"]), "content"),
        (lambda: Request([]), "messages"),
        (lambda: Request(["Hi"]), "messages"),
        (lambda: Request(say="Hi", request_id="a\nb"), "request_id"),
    ],
)
def test_bad_values_name_their_field(make, param):
    with pytest.raises(BadRequest) as refusal:
        make()
    assert refusal.value.param == param


def test_the_emptiest_buffer_is_served_first_and_a_full_one_waits():
    def served(*buffers):
        now = time.monotonic()
        return [task.left for task in most_urgent([SimpleNamespace(due=now + left, left=left) for left in buffers])]

    assert served(2, 60, -1, 0.1) == [-1, 0.1, 2]
    assert served(60, 30) == [30, 60]


async def test_a_brake_pauses_only_its_own_request(toy_models):
    rig, own_brake = Rig(toy_models["buzzer"]), Brake()
    request = Request(say="word " * 200, speak=True, seed=0)
    other = rig.begin(request)
    brake.set(own_brake)
    braked = rig.begin(request)
    await rig.until(lambda: len(rig.stage("talker").tasks) == 2)
    own_brake.pause(60)
    await rig.until(other.done)
    await rig.idle()
    assert not braked.done()
    own_brake.pause(0)
    await rig.until(braked.done)
    assert braked.result().audio.seconds == other.result().audio.seconds
