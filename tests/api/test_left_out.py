"""Chat and realtime pass on the words that the voice could not read."""

from ray_omni.pipeline.protocol.events import AudioDelta, Done, TextDelta
from tests.api.harness import RATE, SPEECH, events


def answer():
    done = Done("stop", 1, 1, {"stages": {}}, left_out=["东京"])
    return [TextDelta("Go to 东京.", [1]), AudioDelta(SPEECH, RATE), done]


async def test_a_chat_reply_lists_them_only_if_there_are_any(api, service):
    service.answers = [answer()]
    assert (await api.chat(modalities=["text", "audio"])).json()["left_out"] == ["东京"]
    assert "left_out" not in (await api.chat(modalities=["text", "audio"])).json()


async def test_a_chat_stream_lists_them_with_its_finish_reason(api, service):
    service.answers = [answer()]
    chunks = events(await api.chat(modalities=["text", "audio"], stream=True))
    (listing,) = [chunk for chunk in chunks if "left_out" in chunk]
    assert listing["left_out"] == ["东京"]
    assert listing["choices"][0]["finish_reason"] == "stop"


async def test_a_realtime_response_lists_them(api, service):
    service.answers = [answer()]
    async with api.realtime() as call:
        await call.type("Where?")
        assert (await call.answer()).left_out == ["东京"]
