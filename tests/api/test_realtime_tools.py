"""Calls, their results and reasoning in a realtime session, against a scripted service."""

import asyncio

import pytest

from ray_omni import AudioDelta, Done, Message, TextDelta, Tool, ToolCall
from ray_omni.pipeline.protocol.events import ToolCallDelta
from tests.api.harness import RATE, SPEECH, TEXT, Scripted, serving

SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "default": None}}}
TOOLS = [
    {"type": "function", "name": "weather", "description": "Today's.", "parameters": SCHEMA},
    {"type": "function", "name": "time"},
]
WEATHER, TIME = Tool("weather", "Today's.", SCHEMA), Tool("time")
RAIN, CLOCK = ToolCall("c1", "weather", '{"city": "Ulm"}'), ToolCall("c2", "time", "{}")


def written(call, index=0):
    pieces = "", call.arguments[:1], call.arguments[1:]
    return [TextDelta("", [1], tool_calls=[ToolCallDelta(index, call.id, call.name, piece)]) for piece in pieces]


def done(reason="tool_calls"):
    return Done(reason, 1, 1, {"stages": {}})


def outline(service):
    """Each message's role, text, and the ids of its calls or of the call that it answers."""
    return [
        (m.role, "".join(m.parts), *(call.id for call in m.tool_calls), *filter(None, [m.tool_call_id]))
        for m in service.requests[-1].messages
    ]


async def give(call, call_id, output):
    item = {"type": "function_call_output", "call_id": call_id, "output": output}
    await call.sdk.conversation.item.create(item=item)
    return (await call.until("conversation.item.done")).item


async def test_a_call_is_streamed_and_its_result_is_answered(api, service):
    service.answers = [[TextDelta("\n", [1]), *written(RAIN), done()]]
    async with api.realtime(tools=TOOLS) as call:
        assert [tool.name for tool in call.events[-1].session.tools] == ["weather", "time"]
        await call.type("Rain?")
        call.events.clear()
        response = await call.answer()
        assert [event.type.removeprefix("response.") for event in call.events] == [
            *("created", "output_item.added", "conversation.item.added"),
            *("function_call_arguments.delta", "function_call_arguments.delta", "function_call_arguments.done"),
            *("output_item.done", "conversation.item.done", "done"),
        ]
        (item,), ending = response.output, call.events[5]
        assert (
            ToolCall(item.call_id, item.name, item.arguments) == RAIN and item.status == response.status == "completed"
        )
        assert (ending.item_id, ending.call_id, ending.name, ending.arguments) == (
            item.id,
            "c1",
            "weather",
            RAIN.arguments,
        )
        assert "".join(event.delta for event in call.events[3:5]) == RAIN.arguments
        assert (await give(call, "c1", "Dry.")).output == "Dry."
        assert call.sound((await call.answer()).id)
    assert service.requests[-1].tools == [WEATHER, TIME]
    assert service.requests[-1].messages[1:] == [
        Message("assistant", (), tool_calls=[RAIN]),
        Message("tool", "Dry.", tool_call_id="c1"),
    ]


async def test_words_before_parallel_calls_are_spoken_and_reasoning_is_only_remembered(api, service):
    thought, words = TextDelta("", [1], reasoning="Secret"), TextDelta("Let me see.", [1], reasoning=" plan.")
    service.answers = [[thought, words, *written(RAIN), *written(CLOCK, 1), AudioDelta(SPEECH, RATE), done()]]
    async with api.realtime(tools=TOOLS) as call:
        await call.type("Rain?")
        response = await call.answer()
        message, *calls = response.output
        assert message.content[0].transcript == "Let me see." and [item.call_id for item in calls] == ["c1", "c2"]
        ended = [(event.output_index, event.item.id) for event in call.seen("response.output_item.done")]
        assert ended == [(index, item.id) for index, item in enumerate(response.output)]
        assert len(call.sound(response.id)) == 48_000 and "Secret" not in str(call.events)
        await give(call, "c1", "Dry.")
        await give(call, "c2", "")
        await call.sdk.conversation.item.truncate(item_id=message.id, content_index=0, audio_end_ms=600)
        await call.answer()
    assert outline(service)[1:] == [("assistant", "Let me", "c1", "c2"), ("tool", "Dry.", "c1"), ("tool", "", "c2")]
    assert service.requests[-1].messages[1].reasoning == "Secret plan."


