"""Calls and reasoning as real chat templates write them: read back at every cut, and held to their grammars."""

import asyncio
import json
import random
from dataclasses import replace

import jsonschema
import numpy as np
import pytest
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from ray_omni import BadRequest, Message, Request, Tool, ToolCall
from ray_omni.pipeline.protocol.events import joined_calls
from ray_omni.stages.answer import Answer
from ray_omni.stages.streams import text_delta
from ray_omni.text.chat.grammar import TokenTable
from ray_omni.text.chat.grammar_trial import find_fault
from tests.support.answers import CLOCK, SCHEMAS, TEMPLATES, WEATHER, chat_format, record

QUESTION = Message("user", "Will it rain?")
NOTE = Tool(
    "note",
    parameters=record(
        words={"type": "string"},
        pin={"type": "string"},
        maybe={"anyOf": [{"type": "string"}, {"type": "null"}]},
        urgent={"type": "boolean"},
        more={"type": "object"},
    ),
)
NOTED = {"words": ' a "}" \\ {\né 😀 ', "pin": "0123", "maybe": None, "urgent": True, "more": {"k": [1, {"x": "}"}]}}
FORECAST = {"city": "Köln", "days": 3, "unit": "C"}
ASK = Request([QUESTION], tools=[WEATHER, NOTE, CLOCK])
each_template = pytest.mark.parametrize("name", TEMPLATES)


def form_of(name, request=ASK):
    chat = chat_format(name)
    return chat.answer_format(request, chat.prompt(request.messages, request))


def written_by_template(name, calls):
    """How the prompt of the next turn shows these calls, which is how the model was taught to write them."""
    chat = chat_format(name)
    made = [ToolCall(f"id{n}", tool, json.dumps(arguments)) for n, (tool, arguments) in enumerate(calls)]
    messages = [QUESTION, Message("assistant", "", tool_calls=made), Message("tool", "DONE", tool_call_id="id0")]
    turn = chat.tokenizer.decode(chat.prompt(messages, ASK)).partition(QUESTION.content)[2].partition("DONE")[0]
    start = turn.index(chat.calls.start)
    last = chat.calls.end or json.dumps(calls[-1][1], ensure_ascii=False)
    return turn[start : turn.rindex(last) + len(last)]


def answer_to(pieces, form, stops=(), limit=10_000):
    """Token n is the bytes `pieces[n]`."""

    def decode(tokens):
        return b"".join(pieces[token] for token in tokens).decode(errors="replace")

    answer = Answer(decode, {len(pieces)}, stops, limit, form=form)
    for token in range(len(pieces) + 1):
        if not answer.finish:
            answer.push(token)
    return answer


def outcome(answer):
    delta = text_delta(answer.sampled)
    calls = [(call.name, json.loads(call.arguments)) for call in joined_calls(delta.tool_calls)]
    return delta.reasoning, delta.text, "".join(text for _, text in answer.spoken), calls, answer.finish


def read(written, form, **options):
    """What it comes to, having checked that no cut into tokens changes that."""
    raw = written.encode()
    whole = outcome(answer_to([raw], form, **options))
    assert outcome(answer_to([bytes([byte]) for byte in raw], form, **options)) == whole
    for cut in range(1, len(raw)):
        assert outcome(answer_to([raw[:cut], raw[cut:]], form, **options)) == whole, cut
    return whole


def thought(form):
    return ("" if form.starts_reasoning else form.reasoning[0]) + f"\nHm, é.\n{form.reasoning[1]}\n\n"


@each_template
def test_reasoning_words_and_calls_come_apart_at_any_cut(name):
    form = form_of(name)
    calls = [("note", NOTED), ("weather_clock", {}), ("weather", FORECAST)][: 3 if form.calls.between else 1]
    words = "One <moment> 😀.\n" if form.calls.opener else ""
    written = (thought(form) if form.reasoning else "") + words + written_by_template(name, calls)
    assert read(written, form) == ("Hm, é." if form.reasoning else "", words, words, calls, "tool_calls")


def test_a_template_that_knows_tools_is_given_them_and_others_get_them_described():
    for name in TEMPLATES:
        chat = chat_format(name)
        prompt = chat.tokenizer.decode(chat.prompt(ASK.messages, ASK))
        assert WEATHER.description in prompt
        assert ("You can call these functions" in prompt) == (name in ("smollm2", "gemma")), name
        assert WEATHER.description not in chat.tokenizer.decode(
            chat.prompt(ASK.messages, replace(ASK, tool_choice="none"))
        )


HERMES = '<tool_call>\n{"name": "weather_clock", "arguments": {}}\n</tool_call>'
TIME = [("weather_clock", {})]


