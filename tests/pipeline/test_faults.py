"""Crashes, and faults that belong to one request, in process."""

import asyncio
import logging
from dataclasses import replace

import pytest
import torch

from ray_omni import OmniError, Reply
from ray_omni.common.errors import CrashesStage, NumericalError, OutOfMemory
from ray_omni.engines.torch import sampler
from ray_omni.pipeline.protocol.messages import Chunk, Job, Replay
from ray_omni.stages.streams import ANSWER, AUDIO, CODES
from tests.support.equality import assert_equal, assert_same
from tests.support.rig import Rig
from tests.support.samples import greedy, seeded

SPLIT = {"thinker": {"prefill": {}}, "talker": {"prefill": {}}}


@pytest.mark.parametrize("pool", ["thinker_prefill", "thinker", "talker_prefill", "talker", "vocoder"])
async def test_a_crash_changes_nothing(qwen, pool):
    requests = [seeded("turns", 30, 40), greedy("audio", 30, 28, presence_penalty=1.0, frequency_penalty=0.5)]
    rig = Rig(qwen, stages=SPLIT)
    expected = await rig.run(*requests)
    heard = rig.channel.counters["received_audio"]
    calls = list(map(rig.begin, requests))
    if pool.endswith("prefill"):
        rig.held = {pool}
        await rig.until(lambda: rig.workers[pool].report()["leases"] == 2)
        await rig.idle(5)
    else:
        await rig.until(lambda: rig.channel.counters["received_audio"] > heard)
    rig.held = set()
    rig.crash(pool)
    await rig.until(lambda: all(call.done() for call in calls))
    assert rig.failovers[pool]
    for call, undisturbed in zip(calls, expected, strict=True):
        assert_same(call.result(), undisturbed)
    await rig.assert_empty()


@pytest.mark.parametrize(("pool", "stream", "logged"), [("thinker", ANSWER, 4), ("talker", CODES, 27)])
async def test_a_crash_between_two_sends_changes_nothing_that_was_heard(qwen, monkeypatch, pool, stream, logged):
    """The stage's output reaches the next stage but not the ingress, and the retry then samples differently."""
    rig, request = Rig(qwen), seeded("text", 50, 50)
    request = replace(
        request, thinker=replace(request.thinker, ignore_eos=True), talker=replace(request.talker, ignore_eos=True)
    )
    undisturbed = await rig.one(request)
    before = rig.channel.counters["received_audio"]

    def lose(address, message):
        to_log = isinstance(message, Chunk) and address == "ingress" and message.stream == stream
        return [] if to_log and message.offset >= logged else [message]

    rig.tamper = lose
    call = rig.begin(request)
    await rig.until(lambda: rig.channel.counters["received_audio"] - before == len(undisturbed.audio.samples))
    rig.tamper = lambda address, message: [message]
    monkeypatch.setattr(sampler, "draw_id", lambda seed, position: hash((seed, position, 1)) % 2**56)
    rig.crash(pool)
    await rig.until(call.done)
    reply = call.result()
    settled = (lambda r: r.token_ids[:logged]) if stream == ANSWER else (lambda r: r.codes[:logged])
    assert settled(reply) == settled(undisturbed) and reply.codes != undisturbed.codes

    # What was heard is what the final codes sound like, from the first sample to the last.
    def force(address, message):
        talks = isinstance(message, Job) and address == "talker"
        return [replace(message, replays={CODES: Replay(reply.codes, "length")}) if talks else message]

    rig.tamper = force
    assert abs((await rig.one(request)).audio.samples - reply.audio.samples).max() < 1e-4


@pytest.mark.parametrize("logged", [0, 1, 2, 5])
@pytest.mark.parametrize("stream", [ANSWER, CODES])
async def test_no_sound_is_released_past_what_is_logged(qwen3, stream, logged):
    """Frame n is made from token n, so either stream bounds the sound."""
    rig, heard = Rig(qwen3), []

    def lose(address, message):
        to_log = isinstance(message, Chunk) and address == "ingress" and message.stream == stream
        return [] if to_log and message.offset >= logged else [message]

    async def listen():
        async for event in rig.stream(greedy(frames=8)):
            heard.extend(getattr(event, "samples", ()))

    rig.tamper = lose
    call = asyncio.create_task(listen())
    await rig.until(lambda: rig.channel.counters["received_audio"] > 7 * 1920)
    await rig.idle()
    call.cancel()
    assert len(heard) <= logged * 1920 and bool(heard) == bool(logged)


async def test_a_suspect_that_waits_its_turn_gets_no_place_in_a_broken_stage(qwen3):
    rig = Rig(qwen3)
    first, second = (rig.workers["talker"].lease(key, "ingress", alone=True) for key in ("first", "second"))
    await anext(first)
    waiting = asyncio.ensure_future(anext(second, None))
    rig.crash("talker")
    assert await anext(first, None) is None and await waiting is None


