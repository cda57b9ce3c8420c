"""Text in pieces over /v1/audio/speech/stream."""

import asyncio
import json
from contextlib import asynccontextmanager

import pytest
import websockets

from ray_omni.common.errors import StageLost
from ray_omni.local import open_pipeline
from ray_omni.media.encode import encode
from ray_omni.text.markdown import visible_text
from tests.api.harness import RATE, SPEECH, eventually, serving


class Socket:
    def __init__(self, connection):
        self.connection = connection

    async def send(self, type, **fields):
        await self.connection.send(json.dumps({"type": type, **fields}))

    async def type(self, text, size):
        for at in range(0, len(text), size):
            await self.send("input.text", text=text[at : at + size])

    async def until(self, type):
        """The messages up to one of this type, which is "sound" for a binary one, and all the sound among them."""
        messages, sound = [], b""
        async with asyncio.timeout(60):
            while True:
                if isinstance(data := await self.connection.recv(), bytes):
                    sound += data
                else:
                    messages.append(json.loads(data))
                if type == ("sound" if isinstance(data, bytes) else messages[-1]["type"]):
                    return messages, sound

    async def finish(self):
        await self.send("input.done")
        return await self.until("session.done")


@asynccontextmanager
async def connected(api, **config):
    async with websockets.connect(f"ws{api.url[4:]}/v1/audio/speech/stream", proxy=None, max_size=None) as connection:
        socket = Socket(connection)
        if config:
            await socket.send("session.config", **config)
        yield socket


def texts(messages):
    return [message["sentence_text"] for message in messages if message["type"] == "audio.start"]


async def test_each_utterance_is_one_file_by_default(api, service):
    async with connected(api, voice="Nova") as socket:
        for index in range(2):
            await socket.type("One. Two.", 2)
            (start, done, ended), sound = await socket.finish()
            place = {"utterance_index": index, "sentence_index": 0}
            form = {"format": "wav", "sample_rate": RATE}
            assert start == {"type": "audio.start", **place, "sentence_text": "One. Two.", **form}
            assert done.items() >= {"type": "audio.done", **place, "total_bytes": len(sound), "error": False}.items()
            assert ended == {"type": "session.done", "utterance_index": index, "total_sentences": 1}
            assert sound == encode(SPEECH, RATE, "wav") and service.requests[index].voice == "Nova"
        assert (await socket.finish())[0][0]["total_sentences"] == 0
        await socket.send("session.close")
        await socket.connection.wait_closed()
        assert socket.connection.close_code == 1000


@pytest.mark.parametrize(
    ("granularity", "expected"),
    [
        ("sentence", ['Dr. Li paid 3.50, "too much."', "Why?", "好。", "Yes"]),
        ("clause", ["Dr. Li paid 3.50,", '"too much."', "Why?", "好。", "Yes"]),
    ],
)
async def test_sentences_are_the_same_however_the_text_is_cut(api, granularity, expected):
    async with connected(api, split_granularity=granularity, response_format="pcm") as socket:
        for size in 1, 5, 100:
            await socket.type('Dr. Li paid 3.50, "too much." Why?\n好。Yes', size)
            early, _ = await socket.until("audio.done")
            assert texts(early + (await socket.finish())[0]) == expected


async def test_sentences_are_cut_from_the_visible_text_and_are_not_read_as_markup_again(api, service):
    text = "Meet Gen. Lee on Jan. 5 at 9 a.m. sharp. <!-- Ask first. Really. --> It is ~~easy. Or~~ `<!-- hard -->`."
    expected = ["Meet Gen. Lee on Jan. 5 at 9 a.m. sharp.", "It is <!-- hard -->."]
    async with connected(api, split_granularity="sentence") as socket:
        for size in 1, 200:
            await socket.type(text, size)
            assert texts((await socket.finish())[0]) == expected
    assert [visible_text(request.say) for request in service.requests] == expected * 2


@pytest.mark.parametrize(
    "first",
    [
        {"type": "input.text", "text": "Hi"},
        {"type": "session.config", "voice": "nobody"},
        {"type": "session.config", "language": "English"},
        [],
    ],
    ids=str,
)
async def test_a_bad_first_message_ends_the_session(api, first):
    async with connected(api) as socket:
        await socket.connection.send(json.dumps(first))
        assert (await socket.until("error"))[0][0]["message"]
        await socket.connection.wait_closed()
        assert socket.connection.close_code == 1008


async def test_a_later_bad_message_is_refused_and_the_session_goes_on(service):
    async with serving(service, limits={"max_speech_characters": 20}) as api, connected(api, seed=1) as socket:
        await socket.type("Hello.", 6)
        bad = [{"type": "input.text", "text": text} for text in (3, "a" * 15)]
        for message in "{", *map(json.dumps, [*bad, {"type": "session.config"}, {"type": "other"}]):
            await socket.connection.send(message)
            assert len((await socket.until("error"))[0]) == 1
        assert texts((await socket.finish())[0]) == ["Hello."]


async def test_a_failure_in_mid_speech_is_told_and_a_disconnect_aborts(api, service):
    async with connected(api, stream_audio=True, response_format="pcm") as socket:
        service.midway = StageLost("The talker is gone.")
        await socket.type("Hello.", 6)
        (_, error, done, _), sound = await socket.finish()
        assert sound and (error["code"], error["partial_audio"], done["error"]) == ("stage_lost", True, True)
        service.midway = asyncio.Event()
        await socket.type("Hello.", 6)
        await socket.send("input.done")
        await socket.until("sound")
    await eventually(lambda: not service.running)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["piper", "qwen3_tts"])
async def test_speech_starts_before_the_text_ends_and_is_that_of_the_whole_text(qwen3_tts, model):
    name, fields = "en_US-ljspeech-medium", {"seed": 1, "response_format": "pcm", "language": "en"}
    if model == "qwen3_tts":
        name = str(qwen3_tts("custom_voice"))
        fields |= {"non_streaming_mode": False, "ignore_eos": True, "max_new_tokens": 40}
    opening, rest = "Hello there. It is ", "late."
    async with open_pipeline(name) as pipeline, serving(pipeline) as api:
        whole = (await api.http.post("/v1/audio/speech", json={"input": opening + rest, **fields})).raise_for_status()
        async with connected(api, stream_audio=True, **fields) as socket:
            await socket.type(opening, 3)
            _, first = await socket.until("sound")
            await socket.type(rest, 2)
            sound = first + (await socket.finish())[1]
            ours, expected = (memoryview(data).cast("h") for data in (sound, whole.content))
            assert max(abs(a - b) for a, b in zip(ours, expected, strict=True)) <= 1e-4 * 32768 < max(ours)
            await socket.type(opening, 100)
            await socket.until("sound")
        await api.until_idle()


async def test_a_server_that_shuts_down_says_so(api, service):
    async with connected(api, seed=1) as socket:
        await socket.finish()
        service.admission.closed.set()
        assert (await socket.until("error"))[0][0]["code"] == "unavailable"
        await socket.connection.wait_closed()
        assert socket.connection.close_code == 1012
