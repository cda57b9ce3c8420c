import numpy as np
import pytest

from ray_omni import Audio, BadRequest, Message, Request, Tool, ToolCall
from ray_omni.dicts import to_request
from tests.api.harness import audio_part
from tests.media.files import audio_file, tone

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
WEATHER = Tool("weather", "Today's.", SCHEMA, strict=True)


def test_openais_dicts_make_the_same_request_as_the_types():
    call = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    function = {"name": "weather", "description": "Today's.", "parameters": SCHEMA, "strict": True}
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Rain"}, "?"], "name": "Ann"},
        {"role": "assistant", "content": None, "tool_calls": [call], "reasoning_content": "Hm."},
        {"role": "tool", "content": "No.", "tool_call_id": "c1"},
        Message("user", "Good."),
    ]
    tools = [{"type": "function", "function": function}, {"name": "time"}]
    choice = {"type": "function", "function": {"name": "weather"}}
    assert to_request(messages, {"tools": tools, "tool_choice": choice, "speak": True}) == Request(
        [
            Message("system", ["Be brief."]),
            Message("user", ["Rain", "?"], name="Ann"),
            Message("assistant", [], tool_calls=(ToolCall("c1", "weather", "{}"),), reasoning="Hm."),
            Message("tool", ["No."], tool_call_id="c1"),
            Message("user", "Good."),
        ],
        tools=[WEATHER, Tool("time")],
        tool_choice=WEATHER,
        speak=True,
    )
    assert to_request(Request(say="Hi", seed=1), {"seed": 2}) == Request(say="Hi", seed=2)


def test_sound_is_taken_as_an_array_or_as_base64():
    clip = Audio(tone(0.1, 16_000), 16_000)
    request = to_request([{"role": "user", "content": [clip, audio_part(audio_file(clip.samples, 16_000))]}], {})
    first, second = request.messages[0].parts
    assert first is clip and np.abs(second.samples - clip.samples).max() < 1e-4


@pytest.mark.parametrize(
    ("messages", "fields", "param"),
    [
        ({"role": "user", "content": "Hi"}, {}, "messages"),
        (["Hi"], {}, "messages[0]"),
        ([{"content": "Hi"}], {}, "messages[0].role"),
        ([{"role": "user"}], {}, "messages[0]"),
        ([{"role": "robot", "content": "Hi"}], {}, "messages[0].role"),
        ([{"role": "user", "content": [{"type": "file"}]}], {}, "messages[0].content[0].type"),
        ([{"role": "user", "content": [audio_part(b"no")]}], {}, "messages[0].content[0]"),
        ("Hi", {"tools": [{"name": "two words"}]}, "tools[0]"),
        ("Hi", {"tools": [WEATHER], "tool_choice": {"name": "time"}}, "tool_choice"),
    ],
)
def test_a_bad_value_is_named(messages, fields, param):
    with pytest.raises(BadRequest) as refusal:
        to_request(messages, fields)
    assert refusal.value.param == param and str(refusal.value).startswith(param)
