"""A call that has lost its connection goes on, on the same ingress or on another."""

import asyncio

import pytest
import websockets

from ray_omni import Done, TextDelta
from ray_omni.api.realtime.saved import MAX_SAVED_BYTES, CallState, SavedItem
from ray_omni.common.errors import Unavailable
from ray_omni.media.encode import encode
from ray_omni.pipeline.control import call_store
from ray_omni.pipeline.control.call_store import MemoryCallStore
from ray_omni.pipeline.protocol.events import ToolCallDelta
from tests.api.harness import RATE, SPEECH, TEXT, Scripted, b64, eventually, serving
from tests.api.raw_call import handshake_refusal, raw_call

TOOL = {"type": "function", "name": "look", "parameters": {"type": "object", "properties": {}}}


def resuming(call):
    return f"resume={call.created['resume']['token']}"


class CrashingStore:
    """One ingress's way to the store. Once that ingress has crashed, nothing more gets through."""

    def __init__(self, store):
        self.store = store
        self.has_crashed = False

    async def put(self, *args):
        if self.has_crashed:
            raise Unavailable("The ingress is gone.")
        return await self.store.put(*args)


async def test_another_ingress_goes_on_with_all_that_the_client_was_told():
    store, first, second = MemoryCallStore(), Scripted(), Scripted()
    way = CrashingStore(store)
    asks = TextDelta("", [1], tool_calls=[ToolCallDelta(0, "call_1", "look", "{}")])
    first.answers = [[asks, Done("tool_calls", 1, 1, {"stages": {}})]]
    audio = {"input": {"turn_detection": None, "transcription": {}}, "output": {"voice": "Nova"}}
    async with serving(first, call_store=way) as old, serving(second, call_store=store) as new:
        async with raw_call(old.url, "resumable=true") as call:
            settings = await call.update(instructions="Be brief.", tools=[TOOL], audio=audio)
            await call.send("input_audio_buffer.append", audio=b64(encode(SPEECH, RATE, "pcm")))
            await call.send("input_audio_buffer.commit")
            await call.until("conversation.item.input_audio_transcription.completed")
            await call.answer()
            await call.add(type="function_call_output", call_id="call_1", output="A cat.")
            spoken = (await call.answer())["output"][0]
            told = [event["item"]["id"] for event in call.events if event["type"] == "conversation.item.done"]
            first.midway = asyncio.Event()
            await call.send("response.create")
            await call.until("response.output_audio.delta")
            way.has_crashed = True
            call.drop()
        async with raw_call(new.url, resuming(call)) as again:
            assert again.created["session"] == settings and again.created["resume"]["item_ids"] == told
            await again.send("conversation.item.truncate", item_id=spoken["id"], audio_end_ms=400)
            await again.type("Go on.")
            await again.answer()
    request = second.requests[-1]
    assert [(message.role, *message.parts, *message.tool_calls) for message in request.messages] == [
        ("system", "Be brief."),
        ("user", "transcribed"),
        ("assistant", request.messages[2].tool_calls[0]),
        ("tool", "A cat."),
        ("assistant", "One"),
        ("user", "Go on."),
    ]
    assert (request.messages[2].tool_calls[0].name, request.voice, request.tools[0].name) == ("look", "Nova", "look")


async def test_a_stock_client_is_told_nothing_and_nothing_of_it_is_stored(service):
    store = MemoryCallStore()
    async with serving(service, call_store=store) as api, raw_call(api.url) as call:
        await call.type("Hi")
        assert set(call.created) == {"type", "event_id", "session"} and not store._texts


async def test_a_call_is_dropped_when_it_is_hung_up_or_its_time_is_up_but_not_while_it_is_open(service, monkeypatch):
    monkeypatch.setattr(call_store, "_SWEEP_PERIOD_S", 0.01)
    store = MemoryCallStore()
    async with serving(service, call_store=store, flow={"resume_timeout_s": 0.4}) as api:
        async with raw_call(api.url, "resumable=true") as hung_up:
            assert hung_up.created["resume"]["timeout_s"] == 0.4
        await eventually(lambda: not service.admission.calls)
        assert (await handshake_refusal(api.url, resuming(hung_up)))[0] == 404

        async with raw_call(api.url, "resumable=true") as lost:
            item = await lost.type("Hi")
            await asyncio.sleep(0.6)
            await eventually(lambda: any(item["id"] in stored.text for stored in store._texts.values()))
            lost.drop()
        await eventually(store._sweeper.done)
        status, error = await handshake_refusal(api.url, resuming(lost))
        assert (status, error["param"], store._texts.currsize) == (404, "resume", 0)


async def test_a_resumed_call_ends_the_connection_that_still_had_it(api):
    async with raw_call(api.url, "resumable=true") as old, raw_call(api.url, resuming(old)) as new:
        kept = await new.type("New")
        await old.send(
            "conversation.item.create", item={"role": "user", "content": [{"type": "input_text", "text": "Old"}]}
        )
        assert (await old.until("error"))["error"]["code"] == "call_resumed_elsewhere"
        new.drop()
    async with raw_call(api.url, resuming(old)) as last:
        assert last.created["resume"]["item_ids"] == [kept["id"]]


async def test_a_drained_call_resumes_elsewhere(service):
    store, other = MemoryCallStore(), Scripted()
    async with serving(service, call_store=store) as old, serving(other, call_store=store) as new:
        async with raw_call(old.url, "resumable=true") as call:
            await call.type("Hi")
            await call.answer()
            await service.admission.drain(0)
            await call.until("error")
            with pytest.raises(websockets.ConnectionClosed, match="1012"):
                await call.socket.recv()
        async with raw_call(new.url, resuming(call)) as again:
            await again.answer()
    assert [message.parts for message in other.requests[-1].messages] == [["Hi"], [TEXT]]


async def test_a_call_goes_on_while_the_store_is_down(service):
    way = CrashingStore(MemoryCallStore())
    way.has_crashed = True
    async with serving(service, call_store=way) as api, raw_call(api.url, "resumable=true") as call:
        await call.type("Hi")
        assert (await call.answer())["status"] == "completed"


def test_a_long_call_is_saved_with_its_system_items_and_its_latest():
    item = SavedItem("system", "system", "completed", ["x" * 10_000], ["input_text"])
    turns = [SavedItem(str(n), "user", "completed", item.texts, item.kinds) for n in range(200)]
    text = CallState({}, items=[item, *turns]).to_json()
    ids = [saved.id for saved in CallState.from_json(text).items]
    assert MAX_SAVED_BYTES / 2 < len(text) <= MAX_SAVED_BYTES
    assert ids == ["system", *map(str, range(201 - len(ids), 200))]