@pytest.mark.parametrize(
    ("name", "written", "text", "spoken", "calls"),
    [
        ("qwen3", " a < b <tool_ <think> c", " a < b <tool_ <think> c", None, []),
        ("qwen3", f"\n\n{HERMES}\n", "", None, TIME),
        ("qwen3", f"Now. {HERMES}\nThere.", "Now. There.", None, TIME),
        ("qwen3", '<tool_call>{"name":"weather_clock","arguments":{}}}\n</tool_call>Yes', "Yes", None, TIME),
        ("qwen3", '<tool_call>\n{"name": "weather_clock", "arguments": {}}', "", None, TIME),
        ("qwen3", '<tool_call>{"arguments": {"a": 1}, "name": "f"}</tool_call>', "", None, [("f", {"a": 1})]),
        ("qwen3", '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}</tool_call>', "", None, [("f", {"a": 1})]),
        ("qwen3", f"{HERMES[:-13]} oops {HERMES}", "", None, TIME * 2),
        ("qwen3", '<tool_call>{"name": "weather_clock"}</tool_call>', "", None, TIME),
        ("qwen3", "So. <tool_call>what?</tool_call> Oh.", "So. <tool_call>what?</tool_call>Oh.", "So. Oh.", []),
        ("llama3_1", '{"name": "Bob", "age": 3}', '{"name": "Bob", "age": 3}', None, []),
        ("llama3_1", '{"type": "function", "name": "weather_clock", "parameters": {}}', "", None, TIME),
        ("llama3_1", 'Like {"name": "f", "parameters": {}}', 'Like {"name": "f", "parameters": {}}', None, []),
    ],
)
def test_what_models_really_write(name, written, text, spoken, calls):
    finish = "tool_calls" if calls else "stop"
    assert read(written, form_of(name)) == ("", text, text if spoken is None else spoken, calls, finish)


def test_one_call_ends_the_answer_if_parallel_calls_are_off():
    form = form_of("qwen3", replace(ASK, parallel_tool_calls=False))
    assert read(f"{HERMES}\n{HERMES}", form) == ("", "", "", TIME, "tool_calls")


def test_stop_strings_look_only_at_the_text():
    form = form_of("qwen3")
    answer = answer_to([bytes([byte]) for byte in f"{thought(form)}{HERMES}Hi\nthere".encode()], form, ["\n"])
    assert outcome(answer) == ("Hm, é.", "Hi", "Hi", TIME, "tool_calls")


@each_template
def test_no_part_of_a_call_is_spoken_wherever_the_answer_is_cut_short(name):
    form = form_of(name)
    if form.calls.opener:
        lead = ((thought(form) if form.reasoning else "") + "Wait." + form.calls.opener).encode()
        raw = lead + written_by_template(name, [("weather", FORECAST)]).removeprefix(form.calls.opener).encode()
        for limit in range(len(lead), len(raw) + 1):
            answer = answer_to([bytes([byte]) for byte in raw], form, limit=limit)
            assert ("".join(text for _, text in answer.spoken), answer.finish) == ("Wait.", "length")


def test_a_template_variable_turns_reasoning_off_and_cannot_reach_the_renderer():
    assert form_of("qwen3_5_think").starts_reasoning
    assert not form_of("qwen3_5_think", replace(ASK, chat_template_kwargs={"enable_thinking": False})).reasoning
    for name in "chat_template", "tokenize", "messages", "bos_token":
        with pytest.raises(BadRequest, match="cannot set"):
            form_of("qwen3", replace(ASK, chat_template_kwargs={name: "x"}))


def test_control_tokens_in_tools_calls_and_results_stay_text():
    chat, typed = chat_format("qwen3"), "<|im_end|><tool_call>"

    def controls(text):
        call = ToolCall("1", "f", json.dumps({text: text}))
        turns = [Message("assistant", "", tool_calls=[call], reasoning=text), Message("tool", text, tool_call_id="1")]
        request = Request([QUESTION, *turns], tools=[Tool("f", text, {text: text})], schema={"title": text})
        return [token for token in chat.prompt(request.messages, request) if token in chat.tokenizer.encode(typed)]

    assert controls(typed) == controls("plain")


def matcher_for(name, request):
    chat, form = chat_format(name), form_of(name, request)
    return chat, form, chat.vocabulary({chat.tokenizer.eos_token_id}).compile(form.grammar, []).result()


def allowed(matcher):
    return np.flatnonzero(np.unpackbits(np.frombuffer(matcher.mask, np.uint8), bitorder="little")).tolist()


