"""The tiny checkpoints through real Ray and HTTP, with one replica of each stage."""

import asyncio
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import httpx
import pytest
from ray import serve

from ray_omni import AudioDelta, BadRequest, Done, Started, TextDelta, TimedOut, cli
from tests.support.cluster import wait_until
from tests.support.equality import assert_equal, assert_matches_reference
from tests.support.hanging import HANGING
from tests.support.samples import clip, endless, greedy, varied
from tests.support.wire import ask, chat_body, read_wav, wav_bytes

pytestmark = pytest.mark.slow


@pytest.fixture
def service(deploy, qwen3):
    service = deploy(qwen3, **HANGING)
    yield service
    wait_until(service.is_idle, 30)


@pytest.mark.parametrize("prompt", ["text", "audio", "image", "turns"])
def test_qwen3_matches_transformers(service, qwen3, prompt):
    request = greedy(prompt, tokens=10, frames=30)
    assert_matches_reference(qwen3, request, ask(service.url, request))


def test_requests_get_what_they_get_alone(service, qwen3):
    requests = varied(16)
    alone = [ask(service.url, request, stream=False) for request in requests]
    with ThreadPoolExecutor(16) as pool:
        together = list(pool.map(lambda request: ask(service.url, request), requests))
    # With five at a time, each joins a batch that is under way.
    with ThreadPoolExecutor(5) as pool:
        staggered = list(pool.map(lambda request: ask(service.url, request), requests))
    for request, expected, *replies in zip(requests, alone, together, staggered, strict=True):
        for reply in replies:
            assert_equal(qwen3, request, reply, expected)


def test_clients_that_share_a_request_id_get_their_own_replies(service, qwen3):
    requests = [replace(greedy(f"Client {n}", 30, 40), request_id="same") for n in range(4)]
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda request: ask(service.url, request), requests))
    assert len({str(reply.codes) for reply in replies}) == 4
    for request, reply in zip(requests, replies, strict=True):
        assert_equal(qwen3, request, reply, service.client.generate(request))


def test_text_never_touches_the_talker(service):
    before = [service.total(pool, "steps") for pool in ("thinker", "talker", "vocoder")]
    assert ask(service.url, greedy(frames=0)).audio is None
    after = [service.total(pool, "steps") for pool in ("thinker", "talker", "vocoder")]
    assert after[0] > before[0] and after[1:] == before[1:]


def test_a_bad_request_names_its_field_and_the_next_works(service):
    refusal = service.http.post("/v1/chat/completions", json=chat_body(greedy(voice="nobody")))
    assert refusal.status_code == 400 and "voice" in refusal.json()["error"]["param"]
    with pytest.raises(BadRequest, match="nobody"):
        service.client.generate(greedy(voice="nobody"))
    assert ask(service.url, greedy()).audio


def test_a_still_vocoder_holds_up_neither_text_nor_the_talker(service):
    (vocoder,) = service.replicas("vocoder")
    streams = [service.client.stream(endless(f"Speaker {n}")) for n in range(2)]
    assert all(isinstance(next(stream), Started) for stream in streams)
    os.kill(vocoder["pid"], signal.SIGSTOP)
    try:
        assert ask(service.url, greedy(frames=0)).token_ids
        for stream in streams:
            frames = 0
            while frames < 300:
                frames += len(getattr(next(stream), "frames", ()))
    finally:
        os.kill(vocoder["pid"], signal.SIGCONT)
        for stream in streams:
            stream.close()


def test_handles_work_from_a_driver_and_from_a_deployment(service, qwen3):
    request = greedy("image")
    events = list(service.handle.options(stream=True).stream.remote(request))
    assert isinstance(events[0], Started) and isinstance(events[-1], Done)
    whole = service.handle.generate.remote(request).result()
    assert "".join(event.text for event in events if isinstance(event, TextDelta)) == whole.text
    assert sum(len(event.samples) for event in events if isinstance(event, AudioDelta)) == len(whole.audio.samples)

    @serve.deployment(ray_actor_options={"num_cpus": 0})
    class Caller:
        async def __call__(self, request):
            from ray_omni.client import Client

            client = Client("omni")
            return await client.generate_async(request), [event async for event in client.stream_async(request)]

    try:
        reply, events = serve.run(Caller.bind(), name="caller", route_prefix=None).remote(request).result()
    finally:
        serve.delete("caller")
    assert_equal(qwen3, request, reply, whole)
    assert events[-1].completion_tokens == whole.completion_tokens


def _has_work(service):
    return service.total("talker", "kv_blocks_used") and service.total("vocoder", "in_flight")


@pytest.mark.parametrize("stream", [True, False])
async def test_a_client_that_leaves_is_aborted_everywhere(service, stream):
    async with httpx.AsyncClient(base_url=service.url, timeout=None) as http:
        call = asyncio.create_task(http.post("/v1/chat/completions", json=chat_body(endless()) | {"stream": stream}))
        await asyncio.to_thread(wait_until, lambda: _has_work(service))
        call.cancel()
    await _assert_aborted(service)


async def test_a_cancelled_handle_call_is_aborted_everywhere(service):
    call = asyncio.create_task(service.client.generate_async(endless()))
    await asyncio.to_thread(wait_until, lambda: _has_work(service))
    call.cancel()
    await _assert_aborted(service)


async def test_a_deadline_aborts_everywhere(service):
    with pytest.raises(TimedOut):
        await service.client.generate_async(replace(endless(), timeout_s=0.5))
    await _assert_aborted(service)


async def _assert_aborted(service):
    before = service.total("talker", "sent_codes")
    await asyncio.to_thread(wait_until, service.is_idle)
    assert service.total("talker", "sent_codes") - before < 5000, "the request ran on"


def test_the_command_line(service, tmp_path, capsys):
    (tmp_path / "in.wav").write_bytes(wav_bytes(clip()))
    options = ["--url", service.url, "--audio", str(tmp_path / "in.wav"), "--max-tokens", "6", "--seed", "3"]
    cli.main(["chat", "What is this?", *options, "--out", str(tmp_path / "out.wav")])
    samples, rate = read_wav((tmp_path / "out.wav").read_bytes())
    assert capsys.readouterr().out.strip() and rate == 24_000 and samples.std() > 0.02
    with pytest.raises(SystemExit, match=r"400.*nobody"):
        cli.main(["chat", "Hi", *options, "--voice", "nobody", "--out", str(tmp_path / "out.wav")])
    cli.main(["status", "--url", service.url])
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[:2] for line in lines[2:]] == [
        [pool, str(service.replicas(pool)[0]["pid"])] for pool in ("thinker", "talker", "vocoder")
    ]
    cli.main(["bench", "--url", service.url, "--requests", "3", "--tokens", "5", "--frames", "9"])
    assert "gapless_s" in capsys.readouterr().out
