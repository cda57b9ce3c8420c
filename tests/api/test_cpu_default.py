"""The official SDK against the CPU default's trained models, through Ray Serve."""

import asyncio
import base64
from contextlib import aclosing

import httpx
import numpy as np
import pytest
import pytest_asyncio
import websockets

from tests.api.harness import Api, audio_part
from tests.media.files import LOSSY, audio_file, play
from tests.support.hearing import CPU_DEFAULT, hear, word_error_rate

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]

RATE = 24_000
SENTENCE = "The quick brown fox jumps over the lazy dog, and then it runs back home to sleep."
FIRST, SECOND = "What is the capital of France?", "Please tell me a very long story about a dragon."
PAUSE = bytes(2 * RATE)


@pytest.fixture(scope="module")
def url(launcher):
    return launcher.running().url


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def api(url):
    async with aclosing(Api(url, CPU_DEFAULT)) as api:
        yield api


async def speak(api, text, **options):
    options = {"voice": "alloy", "response_format": "pcm", "extra_body": {"seed": 0}, **options}
    return (await api.sdk.audio.speech.create(model=api.model, input=text, **options)).content


async def transcribe(api, file):
    return (await api.sdk.audio.transcriptions.create(model=api.model, file=file)).text


def floats(pcm):
    return np.frombuffer(pcm, "<i2") / 32767


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def recording(api):
    return floats(await speak(api, SENTENCE))


async def test_a_spoken_question_gets_a_streamed_spoken_answer(api):
    question = audio_part(audio_file(floats(await speak(api, FIRST)), RATE))
    stream = await api.sdk.chat.completions.create(
        model=api.model,
        messages=[{"role": "user", "content": [question]}],
        modalities=["text", "audio"],
        audio={"voice": "alloy", "format": "pcm16"},
        temperature=0,
        seed=0,
        max_completion_tokens=40,
        stream=True,
        extra_headers={"X-Request-Id": "mine"},
    )
    assert stream.response.headers.get_list("x-request-id") == ["mine"]
    deltas = [chunk.choices[0].delta async for chunk in stream]
    text = "".join(delta.content or "" for delta in deltas)
    sound = b"".join(base64.b64decode(delta.audio.data or "") for delta in deltas if delta.audio)
    assert "Paris" in text and word_error_rate(text, hear(floats(sound), RATE)) < 0.1


async def test_faster_speech_in_another_voice_says_the_same(api):
    voice = (await api.http.get("/v1/audio/voices")).json()["voices"][1]
    *_, rate, samples = play(await speak(api, SENTENCE, voice=voice, speed=1.25, response_format="mp3"))
    assert word_error_rate(SENTENCE, hear(samples, rate)) < 0.1


async def test_copies_of_a_recording_give_its_transcript(api, recording):
    original = await transcribe(api, audio_file(recording, RATE))
    assert word_error_rate(SENTENCE, original) < 0.1
    lossless = [audio_file(recording, RATE, kind) for kind in ("wav24", "float", "flac")]
    lossless.append(audio_file(np.stack([recording] * 2), RATE))
    assert set(await asyncio.gather(*(transcribe(api, file) for file in lossless))) == {original}
    lossy = [audio_file(recording, RATE, kind) for kind in LOSSY]
    lossy += [audio_file(recording, RATE, stored_rate=rate) for rate in (8_000, 96_000)]
    rates = [word_error_rate(original, text) for text in await asyncio.gather(*(transcribe(api, f) for f in lossy))]
    assert max(rates) <= 0.1


async def test_a_50_ms_clip_is_not_turned_into_a_sentence(api, recording):
    assert len((await transcribe(api, audio_file(recording[RATE:][: RATE // 20], RATE))).split()) <= 2


async def test_silence_and_a_long_recording(api, recording):
    assert await transcribe(api, audio_file(np.zeros(3 * RATE), RATE)) == ""
    first, second = [floats(await speak(api, text) + 11 * PAUSE) for text in (FIRST, SECOND)]
    long = np.concatenate([first, second, recording])
    assert len(long) > 30 * RATE  # The last sentence lies across Whisper's 30 s.
    assert word_error_rate(f"{FIRST} {SECOND} {SENTENCE}", await transcribe(api, audio_file(long, RATE))) < 0.1


async def test_a_two_turn_conversation_whose_second_answer_is_interrupted(api):
    first, second = await speak(api, FIRST), await speak(api, SECOND)
    async with api.realtime(temperature=0, seed=0, audio={"input": {"transcription": {"model": "any"}}}) as call:
        await call.say(PAUSE + first + PAUSE)
        answer = (await call.until("response.done")).response
        text = answer.output[0].content[0].transcript
        assert answer.status == "completed" and "Paris" in text
        assert word_error_rate(text, hear(floats(call.sound(answer.id)), RATE)) < 0.1
        (began,), (ended,) = (call.seen(f"input_audio_buffer.speech_{edge}") for edge in ("started", "stopped"))
        end_of_clip = 1000 + len(first) / 48
        assert 600 < began.audio_start_ms < 1000 and end_of_clip < ended.audio_end_ms < end_of_clip + 700

        await call.say(second + PAUSE)
        await call.until("response.output_audio.delta")
        await call.say(first)  # With no pause after it, this turn stays open.
        cut = (await call.until("response.done")).response
        assert (cut.status, cut.status_details.reason) == ("cancelled", "turn_detected")
        assert cut.usage.input_tokens > answer.usage.total_tokens
        await api.until_idle()

        await call.sdk.conversation.item.truncate(item_id=cut.output[0].id, content_index=0, audio_end_ms=0)
        await call.until("conversation.item.truncated")
        assert call.events[-2].type == "response.done"
    heard = [event.transcript for event in call.seen("conversation.item.input_audio_transcription.completed")]
    assert word_error_rate(f"{FIRST} {SECOND}", " ".join(heard)) < 0.1


@pytest.mark.parametrize("way", ["whole", "stream", "websocket"])
async def test_a_client_that_leaves_is_aborted_in_every_stage(api, way):
    async def ask():
        if way != "websocket":  # Left alone, this would take minutes.
            return await api.chat(SECOND, voice="alloy", max_tokens=4000, ignore_eos=True, stream=way == "stream")
        async with api.realtime(temperature=5) as call:
            await call.type(SECOND)
            await call.answer()

    asking = asyncio.create_task(ask())
    while not await api.in_flight():
        assert not asking.done()
    asking.cancel()
    await api.until_idle()


async def test_refusals_and_cut_streams_pass_through_serves_proxy(api):
    with pytest.raises(websockets.InvalidStatus, match="404"):
        await websockets.connect(api.url.replace("http", "ws") + "/v1/realtime?model=other")
    speech = {"input": " ".join([SENTENCE] * 200), "stream": True, "timeout_s": 5}
    with pytest.raises(httpx.RemoteProtocolError):
        await api.http.post("/v1/audio/speech", json=speech)
    await api.until_idle()
