"""A remote thinker, against a stand-in for its endpoint. tests/vllm/test_as_remote.py has a real one."""

import base64
import io
import json
import logging
import threading

import numpy as np
import PIL.Image
import pytest

from ray_omni import Message, Request
from ray_omni.common.errors import ConfigError
from ray_omni.config import parse_config
from ray_omni.models.registry import open_family
from tests.api.harness import events, eventually, refusal, serving_rig, url_part
from tests.api.test_turn_taking import pcm, settle, silence
from tests.media.files import image_file
from tests.support import speech
from tests.support.answers import WEATHER
from tests.support.endpoint import CUT, STALL, Refusal, call, delta, endpoint, words
from tests.support.equality import assert_same
from tests.support.rig import Rig

KEY = "sk-not-a-real-key"
USAGE = {"prompt_tokens": 21, "completion_tokens": 8, "prompt_tokens_details": {"cached_tokens": 16}}


@pytest.fixture
def upstream(monkeypatch):
    monkeypatch.setenv("RAY_OMNI_THINKER_API_KEY", KEY)
    with endpoint() as server:
        yield server


@pytest.fixture
def rig_for(upstream, toy_models):
    def make(**keys):
        parts = {"listener": {"model": toy_models["ticker"]}, "talker": {"model": toy_models["buzzer"]}}
        return Rig("large-model", stages={"thinker": {"base_url": upstream.url, **keys}, **parts})

    return make


@pytest.fixture
def serve(rig_for):
    return lambda **keys: serving_rig(rig_for(**keys))


async def test_reasoning_text_calls_and_usage_come_back_whole_and_streamed(serve, upstream):
    more = delta(tool_calls=[{"index": 0, "function": {"arguments": '"Köln"}'}}])
    answer = [delta(role="assistant"), delta(reasoning="Hm."), delta(content="One\u2028moment.")]
    answer += [call("weather", '{"city": '), more, call("clock"), delta("stop"), {"choices": [], "usage": USAGE}]
    upstream.answer = lambda body: answer
    async with serve() as api:
        options = {"model": "gpt-4o", "messages": [{"role": "user", "content": "Rain?"}]}
        whole = await api.sdk.chat.completions.create(**options)
        async with api.sdk.chat.completions.stream(**options, stream_options={"include_usage": True}) as stream:
            streamed = await stream.get_final_completion()
    for reply in whole, streamed:
        message, usage = reply.choices[0].message, reply.usage
        calls = [(own.function.name, own.function.arguments) for own in message.tool_calls]
        assert (message.reasoning_content, message.content) == ("Hm.", "One\u2028moment.")
        assert (calls, reply.choices[0].finish_reason) == (
            [("weather", '{"city": "Köln"}'), ("clock", "{}")],
            "tool_calls",
        )
        assert (usage.prompt_tokens, usage.completion_tokens, usage.prompt_tokens_details.cached_tokens) == (21, 8, 16)
    assert upstream.bodies[0] == options | {
        "model": "large-model",
        "stream": True,
        "stream_options": {"include_usage": True},
    }


async def test_tools_schemas_pictures_and_settings_are_passed_on(serve, upstream):
    tool = {"type": "function", "function": {"name": "weather", "description": "", "parameters": WEATHER.parameters}}
    asked = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    history = [
        {"role": "assistant", "content": None, "tool_calls": [asked]},
        {"role": "tool", "tool_call_id": "c1", "content": "Dry."},
    ]
    picture = url_part("image", image_file(np.full((20, 30, 3), 200, np.uint8), "PNG"))
    fields = {"tools": [tool], "tool_choice": {"type": "function", "function": {"name": "weather"}}, "temperature": 0}
    fields |= {
        "seed": 7,
        "stop": ["x"],
        "max_completion_tokens": 9,
        "reasoning_effort": "low",
        "parallel_tool_calls": False,
    }
    fields["response_format"] = {"type": "json_schema", "json_schema": {"name": "answer", "schema": WEATHER.parameters}}
    async with serve(extra_body={"service_tier": "fast"}) as api:
        (await api.chat(messages=[{"role": "user", "content": [picture]}, *history], **fields)).raise_for_status()
    [body] = upstream.bodies
    assert {name: body[name] for name in fields} == fields and body["service_tier"] == "fast"
    assert body["messages"][1:] == history
    sent = PIL.Image.open(
        io.BytesIO(base64.b64decode(body["messages"][0]["content"][0]["image_url"]["url"].split(",")[1]))
    )
    assert sent.size == (30, 20) and abs(np.asarray(sent).mean() - 200) < 2


async def test_reasoning_that_is_left_in_the_text_is_not_spoken(rig_for, upstream):
    upstream.answers = [[delta(content="<th"), *words("ink>Let me see.</think> It is noon.")]]
    rig, request = rig_for(), Request([Message("user", "Time?")], speak=True, seed=0)
    thought, plain = await rig.one(request), await rig.one(request)
    assert (thought.reasoning, thought.text) == ("Let me see.", plain.text)
    assert np.array_equal(thought.audio.samples, plain.audio.samples)


