"""A family from one test file, on real Ray and behind the real routes, with a connector of a user's own."""

import asyncio
import json
import os
import re
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from ray_omni import BadRequest, Message, Request, TextDelta
from ray_omni.cluster import transport
from ray_omni.cluster.ray_internals import replica_names
from tests.api.harness import refusal
from tests.api.raw_call import handshake_refusal, raw_call
from tests.support.cluster import wait_until
from tests.support.collector import TRACEPARENT, Collector
from tests.support.connectors import failed_starts
from tests.support.ports import free_port
from tests.support.toy import assert_woven

pytestmark = pytest.mark.slow

WINDOW = 16
PORT = free_port()
SCALING = {"min": 1, "max": 2, "target": 4, "upscale_delay_s": 3, "downscale_delay_s": 3}
TEXT = "abcdefghij" * 30


@pytest.fixture(scope="module")
def collector():
    with Collector() as running:
        yield running


@pytest.fixture
def service(deploy, toy, collector):
    stages = {"shouter": {"replicas": SCALING}, "weaver": {"replicas": SCALING, "step_s": 0.01}}
    own = {"connector": "tests.support.connectors:Zipped", "otlp_traces_endpoint": collector.url}
    ingress = {"port": PORT, "replicas": SCALING | {"target": 100, "downscale_delay_s": 1}}
    flow = {"tokens_ahead": WINDOW, "max_calls": 2, "read_timeout_s": 2}
    return deploy(toy, stages=stages, ingress=ingress, flow=flow, **own)


def chat(service, text=TEXT, headers=None):
    body = {"messages": [{"role": "user", "content": text}], "stream": True}
    lines = service.http.post("/v1/chat/completions", json=body, headers=headers).raise_for_status().text.splitlines()
    chunks = [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")]
    assert chunks[-1]["choices"][0]["finish_reason"] == "stop"
    assert_woven("".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks), text)


def test_it_is_batched_and_traced(service, collector):
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(chat, [service] * 3, [TEXT] * 3, [{"traceparent": TRACEPARENT}, None, None]))
    assert service.total("weaver", "stepped_requests") > 1.5 * service.total("weaver", "steps")
    wait_until(lambda: len(collector.spans()) == 12, 60)
    traced = [span.name for span in collector.spans() if span.trace_id.hex() in TRACEPARENT]
    assert sorted(traced) == ["counter", "request", "shouter", "weaver"]


def test_it_is_held_to_its_credit_and_survives_a_kill(service):
    def ahead():
        (shouter,), (weaver,) = (replica_names("omni", pool) for pool in ("shouter", "weaver"))
        # In this order, time between the two can only make the difference smaller.
        sent = asyncio.run(transport.ask_report(shouter, 30))["sent_shouted"]
        return sent - asyncio.run(transport.ask_report(weaver, 30))["sent_woven"]

    events, heard, leads = service.client.stream(Request([Message("user", 3 * TEXT)])), [], []
    for event in events:
        heard += [event.text] if isinstance(event, TextDelta) else []
        if len(heard) == 3 and not leads:
            leads = [ahead() for _ in range(10)]
            os.kill(service.busy_pid("shouter"), signal.SIGKILL)
    assert_woven("".join(heard), 3 * TEXT)
    assert 0 < max(leads) <= WINDOW and service.status()["ingress"]["failovers"] == {"shouter": 1}


def test_a_client_sends_text_in_pieces_while_it_reads_the_answer(service):
    answered = threading.Event()

    def pieces():
        assert answered.wait(60)
        yield from TEXT[:80]  # More than the ingress holds unread.

    heard = []
    for event in service.client.stream(Request(say="once"), more=pieces()):
        if isinstance(event, TextDelta):
            heard.append(event.text)
            answered.set()
    assert_woven("".join(heard), "once" + TEXT[:80])


async def test_a_fault_in_the_pieces_reaches_the_client_and_ends_the_request(service):
    async def failing():
        yield "more"
        raise LookupError

    for more, error in (failing(), LookupError), (3, BadRequest):
        with pytest.raises(error):
            [event async for event in service.client.stream_async(Request(say="once"), more=more)]
    with pytest.raises(LookupError):
        await asyncio.to_thread(list, service.client.stream(Request(say="once"), more=failing()))
    wait_until(service.is_idle)


def test_no_header_makes_serves_proxy_fail(service):
    for given in b"caf\xe9", "a\u2028b".encode(), b"x" * 129:
        response = service.http.get("/v1/models", headers={b"X-Request-Id": given})
        assert refusal(response)["param"] == "X-Request-Id"
        assert re.fullmatch(r"[0-9a-f-]{32,}", response.headers["x-request-id"])
    for name in b"X-Request-Timeout-Seconds", b"serve_multiplexed_model_id", b"User-Agent":
        assert service.http.get("/v1/models", headers={name: b"\xe9"}).status_code == 200
    assert service.http.get("/v1/models", headers={"X-Request-Id": "mine 1"}).headers["x-request-id"] == "mine 1"


async def test_the_limits_hold_through_serves_proxy_too(service):
    with socket.create_connection(("127.0.0.1", httpx.URL(service.url).port), 60) as stalled:
        stalled.sendall(b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 2\r\n\r\n{")
        assert b" 408 " in stalled.recv(100)
    async with raw_call(service.url), raw_call(f"http://127.0.0.1:{PORT}"):
        assert (await handshake_refusal(service.url))[0] == 429


@pytest.mark.extended
def test_a_stage_that_fails_to_start_four_times_still_comes_back(service):
    pid = service.replicas("shouter")[0]["pid"]
    (folder := failed_starts(psutil.Process(pid).ppid())).mkdir()
    for number in range(4):
        (folder / str(number)).touch()
    os.kill(pid, signal.SIGKILL)
    chat(service, TEXT[:20])
    folder.rmdir()  # Only an empty one can be removed.


@pytest.mark.extended
def test_the_slow_stage_scales_up_and_back_alone(service):
    """The shouter holds as many requests as the weaver, but they are waiting for credit."""
    enough, shouters = threading.Event(), set()

    def client(_):
        while not enough.is_set():
            chat(service)

    def weavers_at_work():
        shouters.update(replica_names("omni", "shouter"))
        return sum(bool(replica["leases"]) for replica in service.replicas("weaver"))

    with ThreadPoolExecutor(12) as threads:
        results = threads.map(client, range(12))
        try:
            wait_until(lambda: weavers_at_work() == 2, 180)
        finally:
            enough.set()
        list(results)
    # One request at a time is little work, so the second replica goes while requests still run.
    wait_until(lambda: chat(service, TEXT[:100]) or len(replica_names("omni", "weaver")) == 1, 180)
    assert len(shouters) == 1


@pytest.mark.extended
async def test_the_ingress_scales_on_calls_that_come_by_its_own_port_and_shares_that_port(service):
    url = f"http://127.0.0.1:{PORT}"
    pids = set()

    def both_answer():
        pids.add(httpx.get(f"{url}/v1/status", timeout=60).json()["ingress"]["pid"])
        return len(pids) == 2

    async with raw_call(url), raw_call(url):
        await asyncio.to_thread(wait_until, both_answer)
    wait_until(lambda: len(replica_names("omni", "ingress")) == 1)
    async with raw_call(url):
        pass