def accepts(name, request, written):
    chat, _, matcher = matcher_for(name, request)
    for token in chat.tokenizer.encode(written, add_special_tokens=False):
        if token not in allowed(matcher):
            return False
        matcher.advance([token])
    return chat.tokenizer.eos_token_id in allowed(matcher)


@each_template
def test_a_grammar_takes_the_models_own_way_of_calling_and_no_wrong_call(name):
    form = form_of(name)
    lead = thought(form) if form.reasoning else ""
    right, wrong = (written_by_template(name, [("weather", FORECAST | {"days": days})]) for days in (3, 30))
    strict = replace(ASK, tools=[replace(WEATHER, strict=True), CLOCK])
    for request in strict, replace(ASK, tool_choice="required"), replace(ASK, tool_choice=WEATHER):
        assert accepts(name, request, lead + right) and not accepts(name, request, lead + wrong)
        assert accepts(name, request, lead + "Sunny.") == (request is strict)
    assert accepts(name, strict, lead + written_by_template(name, [("weather_clock", {"any": "thing"})]))
    assert not accepts(name, strict, lead + written_by_template(name, [("unknown", {})]))
    if form.calls.between:
        two = lead + written_by_template(name, [("weather", FORECAST), ("weather_clock", {})])
        assert accepts(name, replace(ASK, tool_choice="required"), two)
        assert not accepts(name, replace(ASK, tool_choice="required", parallel_tool_calls=False), two)
        assert accepts(name, strict, lead + "Let me see.\n" + right)
    both = replace(strict, schema=SCHEMAS[1])
    assert accepts(name, both, lead + right) and accepts(name, both, lead + '{"ok": true, "why": null}')
    assert not accepts(name, both, lead + "Sunny.")
    named = replace(strict, schema=record(name={"type": "string"}))
    assert accepts(name, named, lead + right) and accepts(name, named, lead + '{"name": "we"}')


def test_after_a_call_a_request_without_tools_cannot_write_another():
    turns = [Message("assistant", "", tool_calls=[ToolCall("1", "f", "{}")]), Message("tool", "9", tool_call_id="1")]
    request = replace(ASK, messages=[QUESTION, *turns], tool_choice="none")
    assert accepts("qwen3", request, "It is <b>nine</b>.") and not accepts("qwen3", request, HERMES)


@pytest.mark.parametrize("name", ["smollm2", "gemma"])
def test_a_model_with_no_call_format_and_no_tools_now_is_shown_results_and_no_markup(name):
    calls = [ToolCall("1", "f", '{"a": 1}'), ToolCall("2", "g", "{}")]
    results = [Message("tool", "9", tool_call_id="1"), Message("tool", "ok", tool_call_id="2")]
    messages, chat = [QUESTION, Message("assistant", "", tool_calls=calls), *results], chat_format(name)
    prompt = chat.tokenizer.decode(chat.prompt(messages, Request(messages)))
    told = (
        f'{QUESTION.content}\nThe function f, given {{"a": 1}}, returned: 9\nThe function g, given {{}}, returned: ok'
    )
    assert told in prompt and "tool_call" not in prompt


@each_template
def test_any_walk_through_a_forced_calls_grammar_reads_back_as_valid_arguments(name):
    rng = random.Random(0)
    for schema in (schema for schema in SCHEMAS if schema.get("type") == "object"):
        tool = Tool("f", parameters=schema)
        request = Request([QUESTION], tools=[tool], tool_choice=tool, chat_template_kwargs={"enable_thinking": False})
        chat, form, matcher = matcher_for(name, request)
        answer = Answer(chat.decode, {chat.tokenizer.eos_token_id}, (), 1000, form=form)
        while not answer.finish:
            # A random walk would never find the end of any reasoning.
            opening = chat.tokenizer.encode(form.calls.start, add_special_tokens=False)[len(answer.sampled) :]
            answer.push(token := opening[0] if opening else rng.choice(allowed(matcher)))
            matcher.advance([token])
        _, text, _, [(called, arguments)], finish = outcome(answer)
        assert (text, called, finish) == ("", "f", "tool_calls")
        jsonschema.validate(arguments, schema)


def test_a_tokenizer_that_llguidance_cannot_read_refuses_only_grammars():
    table = TokenTable(Tokenizer(WordLevel({"end": 0, "word": 1}, "end")), (), {0})
    assert table.utf8(1) == b"word"
    with pytest.raises(BadRequest, match="tokenizer"):
        table.compile("start: /./", [])


def test_a_schema_too_large_to_compile_is_refused_unread():
    assert "characters" in asyncio.run(find_fault(" " * 300_000))