async def test_an_answer_goes_on_through_a_crash_and_is_asked_for_once(rig_for, upstream):
    rig, request, may_end = rig_for(), Request([Message("user", "Time?")], speak=True, seed=0), threading.Event()
    text = words("It is noon. The sun is high.")
    upstream.answers = [text, [*text[:4], may_end, *text[4:]]]
    expected = await rig.one(request)
    heard = rig.channel.counters["received_audio"]
    answering = rig.begin(request)
    await rig.until(lambda: rig.channel.counters["received_audio"] > heard)
    rig.crash("talker")
    may_end.set()
    await rig.until(answering.done)
    assert_same(answering.result(), expected)
    assert len(upstream.bodies) == 2 and rig.failovers["talker"] == 1


@pytest.mark.parametrize(
    ("fault", "tries", "status", "code", "cause"),
    [
        (Refusal(429), 2, 429, "overloaded", "rate limit"),
        (Refusal(429, headers={"Retry-After": "30"}), 1, 429, "overloaded", "rate limit"),
        (Refusal(503, f"Down, for {KEY}."), 2, 502, "upstream_error", "503: Down"),
        (Refusal(401, f"Bad key {KEY[:9]}***."), 1, 502, "upstream_error", "refused this server's key"),
        (Refusal(404), 1, 502, "upstream_error", "base_url"),
        (Refusal(400, "No such parameter."), 1, 400, "invalid_request", "No such parameter."),
        (Refusal(400, "The maximum context length is 8."), 1, 400, "context_length_exceeded", "is 8"),
        ([delta(role="assistant"), CUT], 2, 502, "upstream_error", "endpoint"),
        (["<html>"], 2, 502, "upstream_error", "not a chunk"),
        ([STALL], 1, 504, "timeout", "timeout_s"),
    ],
)
async def test_a_fault_before_the_first_token_is_a_status(serve, upstream, caplog, fault, tries, status, code, cause):
    upstream.answer = lambda body: fault
    caplog.set_level(logging.DEBUG, "ray_omni")
    async with serve(retries=1, timeout_s=1 if status == 504 else 60) as api:
        error = refusal(await api.chat(stream=True), status)
        shown = json.dumps(error) + (await api.http.get("/v1/status")).text + caplog.text
    assert (error["code"], len(upstream.bodies)) == (code, tries) and cause in error["message"]
    assert KEY[:9] not in shown and upstream.headers[0]["Authorization"] == f"Bearer {KEY}"


@pytest.mark.parametrize("ending", [[CUT], [], [{"error": {"message": "Out of memory."}}]])
async def test_only_a_fault_before_the_first_token_is_retried(serve, upstream, ending):
    upstream.answers = [Refusal(429), [delta(content="It is"), *ending]]
    async with serve() as api:
        *chunks, last = events(await api.chat(stream=True))
    assert "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks) == "It is"
    assert last["error"]["code"] == "upstream_error" and len(upstream.bodies) == 2


async def test_openais_own_credentials_never_reach_another_endpoint(rig_for, upstream, monkeypatch):
    monkeypatch.delenv("RAY_OMNI_THINKER_API_KEY")
    for name in "OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID":
        monkeypatch.setenv(name, "private")
    await rig_for().one(Request([Message("user", "Hi")]))
    assert "private" not in str(upstream.headers[0])


@pytest.mark.skipif(not speech.INSTALLED, reason=speech.WHY_SKIPPED)
@pytest.mark.parametrize("drafts", [False, True])
async def test_a_call_asks_only_for_real_answers_and_barge_in_closes_the_request(serve, upstream, drafts):
    upstream.answer = lambda body: [delta(content="It is noon. "), STALL]
    said = pcm(speech.prompt("all-circuits-busy-now").audio)
    async with serve(drafts=drafts) as api, api.realtime(instructions="Be brief.") as session:
        await session.say(said + silence(0.35))
        await settle(session)
        if drafts:
            await eventually(lambda: upstream.open_requests)
        assert bool(upstream.bodies) == drafts
        await session.say(silence(0.4))
        await session.until("response.output_audio_transcript.delta")
        assert upstream.open_requests == 1 and (drafts or len(upstream.bodies) == 1)
        await session.say(said[:24_000])
        assert (await session.until("response.done")).response.status == "cancelled"
        await eventually(lambda: not upstream.open_requests)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"base_url": "localhost:8000"}, "expected a URL"),
        ({"base_url": "http://me:hunter2@127.0.0.1/v1"}, "no password"),
        ({"api_key_env": "hunter2"}, "no environment variable"),
        ({"api_key": "hunter2"}, "no such setting"),
        ({"gpus": 1}, "no such setting"),
    ],
)
def test_a_wrong_setting_is_refused_and_not_repeated(keys, cause):
    stages = {
        "thinker": {"base_url": "http://127.0.0.1:9/v1"} | keys,
        "listener": {"model": None},
        "talker": {"model": None},
    }
    with pytest.raises(ConfigError, match=cause) as error:
        open_family(parse_config({"model": "large-model", "stages": stages})).frontend()
    assert "hunter2" not in str(error.value)