@pytest.mark.parametrize(
    ("choice", "tools", "chosen"),
    [
        ("none", [WEATHER, TIME], "none"),
        ("required", [WEATHER, TIME], "required"),
        ({"type": "function", "name": "time"}, [WEATHER, TIME], TIME),
    ],
)
async def test_a_choice_may_come_before_its_tools_and_a_response_may_have_its_own(api, service, choice, tools, chosen):
    async with api.realtime(tool_choice=choice, parallel_tool_calls=False) as call:
        await call.sdk.session.update(session={"type": "realtime", "tools": TOOLS})
        assert (await call.until("session.updated")).session.to_dict()["tool_choice"] == choice
        await call.answer(tools=TOOLS[:1], tool_choice="auto", reasoning={"effort": "minimal"})
        await call.answer()
    own, usual = service.requests
    assert (own.tools, own.tool_choice, own.chat_template_kwargs["enable_thinking"]) == ([WEATHER], "auto", False)
    assert (usual.tools, usual.tool_choice, usual.parallel_tool_calls) == (tools, chosen, False)
    assert not usual.chat_template_kwargs


@pytest.mark.parametrize("status", ["cancelled", "incomplete"])
async def test_an_answer_that_is_cut_short_gives_no_call_to_run_or_to_remember(api, service, status):
    ending = asyncio.Event() if status == "cancelled" else done("length")
    service.answers = [[*written(CLOCK), *written(RAIN, 1)[:2], ending]]
    async with api.realtime(tools=TOOLS) as call:
        await call.type("Rain?")
        await call.sdk.response.create()
        for _ in range(3):
            await call.until("response.function_call_arguments.delta")
        if status == "cancelled":
            await call.sdk.response.cancel()
        response = (await call.until("response.done")).response
        assert response.status == status and not service.running
        assert [(item.status, item.arguments) for item in response.output] == [
            ("incomplete", "{}"),
            ("incomplete", "{"),
        ]
        assert not call.seen("response.function_call_arguments.done") + call.seen("response.output_item.done")
        await call.answer()
    assert outline(service) == [("user", "Rain?")]


async def test_a_call_that_is_still_running_is_shown_as_such_and_then_beside_its_late_result(api, service):
    service.answers = [[*written(RAIN), done()]]
    async with api.realtime(tools=TOOLS) as call:
        for text in "Rain?", "Hello?":
            await call.type(text)
            await call.answer()
        assert outline(service)[1:] == [("assistant", "", "c1"), ("tool", "(no result yet)", "c1"), ("user", "Hello?")]
        await give(call, "c1", "Dry.")
        await call.answer()
    assert outline(service) == [("user", "Rain?\nHello?"), ("assistant", TEXT, "c1"), ("tool", "Dry.", "c1")]


async def test_a_client_can_give_earlier_calls_to_the_conversation_or_to_one_response(api, service):
    asked = {"type": "function_call", "call_id": "c1", "name": "weather", "arguments": RAIN.arguments}
    async with api.realtime() as call:
        result = {"type": "function_call_output", "call_id": "c1", "output": "Wet."}
        await call.answer(input=[asked, result], conversation="none")
        assert outline(service) == [("assistant", "", "c1"), ("tool", "Wet.", "c1")]
        await call.sdk.conversation.item.create(item=asked | {"id": "mine"})
        await call.sdk.conversation.item.retrieve(item_id="mine")
        assert (await call.until("conversation.item.retrieved")).item.arguments == RAIN.arguments
        await give(call, "c1", "Dry.")
        await call.answer()
    assert service.requests[-1].messages[0].tool_calls == [RAIN]


@pytest.mark.parametrize("limit", ["the context", "memory"])
async def test_dropping_old_turns_leaves_no_result_without_its_call(limit):
    service = Scripted(context=30 if limit == "the context" else 1000)
    limits = {"max_decoded_bytes": 300} if limit == "memory" else {}
    async with serving(service, limits=limits) as api, api.realtime(tools=TOOLS) as call:
        for turn in range(12):
            service.answers = [[*written(ToolCall(f"c{turn}", "time", "{}")), done()]]
            await call.type("What time is it?")
            await call.answer()
            if turn > 1:  # Each result comes a turn late, but for the first, which outlasts its call.
                await give(call, f"c{turn - 1}", "Noon.")
                await call.answer()
            deleted = {event.item_id for event in call.seen("conversation.item.deleted")}
            items = [event.item for event in call.seen("conversation.item.done") if event.item.id not in deleted]
            calls = {item.call_id for item in items if item.type == "function_call"}
            assert {item.call_id for item in items if item.type == "function_call_output"} <= calls
        assert "c0" not in calls
        await give(call, "c0", "Late.")
        await call.answer()
    assert outline(service)[-2:] == [("assistant", TEXT, "c0"), ("tool", "Late.", "c0")]
    for request in service.requests:
        made = [call.id for message in request.messages for call in message.tool_calls]
        assert made == [message.tool_call_id for message in request.messages if message.role == "tool"]
