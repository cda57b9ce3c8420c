"""A request is admitted before any work is done for it, and an ingress that stops says so."""

import asyncio
import os
import signal
import time
from contextlib import asynccontextmanager
from functools import partial

import pytest
import websockets

from ray_omni import Audio, Message, Overloaded, Request
from ray_omni.api import loader
from ray_omni.common.errors import OmniError
from ray_omni.media.processes import run_in_process
from tests.api.harness import audio_part, events, eventually, refusal, serving, url_part
from tests.media.files import audio_file, grey, image_file, tone
from tests.support.rig import Rig
from tests.support.samples import endless, greedy
from tests.support.wire import chat_body

PHOTO = [url_part("image", image_file(grey(9, 100, 100)))]
ENDLESS = {"ignore_eos": True, "max_tokens": 20_000}


@asynccontextmanager
async def served(model, **flow):
    """The real pipeline behind the real routes. It moves only when the test turns it."""
    rig = Rig(model, flow=flow)
    async with serving(rig) as api:
        yield rig, api


@pytest.fixture
def decoded(monkeypatch):
    """Gets an entry as each decode begins."""
    jobs = []
    monkeypatch.setattr(loader, "run_in_process", lambda job: jobs.append(job) or run_in_process(job))
    return jobs


async def test_a_request_past_the_limit_is_refused_before_its_media_are_decoded(qwen3, decoded):
    async with served(qwen3, max_requests=1) as (rig, api):
        outcomes = []
        rig.on_outcome = lambda outcome, timings: outcomes.append(outcome)
        first = asyncio.create_task(api.chat(PHOTO, max_tokens=2))
        await eventually(lambda: decoded)
        assert refusal(await api.chat(PHOTO), 429)["code"] == "overloaded"
        assert len(decoded) == 1
        await rig.until(first.done)
        assert first.result().status_code == 200 and outcomes == ["overloaded", "length"]
        await rig.assert_empty()


async def test_media_wait_while_others_fill_the_budget_and_text_does_not(qwen3, decoded):
    async with served(qwen3, max_media_bytes=20_000) as (rig, api):
        holder = asyncio.create_task(api.chat(PHOTO, **ENDLESS))
        await rig.until(lambda: rig.stage("thinker").tasks)
        assert (await api.http.get("/v1/status")).json()["ingress"]["media_bytes"] > 30_000
        waiters = [asyncio.create_task(api.chat(PHOTO, max_tokens=2)) for _ in range(3)]
        await eventually(lambda: rig.in_flight == 4)
        text = asyncio.create_task(api.chat(max_tokens=2))
        await rig.until(text.done)
        assert text.result().status_code == 200 and len(decoded) == 1
        waiters.pop(0).cancel()
        holder.cancel()
        await rig.until(lambda: all(waiter.done() for waiter in waiters))
        assert [waiter.result().status_code for waiter in waiters] == [200, 200]
        await rig.assert_empty()
        assert rig.admission.media_bytes == 0


async def test_a_python_callers_media_are_under_the_same_budget(qwen3):
    rig = Rig(qwen3, flow={"max_media_bytes": 1000, "stall_timeout_s": 0.5})
    holder = rig.begin(endless("image", frames=0))
    await rig.until(lambda: rig.stage("thinker").tasks)
    large, small = await rig.run(Request([Message("user", Audio(tone(25, 48_000), 48_000))]), greedy("audio"))
    assert isinstance(large, Overloaded) and "max_media_bytes" in str(large) and small.token_ids
    holder.cancel()
    await rig.assert_empty()


async def test_only_two_requests_are_prepared_at_once(api, service, monkeypatch):
    running, most = set(), []

    async def counted(job):
        running.add(job)
        most.append(len(running))
        await asyncio.sleep(0.05)
        running.remove(job)
        return job()

    monkeypatch.setattr(loader, "run_in_process", counted)
    replies = await asyncio.gather(*(api.chat([audio_part(audio_file(tone(0.2, 8000), 8000))]) for _ in range(8)))
    assert {reply.status_code for reply in replies} == {200} and max(most) == 2


async def test_a_decoder_that_dies_or_is_abandoned_harms_no_other():
    pid = await run_in_process(os.getpid)
    assert pid != os.getpid() and await run_in_process(os.getpid) == pid
    with pytest.raises(OmniError, match="ended unexpectedly"):
        await run_in_process(partial(os.kill, pid, signal.SIGKILL))
    pid = await run_in_process(os.getpid)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(run_in_process(partial(time.sleep, 600)), 0.2)
    await eventually(lambda: not os.path.exists(f"/proc/{pid}"))
    assert await run_in_process(partial(pow, 2, 3)) == 8


async def test_a_decoder_does_without_torch():
    def imported():
        import sys

        import ray_omni.media.decode  # noqa: F401

        return "torch" in sys.modules

    assert not await run_in_process(imported)


async def test_a_drain_refuses_new_work_finishes_what_it_can_and_ends_the_rest_with_an_error(qwen3):
    async with served(qwen3) as (rig, api), api.realtime() as call:
        post = partial(api.http.post, "/v1/chat/completions")
        short = asyncio.create_task(post(json=chat_body(greedy())))
        long = asyncio.create_task(post(json=chat_body(endless(frames=0)) | {"stream": True}))
        await eventually(lambda: rig.in_flight == 2)
        drain = asyncio.create_task(rig.drain(2))
        await asyncio.sleep(0)
        for response in await api.chat(), await api.http.get("/health"):
            assert refusal(response, 503)["code"] == "unavailable" and response.headers["retry-after"]
        await rig.until(short.done)
        await drain
        assert short.result().status_code == 200
        assert events(await long)[-1]["error"]["code"] == "unavailable"
        assert (await call.until("error")).error.code == "unavailable"
        with pytest.raises(websockets.ConnectionClosed, match="1012"):
            await call.sdk.recv_bytes()
        await rig.assert_empty()
