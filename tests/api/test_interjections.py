"""Speech over an answer, with `semantic_vad`. A recorded word stands for it, and the listener's text is scripted."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from ray_omni.api.realtime import interjection
from ray_omni.api.realtime.interjection import is_backchannel
from ray_omni.pipeline.protocol.transcription import TranscriptDelta
from tests.api.harness import eventually, serving
from tests.api.test_turn_taking import pcm, settle, silence
from tests.support import speech

pytestmark = pytest.mark.skipif(not speech.INSTALLED, reason=speech.WHY_SKIPPED)
STARTED = "input_audio_buffer.speech_started"


@pytest.mark.parametrize("text", ["Uh-huh.", " Mm-hmm.", "Mhm", "Hmm...", "Aha!", "Uh"])
def test_a_hum_is_a_backchannel(text):
    assert is_backchannel(text)


@pytest.mark.parametrize(
    "text", ["No.", "Uh, wait", "Uh-uh.", "Mm-mm.", "Huh?", "Hmm?", "Uh-oh.", "Yes.", "A.", "", "等等"]
)
def test_a_word_or_a_hum_that_objects_is_not(text):
    assert not is_backchannel(text)


@pytest.fixture
def word():
    return pcm(speech.prompt("digits/2").audio)


@pytest.fixture
def answering(service, monkeypatch):
    """A call whose answer is under way, and whose listener hears the given text."""
    monkeypatch.setattr(interjection, "_PATIENCE_S", 60)

    @asynccontextmanager
    async def start(text, type="semantic_vad"):
        service.midway = asyncio.Event()
        service.heard = lambda request: [TranscriptDelta(text, [1], "en", [])]
        async with (
            serving(service.with_listener()) as api,
            api.realtime(audio={"input": {"turn_detection": {"type": type}}}) as call,
        ):
            await call.type("Go on.")
            await call.sdk.response.create()
            await call.until("response.output_audio.delta")
            yield call

    return start


async def say_in_frames(call, sound):
    for start in range(0, len(sound), 1920):
        await call.say(sound[start : start + 1920])
        await settle(call)


@pytest.mark.parametrize("is_paced", [True, False])
async def test_a_hum_neither_stops_an_answer_nor_gets_one_but_is_a_turn_after_it(answering, service, word, is_paced):
    async with answering("Uh-huh.") as call:
        await (say_in_frames(call, word + silence(1)) if is_paced else call.say(word + silence(1), size=10**6))
        await settle(call)
        assert service.transcribed and not call.seen(STARTED)
        service.midway.set()
        assert (await call.until("response.done")).response.status == "completed"
        await asyncio.sleep(1.1)  # The answer has a second of sound.
        await call.say(word + silence(1))
        await call.until("response.done")
    assert len(call.seen(STARTED)) == len(call.seen("input_audio_buffer.committed")) == 1
    assert service.requests[-1].messages[-1].parts == ["Uh-huh."]


@pytest.mark.parametrize(("text", "type"), [("No.", "semantic_vad"), ("Uh-huh.", "server_vad")])
async def test_a_word_interrupts_and_is_answered(answering, service, word, text, type):
    async with answering(text, type) as call:
        await say_in_frames(call, word + silence(1))
        assert call.seen("response.done")[0].response.status_details.reason == "turn_detected"
        await eventually(lambda: service.requests[-1].messages[-1].parts == [text])
    assert call.seen(STARTED)[0].audio_start_ms < 300


async def test_speech_interrupts_if_the_listener_is_too_late_to_tell(answering, service, word, monkeypatch):
    monkeypatch.setattr(interjection, "_PATIENCE_S", 0.05)
    service.before_hearing = asyncio.Event()
    async with answering("Uh-huh.") as call:
        await say_in_frames(call, word)
        await asyncio.sleep(0.06)
        await say_in_frames(call, silence(0.04))
        assert call.seen(STARTED)
