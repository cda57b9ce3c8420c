"""Calls and reasoning as real chat templates write them: read back at every cut, and held to their grammars."""

import asyncio
import json
import random
import re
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
from tests.support.answers import CLOCK, SCHEMAS, TEMPLATES, WEATHER, WITHOUT_TOOLS, chat_format, record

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
FORCE = replace(ASK, tool_choice="required")
each_template = pytest.mark.parametrize("name", TEMPLATES)
each_format = pytest.mark.parametrize("name", TEMPLATES + WITHOUT_TOOLS)


def form_of(name, request=ASK):
    chat = chat_format(name)
    return chat.answer_format(request, chat.prompt(request.messages, request))


def written_by_template(name, calls):
    """How the prompt of the next turn shows these calls, which is how the model was taught to write them."""
    chat = chat_format(name)
    made = [ToolCall(f"id{n}", tool, json.dumps(arguments)) for n, (tool, arguments) in enumerate(calls)]
    messages = [QUESTION, Message("assistant", "", tool_calls=made), Message("tool", "DONE", tool_call_id="id0")]
    turn = chat.tokenizer.decode(chat.prompt(messages, FORCE)).partition(QUESTION.content)[2].partition("DONE")[0]
    # gpt-oss's template shows the recipient before the channel, and the model writes it after.
    turn = re.sub(r" to=(\S+)<\|channel\|>commentary json", r"<|channel|>commentary to=\1 <|constrain|>json", turn)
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


@each_format
def test_reasoning_words_and_calls_come_apart_at_any_cut(name):
    form = form_of(name, FORCE)
    calls = [("note", NOTED), ("weather_clock", {}), ("weather", FORECAST)][: 3 if form.calls.between else 1]
    words = "One <moment> 😀.\n" if form.calls.opener and not form.text_opener else ""
    written = (thought(form) if form.reasoning else "") + words + written_by_template(name, calls)
    assert read(written, form) == ("Hm, é." if form.reasoning else "", words, words, calls, "tool_calls")


@each_format
def test_a_model_is_told_of_its_tools_once_and_only_if_it_may_call_them(name):
    chat = chat_format(name)
    assert chat.tokenizer.decode(chat.prompt(ASK.messages, FORCE)).count(WEATHER.description) == 1
    assert WEATHER.description not in chat.tokenizer.decode(chat.prompt(ASK.messages, replace(ASK, tool_choice="none")))
    assert chat.needs_choice_step(ASK) == (name in WITHOUT_TOOLS)


@each_template
def test_the_words_before_a_call_stay_before_its_result(name):
    chat = chat_format(name)
    asked = Message("assistant", "Let me look.", tool_calls=[ToolCall("1", "weather_clock", "{}")])
    prompt = chat.tokenizer.decode(chat.prompt([QUESTION, asked, Message("tool", "DONE", tool_call_id="1")], ASK))
    assert "Let me look." not in prompt.partition("DONE")[2] and "DONE" in prompt


def test_gpt_oss_speaks_only_its_final_channel():
    written = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>It will."
    assert read(written, form_of("gptoss", Request([QUESTION]))) == ("Hm.", "It will.", "It will.", [], "stop")
    assert accepts("gptoss", ASK, written)
    chat = chat_format("gptoss")
    assert chat.decode(chat.tokenizer.encode(written)) == written


HERMES = '<tool_call>\n{"name": "weather_clock", "arguments": {}}\n</tool_call>'
TIME = [("weather_clock", {})]


@pytest.mark.parametrize(
    ("name", "written", "text", "calls"),
    [
        ("qwen3", " a < b <tool_ <think> c", " a < b <tool_ <think> c", []),
        ("qwen3", f"\n\n{HERMES}\n", "", TIME),
        ("qwen3", f"Now. {HERMES}", "Now. ", TIME),
        ("qwen3", '<tool_call>\n{"name": "wea', "", []),
        ("llama3_1", '{"age": 3}', '{"age": 3}', []),
        ("llama3_1", '{"name": "wea', "", []),
        ("llama3_1", 'Like {"name": "f", "parameters": {}}', 'Like {"name": "f", "parameters": {}}', []),
        (
            "lfm2",
            "<|tool_call_start|>[f(a='it\\'s', b=None, c=-1.5e3)]",
            "",
            [("f", {"a": "it's", "b": None, "c": -1500})],
        ),
    ],
)
def test_what_looks_like_a_call_is_text_and_what_is_one_never_is(name, written, text, calls):
    assert read(written, form_of(name)) == ("", text, text, calls, "tool_calls" if calls else "stop")


