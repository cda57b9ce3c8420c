"""Turns of recorded speech, found by the real detectors, against a scripted service."""

import asyncio
import logging
import runpy
import threading

import numpy as np
import pytest

from ray_omni import Audio, Request
from ray_omni.common.errors import Overloaded
from ray_omni.media import smart_turn
from ray_omni.media.encode import encode
from ray_omni.media.resample import at_rate
from ray_omni.media.smart_turn import SmartTurn
from ray_omni.pipeline.protocol.events import Done, TextDelta, ToolCallDelta
from ray_omni.pipeline.protocol.transcription import TranscriptDelta
from tests.api.harness import TEXT, Scripted, eventually, serving
from tests.support import speech
from tests.support.rig import Rig

pytestmark = pytest.mark.skipif(not speech.INSTALLED, reason=speech.WHY_SKIPPED)
COMPLETED, DELTA = (f"conversation.item.input_audio_transcription.{step}" for step in ("completed", "delta"))


def pcm(audio):
    """Without the silence at its end."""
    return encode(audio.samples[: np.flatnonzero(np.abs(audio.samples) > 0.02)[-1]], audio.sample_rate, "pcm")


def silence(seconds):
    return bytes(2 * round(24_000 * seconds))


@pytest.fixture(scope="module")
def words():
    return pcm(speech.prompt("all-circuits-busy-now").audio)


async def settle(call):
    """Returns once the session has handled all that was sent."""
    await call.sdk.send_raw('{"type": "input_audio_buffer.append", "audio": "!"}')
    await call.until("error")
    call.events.pop()


def turns(request):
    return [(message.role, *message.parts) for message in request.messages]


@pytest.mark.parametrize("listener", [True, False], ids=["cascade", "omni"])
async def test_an_answer_begins_in_the_pause_and_is_released_at_its_end(service, words, listener):
    service = service.with_listener() if listener else service
    async with serving(service) as api, api.realtime(return_timings=True) as call:
        await call.say(words + silence(0.35))
        await eventually(lambda: service.running)
        await settle(call)
        assert call.events[-1].type == "input_audio_buffer.speech_started"
        await call.say(silence(0.4))
        response = (await call.until("response.done")).response
        await call.answer()
    first, second = service.requests
    assert response.status == "completed" and turns(second) == [*turns(first), ("assistant", TEXT)]
    assert len(service.transcribed) == listener and isinstance(turns(first)[0][1], str) == listener
    timings = response.timings
    assert list(timings["stages"]) == ["listener"] * listener + ["thinker", "talker"]
    assert timings["stages"]["thinker"]["start_s"] < timings["turn_end_s"] < timings["first_audio_s"]


@pytest.mark.parametrize("law", ["pcmu", "pcma"])
async def test_a_turn_is_found_in_telephone_audio(api, service, words, law):
    samples = np.frombuffer(silence(1) + words + silence(1), "<i2") / 32768
    async with api.realtime(audio={"input": {"format": {"type": f"audio/{law}"}}}) as call:
        await call.say(encode(samples, 24_000, law), size=160)
        await call.until("response.done")
    (began,), (ended,) = (call.seen(f"input_audio_buffer.speech_{edge}") for edge in ("started", "stopped"))
    end_ms = 1000 + len(words) / 48
    assert 600 < began.audio_start_ms < 1000 and end_ms + 400 < ended.audio_end_ms < end_ms + 800
    ((_, turn),) = turns(service.requests[-1])
    assert turn.sample_rate == 8_000 and turn.seconds > len(words) / 48_000


async def test_a_draft_leaves_no_trace_when_speech_resumes(service, words):
    hints = {"input": {"transcription": {"language": "de", "prompt": "Circuits"}}}
    async with serving(service.with_listener()) as api, api.realtime(audio=hints) as call:
        await call.say(words + silence(0.3))
        await eventually(lambda: service.running)
        await call.say(words[:-4800])
        await eventually(lambda: not service.running)
        await call.say(words[-4800:] + silence(0.8))
        await call.until("response.done")
    assert [len(call.seen(kind)) for kind in ("response.created", "input_audio_buffer.committed", DELTA)] == [1] * 3
    assert turns(service.requests[-1]) == [("user", "transcribed")] and call.seen(COMPLETED)[0].transcript
    assert {(request.language, request.prompt) for request in service.transcribed} == {("de", "Circuits")}
    assert service.transcribed[-1].audio.seconds > 2 * len(words) / 48_000


