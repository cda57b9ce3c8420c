"""Tools, schemas and log-probabilities through the whole pipeline, on the tiny checkpoints."""

import asyncio
import json
import threading
from dataclasses import replace

import jsonschema
import pytest
import torch
from transformers import Qwen3OmniMoeThinkerForConditionalGeneration

from ray_omni import BadRequest, Message, Reply, Request, Sampling, Tool
from ray_omni.pipeline.protocol.messages import Chunk
from ray_omni.stages.streams import ANSWER_HIDDEN_STATES, SPEECH_TEXT
from ray_omni.text.chat import grammar
from ray_omni.text.chat.answer_format import AnswerFormat
from tests.support.answers import CLOCK, SCHEMAS, WEATHER, record, script
from tests.support.equality import assert_same
from tests.support.rig import Rig, prompt_of

QUESTION = [Message("user", "Rain?")]
FORECAST = '{"city": "Köln", "days": 1, "unit": "C"}'
CALL = f'<tool_call>\n{{"name": "weather", "arguments": {FORECAST}}}\n</tool_call>'
CIRCULAR = record(x={"$ref": "#/$defs/a"}) | {
    "$defs": {"a": {"$ref": "#/$defs/b"}, "b": {"allOf": [{"$ref": "#/$defs/a"}]}}
}


def held_to(schema, seed=0, **more):
    return Request(QUESTION, schema=schema, seed=seed, thinker=Sampling(temperature=1, max_tokens=400), **more)


def forced(seed):
    return replace(held_to(None, seed), tools=[WEATHER], tool_choice=WEATHER)


def calls(reply):
    return [(call.name, call.arguments) for call in reply.tool_calls]


@pytest.fixture
async def rig(qwen3):
    return Rig(qwen3)


@pytest.mark.slow
async def test_two_hundred_sampled_answers_all_validate(rig):
    filters = [{}, {"top_k": 5}, {"top_p": 0.5}, {"repetition_penalty": 1.5}, {"temperature": 5, "top_k": 0}]
    requests = [held_to(SCHEMAS[n % len(SCHEMAS)], n) for n in range(200)]
    requests = [replace(r, thinker=replace(r.thinker, **filters[n % 5])) for n, r in enumerate(requests)]
    replies = await rig.run(*requests[:100]) + await rig.run(*requests[100:])
    for request, reply in zip(requests, replies, strict=True):
        assert reply.finish_reason == "stop"
        jsonschema.validate(json.loads(reply.text), request.schema, format_checker=jsonschema.FormatChecker())
    assert len({reply.text for reply in replies}) > 100
    await rig.assert_empty()


async def test_a_grammar_changes_no_other_request_in_its_batch(rig):
    free = Request(QUESTION, seed=1, thinker=Sampling(temperature=1, max_tokens=30))
    alone = await rig.one(free), await rig.one(forced(2))
    rig.runner("thinker").looks_ahead = True  # As on a GPU.
    together = await rig.run(free, forced(2))
    assert [reply.token_ids for reply in together] == [reply.token_ids for reply in alone]
    assert (together[1].text, together[1].finish_reason) == ("", "tool_calls")
    jsonschema.validate(json.loads(together[1].tool_calls[0].arguments), WEATHER.parameters)


@pytest.mark.parametrize("split", [False, pytest.param(True, marks=pytest.mark.slow)])
async def test_a_half_written_call_resumes_exactly_after_a_crash(qwen3, split):
    rig = Rig(qwen3, stages={"thinker": {"prefill": {}}} if split else {})
    expected = await rig.one(forced(3))
    events = []

    async def read():
        async for event in rig.stream(forced(3)):
            events.append(event)

    reading = asyncio.create_task(read())
    for tokens in 5, 30, len(expected.token_ids) - 8:  # In the opening, in the name and in the arguments.
        await rig.until(lambda: sum(len(getattr(e, "token_ids", ())) for e in events) >= tokens)  # noqa: B023
        rig.crash("thinker")
        await rig.until(lambda: rig.stage("thinker").counters["steps"])
    await rig.until(reading.done)
    deltas = [call for event in events[1:-1] for call in event.tool_calls]
    assert rig.failovers["thinker"] == 3 and len({(delta.id, delta.name) for delta in deltas}) == 1
    assert "".join(delta.arguments for delta in deltas) == expected.tool_calls[0].arguments
    assert [token for event in events[1:-1] for token in event.token_ids] == expected.token_ids


