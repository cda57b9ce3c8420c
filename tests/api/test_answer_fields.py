"""A field that would change the answer reaches the service, or gets an error that names it."""

import pytest

from ray_omni import Sampling
from ray_omni.config import parse_config
from ray_omni.local import open_pipeline
from tests.api.harness import Scripted, refusal, serving

SAMPLING = {"temperature": 0.5, "top_p": 0.9, "top_k": 7, "repetition_penalty": 1.2, "presence_penalty": 0.3}
SAMPLING |= {"frequency_penalty": 0.4, "stop": ["end"], "stop_token_ids": [5], "ignore_eos": True}


async def respond(api, **fields):
    return await api.http.post("/v1/responses", json={"input": "Hi"} | fields)


async def test_responses_take_the_sampling_fields_of_chat(api, service):
    await api.chat(**SAMPLING, max_tokens=3, seed=1, timeout_s=9)
    await respond(api, **SAMPLING, max_output_tokens=3, seed=1, timeout_s=9)
    given = [(request.thinker, request.seed, request.timeout_s) for request in service.requests]
    assert given == [(Sampling(**SAMPLING, max_tokens=3), 1, 9)] * 2


async def test_a_messages_name_reaches_the_service(api, service):
    turns = [{"role": "user", "content": "a", "name": "Ann"}, {"role": "assistant", "content": "b", "name": "Max"}]
    await api.chat(messages=turns)
    await respond(api, input=turns)
    assert [[message.name for message in request.messages] for request in service.requests] == [["Ann", "Max"]] * 2


async def test_what_cannot_be_honoured_is_refused_by_name(api):
    both = {
        "logit_bias": {"logit_bias": {"5": 100}},
        "min_p": {"min_p": 0.1},
        "n": {"n": 2},
        "guided_regex": {"guided_regex": "a+"},
        "thinking_token_budget": {"thinking_token_budget": 0},
        "skip_special_tokens": {"skip_special_tokens": False},
        "documents": {"documents": [{"text": "a"}]},
        "tools[0].defer_loading": {"tools": [{"name": "f", "defer_loading": True}]},
    }
    chat = {"mm_processor_kwargs.fps": {"mm_processor_kwargs": {"fps": 1}}}
    responses = {
        "max_tokens": {"max_tokens": 5},
        "response_format": {"response_format": {"type": "json_object"}},
        "modalities": {"modalities": ["audio"]},
        "reasoning.context": {"reasoning": {"context": "current_turn"}},
        "prompt_cache_options.prewarm": {"prompt_cache_options": {"prewarm": True}},
        "top_k": {"top_k": -5},
    }
    for param, fields in (both | chat).items():
        assert refusal(await api.chat(**fields))["param"] == param
    for param, fields in (both | responses).items():
        assert refusal(await respond(api, **fields))["param"] == param


async def test_values_that_change_nothing_are_accepted(api):
    harmless = {"logit_bias": {}, "n": 1, "min_p": 0, "stop": None, "modalities": ["text"], "store": True}
    reasoning = {"effort": "low", "mode": None, "context": "auto", "summary": "auto"}
    assert (await respond(api, **harmless, reasoning=reasoning, prompt_cache_options={"ttl": "30m"})).is_success


def retention(ratio, limit=None):
    limits = {"token_limits": {"post_instructions": limit}} if limit else {}
    return {"type": "retention_ratio", "retention_ratio": ratio, **limits}


@pytest.mark.parametrize(
    ("context", "truncation", "turns_seen"),
    [
        # A turn has 10 tokens and the instructions have 20, which the limit leaves out.
        (1000, retention(0.5, 40), [1, 2, 3, 4, 2, 3, 4, 2]),
        (1000, retention(1, 40), [1, 2, 3, 4, 4, 4, 4, 4]),
        (1000, retention(0, 40), [1, 2, 3, 4, 1, 2, 3, 4]),
        (1000, retention(0.5, 5), [1] * 8),
        # A quarter of this context is kept for the answer, which leaves 52 tokens for turns.
        (96, retention(0.6), [1, 2, 3, 4, 5, 3, 4, 5]),
        (96, retention(0.6, 500), [1, 2, 3, 4, 5, 3, 4, 5]),
    ],
)
async def test_a_realtime_conversation_over_its_limit_keeps_its_retention_ratio(context, truncation, turns_seen):
    service = Scripted(context=context)
    async with serving(service) as api, api.realtime(instructions="rule " * 20, truncation=truncation) as call:
        assert call.seen("session.updated")[0].session.truncation.retention_ratio == truncation["retention_ratio"]
        for turn, expected in enumerate(turns_seen):
            await call.type(f"{turn} " * 10)
            response = await call.answer()
            assert response.usage.input_tokens == 20 + 10 * expected
            assert service.requests[-1].messages[-1].parts[-1] == f"{turn} " * 10
            await call.sdk.conversation.item.delete(item_id=response.output[0].id)
            await call.until("conversation.item.deleted")
        assert len(call.seen("conversation.item.deleted")) == 2 * len(turns_seen) - turns_seen[-1]


async def test_a_bad_retention_ratio_is_refused_by_name(api):
    async with api.realtime() as call:
        await call.sdk.session.update(session={"type": "realtime", "truncation": retention(2)})
        assert (await call.until("error")).error.param == "session.truncation.retention_ratio"


async def test_the_fields_change_the_answer_of_a_real_pipeline(qwen3):
    async with open_pipeline(parse_config({"model": str(qwen3)})) as service, serving(service) as api:

        async def text(**fields):
            response = await api.sdk.responses.create(input="Hi", max_output_tokens=30, extra_body=fields)
            return response.output_text

        greedy = await text(temperature=0)
        assert await text(temperature=2, seed=1, top_k=1) == greedy != await text(temperature=2, seed=1)
        assert await text(temperature=0, presence_penalty=-2) != greedy
        stop = [letter for letter in greedy if letter.isascii() and letter.isalnum()][-1]
        assert await text(temperature=0, stop=stop) == greedy.partition(stop)[0]
        named = await text(temperature=0, input=[{"role": "user", "content": "Hi", "name": "Ann"}])
        assert named == await text(temperature=0, input="Ann: Hi") != greedy

        settings = {"output_modalities": ["text"], "max_output_tokens": 1, "truncation": retention(0, 1)}
        async with api.realtime(**settings) as call:
            lengths = []
            for _ in range(3):
                await call.type("Tell me about the sea.")
                lengths.append((await call.answer()).usage.input_tokens)
        assert lengths == lengths[:1] * 3