async def test_the_call_of_a_draft_is_sent_only_once_the_turn_is_confirmed(service, words):
    def calling(id):
        return [TextDelta("", [1], tool_calls=[ToolCallDelta(0, id, "wait", "{}")]), Done("stop", 1, 1, {"stages": {}})]

    async with serving(service) as api, api.realtime(tools=[{"type": "function", "name": "wait"}]) as call:
        await call.say(words[:48_000])
        await eventually(lambda: service.prefills)  # The tools are read early.
        service.answers = [calling("dropped")]
        await call.say(words[48_000:] + silence(0.3))
        await eventually(lambda: service.running)
        service.answers = [calling("kept")]
        await call.say(words + silence(0.8))
        done = (await call.until("response.done")).response
    assert [item.call_id for item in done.output] == ["kept"] and "dropped" not in str(call.events)
    assert all(request.tools for request in service.requests)


@pytest.mark.parametrize("cause", ["new settings", "a busy server"])
async def test_a_draft_that_no_longer_holds_is_made_again(api, service, words, cause):
    service.before = Overloaded("Busy.") if cause == "a busy server" else None
    async with api.realtime() as call:
        await call.say(words + silence(0.35))
        await eventually(lambda: service.requests)
        if cause == "new settings":
            await call.sdk.session.update(session={"type": "realtime", "instructions": "Be brief."})
        await settle(call)
        service.before = None
        await call.say(silence(0.4))
        assert (await call.until("response.done")).response.status == "completed"
    assert len(service.requests[-1].messages) == 1 + (cause == "new settings") and not service.running


async def test_the_instructions_are_read_before_the_first_turn(api, service, words):
    async with api.realtime(instructions="Be brief.") as call:
        await eventually(lambda: service.prefills)
        await call.say(words + silence(0.8))
        await call.until("response.done")
    early, answer = service.prefills[0], service.requests[-1]
    assert (turns(early)[0], early.speak) == (turns(answer)[0], False) and answer.speak


async def test_two_turns_with_no_answer_between_are_one_message(service, words):
    service.before = asyncio.Event()
    async with serving(service.with_listener()) as api, api.realtime() as call:
        await call.say(words + silence(0.8) + words)
        assert (await call.until("response.done")).response.status == "cancelled"
        service.before.set()
        await call.say(silence(0.8))
        await call.until("response.done")
    assert turns(service.requests[-1]) == [("user", "transcribed", "\n", "transcribed")]


@pytest.mark.parametrize("detection", [{"type": "server_vad"}, None], ids=["at pauses", "push to talk"])
async def test_a_long_turn_is_heard_while_it_is_spoken_and_each_part_once(service, words, detection):
    service.heard = lambda request: [TranscriptDelta(f" part{len(kept)}", [1], "fr")]
    audio, kept = {"input": {"turn_detection": detection, "transcription": {}}}, []
    async with serving(service.with_listener()) as api, api.realtime(audio=audio) as call:
        for _ in range(9):
            await call.say(words + silence(0.3), size=9600)
            await settle(call)
            kept[:] = [request for request in service.transcribed if request.audio.seconds >= 5]
        assert call.seen(DELTA) and not call.seen("input_audio_buffer.committed")
        await call.sdk.input_audio_buffer.commit()
        whole = (await call.until(COMPLETED)).transcript
    last = service.transcribed[-1]
    pieces = [*(request for request in kept if request is not last), last]
    assert "".join(event.delta for event in call.seen(DELTA)) == whole and len(whole.split()) == len(pieces) > 1
    assert sum(piece.audio.seconds for piece in pieces) == pytest.approx(9 * (len(words) / 48_000 + 0.3), abs=0.1)
    assert (last.language, last.likely_language, last.prompt) == (None, "fr", whole.rpartition(" ")[0])


async def test_a_turn_that_cannot_be_transcribed_is_still_answered(service, words):
    service.before_hearing = Overloaded("Busy.")
    async with serving(service.with_listener()) as api, api.realtime(audio={"input": {"transcription": {}}}) as call:
        await call.say(words + silence(0.8))
        assert (await call.until("response.done")).response.status == "completed"
    assert call.seen(COMPLETED.replace("completed", "failed")) and isinstance(turns(service.requests[-1])[0][1], Audio)


