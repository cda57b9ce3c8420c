"""Tools, formats and reasoning on the chat and responses routes, through OpenAI's SDK and the real pipeline."""

import json
from typing import Literal

import pydantic
import pytest

from ray_omni import Message, OmniError, Tool, ToolCall
from tests.api.harness import b64, refusal, serving_rig
from tests.media.files import grey, image_file
from tests.support.answers import WEATHER, script, text
from tests.support.rig import Rig

FLAT = {"type": "function", "name": "weather", "description": WEATHER.description, "parameters": WEATHER.parameters}
NESTED = {"type": "function", "function": {key: value for key, value in FLAT.items() if key != "type"}}
QUESTION = [{"role": "user", "content": "Rain?"}]
CITIES = [f'{{"city": "{city}", "days": 1, "unit": "C"}}' for city in ("Köln", "Oslo")]
WRITTEN = "<think>Two.</think>Looking." + "".join(
    f'\n<tool_call>\n{{"name": "weather", "arguments": {city}}}\n</tool_call>' for city in CITIES
)


class Verdict(pydantic.BaseModel):
    rains: bool
    unit: Literal["C", "F"]


@pytest.fixture
def real(qwen3, monkeypatch):
    def serve(written=None):
        rig = Rig(qwen3)
        if written:
            monkeypatch.setattr(rig.family.thinker.chat, "_reasoning", ("<think>", "</think>"))
            script(rig, written)
        return serving_rig(rig)

    return serve


async def test_chat_gives_reasoning_words_and_calls_whole_and_streamed(real):
    async with real(WRITTEN) as api:
        options = {"model": api.model, "messages": QUESTION, "tools": [NESTED]}
        whole = await api.sdk.chat.completions.create(**options)
        options["tools"] = [NESTED | {"function": NESTED["function"] | {"strict": False}}]
        chunks = [chunk async for chunk in await api.sdk.chat.completions.create(**options, stream=True)]
        single = await api.sdk.chat.completions.create(**options, parallel_tool_calls=False)
    message = whole.choices[0].message
    assert (message.reasoning_content, message.content) == ("Two.", "Looking.\n")
    assert [(call.function.name, call.function.arguments) for call in message.tool_calls] == [
        ("weather", city) for city in CITIES
    ]
    assert whole.choices[0].finish_reason == chunks[-1].choices[0].finish_reason == "tool_calls"
    deltas = [chunk.choices[0].delta for chunk in chunks]
    assert "".join(delta.content or "" for delta in deltas) == message.content
    assert "".join(delta.model_extra.get("reasoning_content", "") for delta in deltas) == "Two."
    pieces = [call for delta in deltas for call in delta.tool_calls or ()]
    assert ["".join(p.function.arguments for p in pieces if p.index == index) for index in (0, 1)] == CITIES
    assert [piece.function.name for piece in pieces if piece.id] == ["weather"] * 2
    assert len({call.id for call in [*pieces, *message.tool_calls] if call.id}) == 4
    assert len(single.choices[0].message.tool_calls) == 1


async def test_a_forced_call_and_a_parsed_answer_on_both_routes(real):
    async with real() as api:
        choice = {"type": "function", "function": {"name": "weather"}}
        options = {"model": api.model, "messages": QUESTION, "seed": 0}
        called = await api.sdk.chat.completions.create(**options, tools=[NESTED], tool_choice=choice)
        parsed = await api.sdk.chat.completions.parse(**options, response_format=Verdict, logprobs=True, top_logprobs=2)
        options = {"model": api.model, "input": "Rain?"}
        flat_choice = {"type": "function", "name": "weather"}
        (item,) = (await api.sdk.responses.create(**options, tools=[FLAT], tool_choice=flat_choice)).output
        async with api.sdk.responses.stream(**options, text_format=Verdict, top_logprobs=1) as stream:
            response = await stream.get_final_response()
        anything = await api.chat(response_format={"type": "json_object"}, max_tokens=2, temperature=0)
        unusable = {"type": "json_schema", "json_schema": {"schema": {"type": "array", "uniqueItems": True}}}
        assert refusal(await api.chat(response_format=unusable, stream=True))["param"] == "response_format"
        body = {"input": "Hi", "text": {"format": {"type": "json_schema", "schema": text(-1)}}, "stream": True}
        assert refusal(await api.http.post("/v1/responses", json=body))["param"] == "text.format"
    message = called.choices[0].message
    assert message.content is None
    for arguments in message.tool_calls[0].function.arguments, item.arguments:
        assert json.loads(arguments).keys() == {"city", "days", "unit"}
    assert isinstance(parsed.choices[0].message.parsed, Verdict) and isinstance(response.output_parsed, Verdict)
    logprobs = parsed.choices[0].logprobs.content
    assert len(logprobs) == parsed.usage.completion_tokens and max(len(entry.top_logprobs) for entry in logprobs) == 2
    assert "".join(entry.token for entry in logprobs[:-1]) == parsed.choices[0].message.content
    assert "".join(entry.token for entry in response.output[0].content[0].logprobs).startswith(response.output_text)
    assert anything.json()["choices"][0]["message"]["content"].startswith("{")