def test_one_call_ends_the_answer_if_parallel_calls_are_off():
    form = form_of("qwen3", replace(ASK, parallel_tool_calls=False))
    assert read(f"{HERMES}\n{HERMES}", form) == ("", "", "", TIME, "tool_calls")


def test_stop_strings_look_only_at_the_text():
    form = form_of("qwen3")
    answer = answer_to([bytes([byte]) for byte in f"{thought(form)}Hi{HERMES}".encode()], form, ["\n"])
    assert outcome(answer) == ("Hm, é.", "Hi", "Hi", TIME, "tool_calls")


@each_format
def test_no_part_of_a_call_is_spoken_or_written_wherever_the_answer_is_cut_short(name):
    form = form_of(name, FORCE)
    opener = form.calls.opener
    words = "Wait." if opener and not form.text_opener else ""
    lead = ((thought(form) if form.reasoning else "") + words + opener).encode()
    raw = lead + written_by_template(name, [("weather", FORECAST)]).removeprefix(opener).encode()
    for limit in range(max(len(lead), 1), len(raw) + 1):
        answer = answer_to([bytes([byte]) for byte in raw], form, limit=limit)
        spoken = "".join(text for _, text in answer.spoken)
        assert (spoken, text_delta(answer.sampled).text, answer.finish) == (words, words, "length")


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
    before_words = lead + form.text_opener
    for request in ASK, strict, FORCE, replace(ASK, tool_choice=WEATHER):
        assert accepts(name, request, lead + right) and not accepts(name, request, lead + wrong)
        assert accepts(name, request, before_words + "Sunny.") == (request.tool_choice == "auto")
    assert accepts(name, ASK, lead + written_by_template(name, [("note", NOTED)]))
    assert accepts(name, ASK, lead + written_by_template(name, [("weather_clock", {})]))
    assert not accepts(name, ASK, lead + written_by_template(name, [("weather_clock", {"any": "thing"})]))
    assert not accepts(name, ASK, lead + written_by_template(name, [("weather", {"city": "Köln"})]))
    assert not accepts(name, ASK, lead + written_by_template(name, [("unknown", {})]))
    if form.calls.between:
        two = lead + written_by_template(name, [("weather", FORECAST), ("weather_clock", {})])
        assert accepts(name, FORCE, two)
        assert not accepts(name, replace(FORCE, parallel_tool_calls=False), two)
        assert accepts(name, ASK, lead + "Let me see.\n" + right)
    both = replace(strict, schema=SCHEMAS[1])
    assert accepts(name, both, lead + right) and accepts(name, both, before_words + '{"ok": true, "why": null}')
    assert not accepts(name, both, before_words + "Sunny.")
    named = replace(strict, schema=record(name={"type": "string"}))
    assert accepts(name, named, lead + right) and accepts(name, named, before_words + '{"name": "we"}')


def test_after_a_call_a_request_without_tools_cannot_write_another():
    turns = [Message("assistant", "", tool_calls=[ToolCall("1", "f", "{}")]), Message("tool", "9", tool_call_id="1")]
    request = replace(ASK, messages=[QUESTION, *turns], tool_choice="none")
    assert accepts("qwen3", request, "It is <b>nine</b>.") and not accepts("qwen3", request, HERMES)


@pytest.mark.parametrize("name", WITHOUT_TOOLS)
def test_a_model_with_no_call_format_is_shown_outcomes_and_no_names_or_markup(name):
    calls = [ToolCall("1", "weather", '{"cityName": "Köln"}'), ToolCall("2", "weather_clock", "{}")]
    results = [Message("tool", "9", tool_call_id="1"), Message("tool", "ok", tool_call_id="2")]
    messages, chat = [QUESTION, Message("assistant", "", tool_calls=calls), *results], chat_format(name)
    prompt = chat.tokenizer.decode(chat.prompt(messages, replace(ASK, messages=messages)))
    assert "- Weather (city name: Köln). Result: 9\n- Weather clock. Result: ok" in prompt
    assert "tool_call" not in prompt and "weather_clock" not in prompt


@each_format
def test_any_walk_through_a_forced_calls_grammar_reads_back_as_valid_arguments(name):
    rng = random.Random(0)
    for schema in (schema for schema in SCHEMAS if schema.get("type") == "object"):
        tool = Tool("f", parameters=schema)
        request = Request([QUESTION], tools=[tool], tool_choice=tool, chat_template_kwargs={"enable_thinking": False})
        if name == "gemma4_v10" and re.search('"(format|pattern)"', json.dumps(schema)):
            with pytest.raises(BadRequest, match="cannot be held to"):
                form_of(name, request)
            continue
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