@pytest.mark.slow
async def test_a_grammar_resumes_exactly_after_preemption(qwen3, rig):
    requests = [held_to(SCHEMAS[4], seed) for seed in range(4)]
    expected = await rig.run(*requests)
    room = (2 * expected[0].prompt_tokens + 48) // 16 * 16
    small = Rig(qwen3, stages={"thinker": {"kv_cache_tokens": room, "prefix_caching": False}})
    requests = [replace(request, thinker=replace(request.thinker, max_tokens=100)) for request in requests]
    assert [reply.text for reply in await small.run(*requests)] == [reply.text for reply in expected]
    assert small.stage("thinker").stats()["preemptions"]


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "integer", "minimum": 3, "maximum": 1}, "minimum"),
        ({"$ref": "#"}, "no value"),
        (CIRCULAR, "leads back to itself"),
        ({"$ref": "other.json"}, "other.json"),
        pytest.param({"type": "array", "minItems": 10**9}, "too much time or memory", marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
async def test_a_schema_that_cannot_be_used_is_refused_before_any_stage_sees_it(rig, schema, cause):
    rig.held = {"thinker"}
    (error,) = await rig.run(held_to(schema))
    assert isinstance(error, BadRequest) and error.param == "schema" and cause in error.message
    assert not rig.workers["thinker"].report()["leases"]


@pytest.mark.slow
async def test_a_tool_whose_references_go_in_a_circle_is_refused_before_the_stream_starts(qwen):
    with pytest.raises(BadRequest, match="leads back to itself") as refusal:
        await anext(Rig(qwen).stream(Request(QUESTION, tools=[Tool("f", parameters=CIRCULAR)])))
    assert refusal.value.param == "tools"


@pytest.mark.slow
@pytest.mark.parametrize("odd", [{"type": "array", "uniqueItems": True}, {"type": "string", "pattern": "(?!x)"}])
async def test_only_a_strict_tool_is_refused_for_what_cannot_be_enforced(rig, odd):
    tool = Tool("f", parameters=record(x=odd))
    request = Request(QUESTION, tools=[tool], thinker=Sampling(max_tokens=2))
    loose, strict = await rig.run(request, replace(request, tools=[replace(tool, strict=True)]))
    assert isinstance(loose, Reply) and isinstance(strict, BadRequest)


async def test_others_go_on_while_a_grammar_compiles(rig, monkeypatch):
    may_end, compile_it = threading.Event(), grammar.LLMatcher
    monkeypatch.setattr(grammar, "LLMatcher", lambda *a, **k: may_end.wait(60) and compile_it(*a, **k))
    slow = rig.begin(held_to(SCHEMAS[1]))
    await rig.until(lambda: rig.stage("thinker").tasks)
    assert isinstance(await rig.one(Request(QUESTION, thinker=Sampling(max_tokens=5))), Reply) and not slow.done()
    may_end.set()
    await rig.until(slow.done)
    jsonschema.validate(json.loads(slow.result().text), SCHEMAS[1])


async def test_the_talker_gets_only_the_words_and_each_words_own_hidden_state(qwen, monkeypatch):
    rig, sent = Rig(qwen), {SPEECH_TEXT: [], ANSWER_HIDDEN_STATES: []}
    monkeypatch.setattr(rig.family.thinker.chat, "_reasoning", ("<think>", "</think>"))
    # Qwen2.5-Omni's own calls are made by the choice step, which leaves no markup among the words.
    monkeypatch.setattr(rig.family.thinker.chat._tools, "is_native", True)
    tokenizer, thought = rig.family.thinker.chat.tokenizer, "<think>Hm.</think>\n"
    written = f"{thought}Wait é.{CALL}"
    request = Request(QUESTION, speak=True, seed=0, tools=[WEATHER, CLOCK], talker=Sampling(max_tokens=20))

    def note(address, message):
        if isinstance(message, Chunk) and message.stream in sent:
            sent[message.stream] += message.items
        return [message]

    script(rig, written)
    rig.tamper = note
    reply = await rig.one(request)
    assert (reply.reasoning, reply.text, calls(reply)) == ("Hm.", "Wait é.", [("weather", FORECAST)])
    assert [token for token, _ in sent[SPEECH_TEXT]] == tokenizer.encode(reply.text)

    if rows := list(sent[ANSWER_HIDDEN_STATES]):
        # With no markup to look for, the same tokens are all spoken, and so give a state for every position.
        sent[ANSWER_HIDDEN_STATES].clear()
        with monkeypatch.context() as patch:
            patch.setattr(rig.family.thinker.chat, "answer_format", lambda *_: AnswerFormat())
            await rig.one(request)
        first, every = len(tokenizer.encode(thought)), sent[ANSWER_HIDDEN_STATES]
        assert len(every) == len(tokenizer.encode(written))
        assert torch.equal(torch.stack(rows), torch.stack(every[first : first + 8]))
    assert bool(rows) == ("qwen25" in str(qwen))

    call = rig.begin(request)
    before = rig.stage("thinker").counters["sent_answer"]
    await rig.until(lambda: rig.stage("thinker").counters["sent_answer"] > before + len(thought) + 30)
    rig.crash("thinker")
    script(rig, written)
    await rig.until(call.done)
    assert_same(call.result(), reply)
    assert calls(call.result()) == calls(reply) and rig.failovers["thinker"]


async def test_an_answer_that_is_only_a_call_has_no_sound(qwen):
    rig = Rig(qwen)
    reply = await rig.one(replace(forced(0), speak=True))
    assert reply.audio is None and reply.finish_reason == "tool_calls"
    await rig.assert_empty()


async def test_log_probabilities_are_those_of_transformers(qwen3, rig):
    request = Request(QUESTION, seed=0, logprobs=3, thinker=Sampling(temperature=2, repetition_penalty=2, max_tokens=6))
    reply, plain, fewer = await rig.run(request, replace(request, logprobs=None), replace(request, logprobs=0))
    assert reply.token_ids == plain.token_ids and not plain.logprobs
    assert list(fewer.logprobs) == [replace(entry, top=[]) for entry in reply.logprobs]
    model = Qwen3OmniMoeThinkerForConditionalGeneration.from_pretrained(qwen3)
    tokens = prompt_of(rig.family, QUESTION).token_ids + reply.token_ids
    expected = model(torch.tensor([tokens])).logits[0, -7:-1].log_softmax(-1)
    for entry, token, row in zip(reply.logprobs, reply.token_ids, expected, strict=True):
        assert [entry.token_id, *(top.token_id for top in entry.top)] == [token, *row.topk(3).indices.tolist()]
        assert all(abs(own.logprob - row[own.token_id]) < 1e-4 for own in (entry, *entry.top))
    assert b"".join(entry.utf8 for entry in reply.logprobs).decode(errors="replace") == reply.text


async def test_log_probabilities_under_a_grammar_share_out_what_it_allows(rig):
    reply = await rig.one(held_to({"type": "boolean"}, logprobs=5))
    first = reply.logprobs[0]
    assert {top.utf8 for top in first.top} == {b"t", b"f"}
    assert torch.tensor([top.logprob for top in first.top]).exp().sum() == pytest.approx(1)