async def test_responses_gives_the_same_items_whole_and_streamed(real):
    async with real(WRITTEN) as api:
        options = {"model": api.model, "input": "Rain?", "tools": [FLAT]}
        whole = await api.sdk.responses.create(**options)
        streamed = [event async for event in await api.sdk.responses.create(**options, stream=True)]
        cut = await api.sdk.responses.create(**options, max_output_tokens=22)
    for response in whole, streamed[-1].response:
        thought, words, *calls = response.output
        assert (thought.content[0].text, words.content[0].text) == ("Two.", "Looking.\n")
        assert [call.arguments for call in calls] == CITIES and response.status == "completed"
        assert response.usage.output_tokens_details.reasoning_tokens == len("Two.")
    assert [event.sequence_number for event in streamed] == list(range(len(streamed)))
    assert [e.item for e in streamed if e.type == "response.output_item.done"] == streamed[-1].response.output
    for index, expected in enumerate(["Two.", "Looking.\n", *CITIES]):
        own = [event for event in streamed if getattr(event, "output_index", None) == index]
        assert (own[0].type, own[-1].type) == ("response.output_item.added", "response.output_item.done")
        assert "".join(event.delta for event in own if event.type.endswith(".delta")) == expected
    assert (cut.status, cut.incomplete_details.reason, cut.output_text) == ("incomplete", "max_output_tokens", "Loo")


async def test_both_routes_send_results_back_as_the_same_messages(api, service):
    calls = [ToolCall(f"c{n}", "weather", city) for n, city in enumerate(CITIES)]
    written = [{"name": call.name, "arguments": call.arguments} for call in calls]
    nested = [{"id": f"c{n}", "type": "function", "function": call} for n, call in enumerate(written)]
    turns = [{"role": "assistant", "content": "Looking.", "reasoning_content": "Two.", "tool_calls": nested}]
    turns += [{"role": "tool", "tool_call_id": f"c{n}", "content": result} for n, result in enumerate(["Wet", ""])]
    system = [{"role": "system", "content": "Be kind."}]
    shared = {"tool_choice": "required", "parallel_tool_calls": False}
    await api.chat(
        messages=system + QUESTION + turns, tools=[NESTED], reasoning_effort="none", verbosity="low", **shared
    )
    items = [
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Two."}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Looking."}]},
        *({"type": "function_call", "call_id": f"c{n}", **call} for n, call in enumerate(written)),
        *({"type": "function_call_output", "call_id": f"c{n}", "output": out} for n, out in enumerate(["Wet", ""])),
    ]
    more = {"instructions": "Be kind.", "reasoning": {"effort": "none"}, "text": {"verbosity": "low"}}
    await api.sdk.responses.create(model=api.model, input=QUESTION + items, tools=[FLAT], **more, **shared)
    assert len(service.requests) == 2
    for request in service.requests:
        assert request.messages == [
            Message("system", ["Be kind.", "\n\n", "Keep your answers brief."]),
            Message("user", ["Rain?"]),
            Message("assistant", ["Looking."], tool_calls=tuple(calls), reasoning="Two."),
            Message("tool", ["Wet"], tool_call_id="c0"),
            Message("tool", [""], tool_call_id="c1"),
        ]
        assert (request.tools, request.tool_choice, request.parallel_tool_calls) == ([WEATHER], "required", False)
        assert request.chat_template_kwargs == {"reasoning_effort": "none", "enable_thinking": False}


async def test_allowed_tools_narrow_the_choice(api, service):
    other = {"type": "function", "function": {"name": "other"}}
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [other]}}
    await api.chat(tools=[NESTED, other], tool_choice=choice)
    assert (service.requests[0].tools, service.requests[0].tool_choice) == ([Tool("other")], "required")


async def test_responses_takes_images(api, service):
    image = {"type": "input_image", "image_url": f"data:image/png;base64,{b64(image_file(grey(9, 8, 6)))}"}
    await api.sdk.responses.create(model=api.model, input=[{"role": "user", "content": [image]}])
    assert service.requests[0].messages[0].parts[0].pixels.shape == (8, 6, 3)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"input": []}, "input"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0].type"),
        ({"input": [{"type": "function_call_output", "output": "9"}]}, "input[0].call_id"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0]"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
    ],
)
async def test_responses_names_the_field_at_fault(api, fields, param):
    assert refusal(await api.http.post("/v1/responses", json={"input": "Hi"} | fields))["param"] == param


async def test_a_response_that_fails_midway_says_so(api, service):
    service.midway = OmniError("It broke.")
    last = json.loads(
        (await api.http.post("/v1/responses", json={"input": "Hi", "stream": True})).text.split("data: ")[-1]
    )
    assert (last["type"], last["response"]["error"]["message"]) == ("response.failed", "It broke.")