async def test_an_idle_caller_is_prompted_once_the_answer_has_played(service, words):
    service.heard, detection = lambda request: [], {"type": "server_vad", "idle_timeout_ms": 2000}
    async with (
        serving(service.with_listener()) as api,
        api.realtime(audio={"input": {"turn_detection": detection}}) as call,
    ):
        await call.say(silence(3))
        await call.type("Hi")
        await call.answer()
        await call.say(silence(3.3))
        timeout = await call.until("input_audio_buffer.timeout_triggered")
        await call.until("response.done")
        await call.say(words + words)  # Someone who is speaking is not idle.
        await settle(call)
    assert 3000 < timeout.audio_start_ms <= 4200 and 2000 <= timeout.audio_end_ms - timeout.audio_start_ms < 2150
    assert call.seen("input_audio_buffer.committed")[0].item_id == timeout.item_id
    assert turns(service.requests[1])[-1] == ("user", "(silence)") and len(call.seen(timeout.type)) == 1


@pytest.mark.parametrize("abilities", [["chat", "transcription"], ["transcription"]], ids=str)
async def test_a_transcription_session_answers_nothing(words, abilities, caplog):
    caplog.set_level(logging.INFO, "ray_omni")
    service = Scripted(abilities=abilities)
    async with serving(service) as api, api.realtime(type="transcription", return_timings=True) as call:
        assert call.events[-1].session.type == "transcription"
        await call.say(words + silence(0.8))
        heard = await call.until(COMPLETED)
        await call.sdk.response.create()
        await call.until("error")
    assert heard.transcript == "transcribed" and list(heard.timings["stages"]) == ["listener"] and not service.requests
    assert f"turn {heard.item_id}: " in caplog.text and "transcribed" not in caplog.text


@pytest.mark.slow
async def test_semantic_vad_waits_for_an_unfinished_sentence_and_not_for_a_finished_one(service):
    said = [Request(say=text, speak=True, seed=0) for text in ("My number is, um,", "What time is it?")]
    unfinished, finished = (pcm(reply.audio) for reply in await Rig("en_US-ljspeech-medium").run(*said))

    async def silence_that_ends(turn, **detection):
        async with api.realtime(audio={"input": {"turn_detection": {"type": "semantic_vad", **detection}}}) as call:
            await call.say(turn + silence(9), size=48_000)
            await call.until("response.done")
            return call.seen("input_audio_buffer.speech_stopped")[0].audio_end_ms / 1000 - len(turn) / 48_000

    async with serving(service, turn_model=str(speech.smart_turn_file())) as api:
        assert await silence_that_ends(unfinished + silence(0.8) + finished) == pytest.approx(0.4, abs=0.15)
        for eagerness, longest in ("high", 2), ("auto", 4), ("low", 8):
            assert await silence_that_ends(unfinished, eagerness=eagerness) == pytest.approx(longest + 0.1, abs=0.2)
        assert "stands in" not in (await api.http.get("/v1/status")).text


def test_smart_turn_gets_the_features_that_its_makers_give_it():
    model, makers = SmartTurn(speech.smart_turn_file()), runpy.run_path(speech.smart_turn_file("_whisper_features.py"))
    audio, given, run = speech.prompt("agent-pass", telephone=True).audio, {}, model._session.run
    model._session.run = lambda outputs, inputs: given.update(inputs) or run(outputs, inputs)
    model.finished(audio)
    samples = at_rate(audio, 16_000).numpy()
    expected = makers["compute_whisper_log_mel_features"](
        np.pad(samples, (128_000 - len(samples), 0)), do_normalize=True
    )
    np.testing.assert_allclose(given["input_features"][0], expected, atol=1e-3)


async def test_a_silence_timer_stands_in_for_a_missing_model_and_says_so(service, words, tmp_path, caplog):
    audio = {"input": {"turn_detection": {"type": "semantic_vad"}}}
    async with serving(service, turn_model=str(tmp_path / "absent.onnx")) as api, api.realtime(audio=audio) as call:
        await call.say(words + silence(0.8))
        await call.until("response.done")
        status = (await api.http.get("/v1/status")).json()["turn_detection"]["semantic_vad"]
    assert "silence timer stands in" in status and status in caplog.text


async def test_a_hub_that_never_answers_holds_up_no_turn(service, words, monkeypatch):
    answered, audio = threading.Event(), {"input": {"turn_detection": {"type": "semantic_vad"}}}
    monkeypatch.setattr(smart_turn, "_PATIENCE_S", 0.05)
    monkeypatch.setattr(smart_turn.TurnModel, "_load", lambda self: answered.wait(60) and None)
    async with serving(service, turn_model="slow/hub") as api, api.realtime(audio=audio) as call:
        await call.say(words + silence(0.8))
        await call.until("response.done")
        status = (await api.http.get("/v1/status")).text
        answered.set()
    assert "stands in for Smart Turn until" in status
