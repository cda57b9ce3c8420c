"""A toy listener and a toy voice around a trained thinker, on real Ray, through SIGKILL."""

import asyncio
from functools import partial

import pytest

from ray_omni import Message, Request, Sampling
from tests.support import speech
from tests.support.buzzer.voice import read_back
from tests.support.cluster import wait_until
from tests.support.hanging import HANGING
from tests.support.hearing import CPU_DEFAULT

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not speech.INSTALLED, reason=speech.WHY_SKIPPED)]


@pytest.fixture
def service(deploy, toy_models):
    stages = {"listener": {"model": toy_models["ticker"]}, "talker": {"model": toy_models["buzzer"], "max_requests": 4}}
    return deploy(CPU_DEFAULT, stages=stages, **HANGING)


@pytest.mark.parametrize(("pool", "stream", "items"), [("listener", "transcripts", 1), ("talker", "audio", 2000)])
def test_a_spoken_question_is_answered_through_a_kill(service, pool, stream, items):
    recording = speech.read_aloud()[0].audio
    sampling = Sampling(temperature=0, max_tokens=16, ignore_eos=True)
    ask = partial(service.client.generate, Request([Message("user", [recording])], speak=True, thinker=sampling))
    reply = service.call_through_a_kill(pool, ask, stream, items)
    undisturbed = ask()
    assert (reply.transcripts, reply.text) == (undisturbed.transcripts, undisturbed.text)
    times = [int(word.removeprefix("t")) for word in reply.transcripts[0].split()]
    assert times == sorted(set(times)) and times[0] < 100 and times[-1] > 100 * (recording.seconds - 1)
    assert read_back(reply.audio) == reply.text


async def test_long_readings_leave_a_place_free_in_the_stage(service):
    long = Request(say="On and on. " * 20_000, speak=True)
    readings = [asyncio.create_task(service.client.generate_async(long)) for _ in range(6)]
    await asyncio.to_thread(wait_until, lambda: service.status()["ingress"]["in_flight"] == 6)
    await asyncio.to_thread(wait_until, lambda: service.total("talker", "leases") >= 3)
    reply = await service.client.generate_async(Request(say="Hello.", speak=True))
    assert read_back(reply.audio) == "Hello." and not any(reading.done() for reading in readings)
    for reading in readings:
        reading.cancel()
    await asyncio.to_thread(wait_until, service.is_idle)
