"""The choice step through the whole pipeline, on models whose templates know no tools."""

import json
from dataclasses import replace

import jsonschema
import pytest
import torch

from ray_omni import Message, Request, Sampling, Tool
from ray_omni.pipeline.protocol.messages import Job
from tests.support.answers import SCHEMAS, record, script
from tests.support.hearing import CPU_DEFAULT
from tests.support.rig import Rig
from tests.support.samples import PROMPTS

pytestmark = pytest.mark.slow

PRICE = Tool("get_price", "The price of a treatment.", record(treatment={"type": "string"}))
CALL = ' get_price {"treatment": "cleaning"}\n'


def ask(text, **more):
    return Request([Message("user", text)], tools=[PRICE], thinker=Sampling(temperature=0, max_tokens=40), **more)


def choose(rig, line):
    """Make the choice step write this line, and be sure of it. Answers in words are the model's own."""
    engine = rig.stage("thinker").engine
    tokens, sample = rig.family.thinker.chat.tokenize(line), engine.sampler

    def draw(logits, samplings, histories, positions):
        if torch.isinf(logits).any():  # Only the choice is under a grammar.
            logits[0, tokens[positions[0]]] += 1000
        return sample(logits, samplings, histories, positions)

    engine.sampler = draw


@pytest.fixture
async def rig():
    return Rig(CPU_DEFAULT, stages={"listener": {"model": None}})


def prompts_of(rig):
    """The text of each prompt that the thinker is given from now on."""
    prompts = []

    def note(address, message):
        if isinstance(message, Job) and address == "thinker":
            prompts.append(rig.family.thinker.chat.tokenizer.decode(message.params["prompt"]["token_ids"]))
        return [message]

    rig.tamper = note
    return prompts


async def test_a_call_reaches_the_caller_alone_and_its_result_is_told_in_words(rig):
    prompts, request = prompts_of(rig), ask("How much is a cleaning?", speak=True)
    choose(rig, CALL)
    asked = await rig.one(request)
    [call] = asked.tool_calls
    assert (call.name, call.arguments) == ("get_price", '{"treatment": "cleaning"}')
    assert (asked.text, asked.audio, asked.finish_reason, asked.logprobs) == ("", None, "tool_calls", [])
    assert asked.completion_tokens > 5 and len(prompts) == 1

    # The model would make the same call again.
    result = Message("tool", "$85", tool_call_id=call.id)
    computed = rig.stage("thinker").stats()["computed_tokens"]
    told = await rig.one(replace(request, messages=[*request.messages, asked.message, result]))
    assert told.text and told.audio and not told.tool_calls
    assert "$85" in prompts[-1] and "get_price" not in prompts[-1]
    assert rig.stage("thinker").stats()["computed_tokens"] - computed < asked.prompt_tokens / 2

    # An argument that nobody gave is asked for.
    reply = await rig.one(ask("What are your prices?"))
    assert not reply.tool_calls and "first ask me for the treatment" in prompts[-1]

    cut = await rig.one(replace(request, thinker=Sampling(max_tokens=4)))
    assert (cut.text, cut.tool_calls, cut.finish_reason) == ("", [], "length")
    await rig.assert_empty()


async def test_an_answer_ends_where_the_model_begins_a_note_of_its_own(rig):
    script(rig, "Let me check. [This has just been done: nothing]")
    assert (await rig.one(ask("Any news?", tool_choice="none"))).text == "Let me check. "


async def test_a_crash_in_the_middle_of_the_choice_changes_nothing(rig):
    choose(rig, CALL)
    call = rig.begin(ask("How much is a cleaning?"))
    await rig.until(lambda: rig.channel.counters["received_answer"] >= 4)
    rig.crash("thinker")
    choose(rig, CALL)
    await rig.until(call.done)
    assert [own.arguments for own in call.result().tool_calls] == ['{"treatment": "cleaning"}']
    assert rig.failovers["thinker"] == 1


async def test_an_omni_model_hears_the_clip_in_its_choice_and_its_calls_follow_their_schema(qwen25):
    rig, tool = Rig(qwen25), Tool("f", parameters=SCHEMAS[1])
    choose(rig, ' f {"ok": true, "why": "rain"}\n')
    reply = await rig.one(Request(PROMPTS["audio"], tools=[tool], speak=True))
    jsonschema.validate(json.loads(reply.tool_calls[0].arguments), tool.parameters)
    assert reply.audio is None
