"""Spans, from the real routes and pipeline through the real exporter to a collector."""

import asyncio
from dataclasses import replace

import pytest

from ray_omni import Message, Request, TimedOut
from ray_omni.cluster.spans import SpanSender
from ray_omni.common.errors import ConfigError
from ray_omni.config import parse_config
from tests.api.harness import serving
from tests.support.collector import CALLER_ID, TRACE_ID, TRACEPARENT, Collector, attributes
from tests.support.rig import Rig

POOLS = ["counter", "shouter", "weaver"]
SECRET = "myprivatewords"
ERROR = 2


@pytest.fixture
async def rig(toy):
    """`await rig.spans()` is all that the collector has."""
    with Collector() as collector:
        rig, sender = Rig(toy), SpanSender(collector.url, "toy")
        rig.trace = sender.trace

        async def spans():
            await rig.idle()
            await sender.flush()
            assert not any(SECRET.encode() in body.lower() for body in collector.bodies)
            return sorted(collector.spans(), key=lambda span: (span.name != "request", span.name))

        rig.spans = spans
        yield rig


async def chat(rig, api, **headers):
    body = {"messages": [{"role": "user", "content": SECRET}]}
    call = asyncio.create_task(api.http.post("/v1/chat/completions", json=body, headers=headers))
    await rig.until(call.done)
    return call.result().raise_for_status()


async def test_each_stage_has_a_span_under_the_callers(rig):
    async with serving(rig) as api:
        reply = await chat(rig, api, traceparent=TRACEPARENT, tracestate="vendor=1")
    whole, *stages = await rig.spans()
    assert (whole.trace_id.hex(), whole.parent_span_id.hex(), whole.trace_state) == (TRACE_ID, CALLER_ID, "vendor=1")
    own = attributes(whole)
    assert (own["ray_omni.request_id"], own["ray_omni.outcome"]) == (reply.headers["x-request-id"], "stop")
    assert [span.name for span in stages] == POOLS
    for span in stages:
        assert (span.trace_id, span.parent_span_id) == (whole.trace_id, whole.span_id)
        moments = [span.start_time_unix_nano, span.events[0].time_unix_nano, span.end_time_unix_nano]
        assert whole.start_time_unix_nano < moments[0] < moments[1] < moments[2] < whole.end_time_unix_nano
        assert attributes(span)["ray_omni.outcome"] == "finished" and attributes(span)["ray_omni.busy_s"] > 0


async def test_a_caller_may_decline_and_a_missing_or_broken_header_starts_a_trace(rig):
    async with serving(rig) as api:
        await chat(rig, api, traceparent=TRACEPARENT.removesuffix("01") + "00")
        await chat(rig, api)
        await chat(rig, api, traceparent="00-nonsense")
    spans = await rig.spans()
    assert [span.parent_span_id for span in spans if span.name == "request"] == [b"", b""]
    assert len(spans) == 8 and len({span.trace_id.hex() for span in spans} - {TRACE_ID}) == 2


async def test_a_realtime_turn_is_under_its_sockets_traceparent(rig):
    async def talk():
        async with api.sdk.realtime.connect(model=api.model, extra_headers={"traceparent": TRACEPARENT}) as call:
            content = [{"type": "input_text", "text": SECRET}]
            await call.conversation.item.create(item={"type": "message", "role": "user", "content": content})
            await call.response.create(response={"output_modalities": ["text"]})
            while (event := await call.recv()).type != "response.done":
                assert event.type != "error", event

    async with serving(rig) as api:
        await rig.until((turn := asyncio.create_task(talk())).done)
        turn.result()
    assert [(span.name, span.trace_id.hex()) for span in await rig.spans()] == [
        (name, TRACE_ID) for name in ("request", *POOLS)
    ]


async def test_a_lost_replica_and_a_failure_are_marked(rig):
    request = Request([Message("user", 10 * SECRET)])
    call = rig.begin(request)
    await rig.until(lambda: rig.stage("weaver").counters["sent_woven"])
    rig.crash("weaver")
    await rig.until(call.done)
    whole, *stages = await rig.spans()
    found = [(s.name, *map(attributes(s).get, ["ray_omni.attempt", "ray_omni.outcome"]), s.status.code) for s in stages]
    assert [row for row in found if row[3] == ERROR] == [("weaver", 1, "lost", ERROR)] and whole.status.code != ERROR
    assert [row[:3] for row in found if row[1] == 2] == [(pool, 2, "finished") for pool in POOLS]

    rig.held.add("weaver")
    with pytest.raises(TimedOut):
        await rig.one(replace(request, timeout_s=0.2))
    (failed,) = [span for span in await rig.spans() if span.name == "request" and span.status.code == ERROR]
    assert attributes(failed)["error.type"] == "timeout"


def test_an_endpoint_is_a_url_and_there_is_none_by_default():
    assert parse_config({"model": "a"}).otlp_traces_endpoint is None
    with pytest.raises(ConfigError, match="otlp_traces_endpoint"):
        parse_config({"model": "a", "otlp_traces_endpoint": "collector:4318"})