async def test_a_request_that_keeps_killing_its_stage_fails_alone(qwen3):
    rig = Rig(qwen3)
    requests = [replace(greedy(f"Request {n}", 20, 30), request_id=str(n)) for n in range(4)]
    expected = await rig.run(*requests)

    def poison():
        if any(task.job.request_id == "2" and task.sent[CODES] > 3 for task in rig.stage("talker").tasks.values()):
            rig.crash("talker")

    replies = await rig.run(*requests, each_turn=poison)
    assert isinstance(replies[2], CrashesStage) and "each time" in str(replies[2])
    for number in (0, 1, 3):
        assert_equal(qwen3, requests[number], replies[number], expected[number])
    await rig.assert_empty()


@pytest.mark.parametrize("address", ["thinker", "talker", "ingress"])
@pytest.mark.slow
async def test_a_lost_object_is_made_again(qwen25, address):
    rig, request = Rig(qwen25, stages=SPLIT), greedy("image", 8, 30)
    expected, lost = await rig.one(request), []

    def lose(to, message):
        if to == address and isinstance(message, Chunk) and message.tensor_bytes and not lost:
            channel = rig.channel if to == "ingress" else rig.workers[to].channel
            lost.append(message)
            channel.receive([message.key], type("Unreadable", (), {"references": [], "body": b"\xc1"})())
            return []
        return [message]

    rig.tamper = lose
    reply = await rig.one(request)
    assert reply.timings["attempts"] == 2
    assert_equal(qwen25, request, reply, expected)


def _is_victim(rig, pool, key):
    return rig.stage(pool).tasks[key].job.request_id == "victim"


def _raise_for_victim(rig, pool, error):
    owner, name = (rig.stage(pool).vocoder, "decode") if pool == "vocoder" else (rig.runner(pool), "_last_states")
    real = getattr(owner, name)

    def faulty(batch, *rest):
        if any(_is_victim(rig, pool, (item.job if pool == "vocoder" else item.seq).key) for item in batch):
            raise error
        return real(batch, *rest)

    setattr(owner, name, faulty)


async def _assert_only_the_victim_fails(rig, folder, kind, **options):
    requests = [greedy("audio"), replace(greedy("image"), request_id="victim"), seeded()]
    replies = await rig.run(*requests, **options)
    assert type(replies[1]) is kind
    replies += await rig.run(requests[0], greedy("image"))
    expected = await Rig(folder).run(*requests)
    for index, number in [(0, 0), (2, 2), (3, 0), (4, 1)]:
        assert isinstance(replies[index], Reply), replies[index]
        assert_equal(folder, requests[number], replies[index], expected[number])
    await rig.assert_empty()
    return replies[1]


@pytest.mark.parametrize("pool", ["thinker", "talker", "vocoder"])
@pytest.mark.parametrize(("raised", "shown"), [(ValueError, OmniError), (torch.OutOfMemoryError, OutOfMemory)])
@pytest.mark.slow
async def test_an_exception_is_its_requests_own(qwen3, caplog, pool, raised, shown):
    rig, secret = Rig(qwen3), "/a/path and " + "a prompt"
    _raise_for_victim(rig, pool, raised(secret))
    with caplog.at_level(logging.INFO, "ray_omni"):
        error = await _assert_only_the_victim_fails(rig, qwen3, shown)
    assert secret not in str(error) and secret not in caplog.text and "request victim" in caplog.text


@pytest.mark.parametrize("pool", ["thinker", "talker", "vocoder"])
async def test_a_device_fault_breaks_the_stage_so_that_it_is_replaced(qwen3, pool):
    rig = Rig(qwen3)
    _raise_for_victim(rig, pool, torch.AcceleratorError("illegal memory access"))
    with pytest.raises(torch.AcceleratorError):
        await rig.run(replace(greedy(), request_id="victim"))


@pytest.mark.parametrize("pool", ["thinker", "talker", "vocoder"])
@pytest.mark.slow
async def test_a_nan_is_its_requests_own_and_leaves_no_trace_in_the_cache(qwen3, pool):
    small = {"kv_cache_tokens": 160, "prefix_caching": False}
    rig = Rig(qwen3, stages={"thinker": small, "talker": small})

    def poison():
        for key, task in rig.stage(pool).tasks.items():
            if _is_victim(rig, pool, key) and pool != "vocoder":
                seq = rig.runner(pool).scheduler.seqs.get(key)
                with torch.inference_mode():
                    rig.runner(pool).cache.kv[:, seq.blocks if seq else []] = torch.nan
            elif _is_victim(rig, pool, key) and task.sent[AUDIO]:
                task.state.carried = task.state.carried * torch.nan

    await _assert_only_the_victim_fails(rig, qwen3, NumericalError, each_turn=poison)
