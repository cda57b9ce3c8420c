"""Whisper and Piper by themselves, and texts that are read aloud with no thinker."""

import asyncio

import numpy as np
import pytest

from ray_omni import AudioDelta, BadRequest, Message, Request, Sampling
from ray_omni.common.errors import ConfigError
from ray_omni.models.piper.voice_file import FRAME_SAMPLES, VoiceFile
from ray_omni.stages.streams import CODES
from tests.support.hearing import CPU_DEFAULT, word_error_rate
from tests.support.rig import Rig, family_of
from tests.support.samples import clip

VOICE = "en_US-john-medium"
TEXT = "Well, the quick brown fox jumps over the lazy dog.  It costs 3.5 dollars!\n\nThen Dr. Smith runs back home. "


def reading(text=TEXT, **options):
    return Request(say=text, speak=True, seed=1, **options)


@pytest.mark.slow
async def test_what_a_voice_says_whisper_writes_down():
    piper, whisper = Rig(VOICE), Rig("openai/whisper-base")
    assert (piper.pools, whisper.pools, piper.info.voices) == (["talker", "vocoder"], ["listener"], (VOICE,))
    reply = await piper.one(reading(said := TEXT.partition("  ")[0]))
    hearing = asyncio.ensure_future(whisper.transcribe(reply.audio))
    await whisper.until(hearing.done)
    assert reply.text == said and word_error_rate(said, hearing.result()) < 0.15

    chat = Request([Message("user", "Hi")])
    for rig, request, message in (piper, chat, "cannot chat"), (whisper, chat, "can only transcribe"):
        with pytest.raises(BadRequest, match=message):
            await rig.one(request)
    with pytest.raises(BadRequest, match="cannot speak"):
        await whisper.one(reading())
    with pytest.raises(BadRequest, match="cannot transcribe"):
        await piper.transcribe(clip())


def test_a_voice_is_given_by_name_by_file_or_as_the_whole_collection(tmp_path):
    for suffix in (".onnx", ".onnx.json"):
        (tmp_path / f"mine{suffix}").symlink_to(VoiceFile(VOICE).file(".onnx.json"))

    def voices(model, **args):
        return family_of(model, **args).frontend().info.voices

    assert voices(tmp_path / "mine.onnx", stages={"talker": {"voices": [VOICE]}}) == ("mine", VOICE)
    assert voices("rhasspy/piper-voices") == ("en_US-ljspeech-medium", VOICE)
    with pytest.raises(ConfigError, match=r"^model: .*absent.onnx is neither"):
        voices(tmp_path / "absent.onnx")


@pytest.mark.parametrize("text", [TEXT, " a  b\n", "<|im_end|>é😀\x04東京", "e\u0301"])
@pytest.mark.slow
def test_a_text_split_into_tokens_joins_into_itself(qwen3, text):
    for chat in (family_of(CPU_DEFAULT).thinker.chat, family_of(qwen3).thinker.chat):
        tokens, pieces = zip(*chat.split(text), strict=True)
        assert "".join(pieces) == text and list(tokens) == chat.tokenize(text)


@pytest.mark.slow
async def test_speech_is_the_same_however_its_text_arrives_and_starts_before_the_end():
    rig, heard = Rig(VOICE), []
    whole = await rig.one(reading())

    async def typed():
        for at in range(1, len(TEXT), 3):
            if at > 60:
                await rig_has_spoken.wait()
            yield TEXT[at : at + 3]

    async def listen():
        async for event in rig.stream(reading(TEXT[0]), typed()):
            if isinstance(event, AudioDelta):
                heard.append(event.samples)
                rig_has_spoken.set()

    rig_has_spoken, call = asyncio.Event(), asyncio.create_task(listen())
    await rig.until(call.done)
    call.result()
    np.testing.assert_array_equal(np.concatenate(heard), whole.audio.samples)

    async def not_text():
        yield b"bytes"

    refused = rig.begin(reading(), not_text())
    await rig.until(refused.done)
    assert refused.exception().param == "more"
    await rig.assert_empty()


@pytest.mark.slow
@pytest.mark.parametrize("pool", ["talker", "vocoder"])
async def test_a_long_reading_holds_a_window_of_frames_and_resumes_where_it_was(pool):
    rig, request, held = Rig(VOICE, flow={"seconds_ahead": 2, "tokens_ahead": 8}), reading(3 * TEXT), []

    def weigh():
        for task in rig.stage("vocoder").tasks.values():
            held.append(sum(map(len, task.inputs[CODES]._pieces)))

    whole = await rig.one(request, each_turn=weigh)
    frames = len(whole.audio.samples) // FRAME_SAMPLES
    assert 0 < max(held) < frames / 2

    call = rig.begin(request)
    await rig.until(lambda: rig.channel.counters["received_audio"] > 1.7 * len(whole.audio.samples))
    await rig.idle(1)
    rig.crash(pool)
    await rig.until(lambda: rig.failovers)
    before = rig.stage("talker").counters["sent_codes"]
    await rig.until(call.done)
    np.testing.assert_allclose(call.result().audio.samples, whole.audio.samples, rtol=0, atol=1e-4)
    assert 0 < rig.stage("talker").counters["sent_codes"] - before < frames / 2
    await rig.assert_empty()


@pytest.mark.slow
async def test_blank_runs_and_a_frame_limit_end_a_reading_soon():
    rig = Rig(VOICE)
    spaced, plain = await rig.run(reading("Hello" + " " * 60_000 + "there.\n" + "\n" * 60_000), reading("Hello there."))
    np.testing.assert_array_equal(spaced.audio.samples, plain.audio.samples)
    cut = await rig.one(reading(500 * TEXT, talker=Sampling(max_tokens=50)))
    assert (len(cut.audio.samples), cut.finish_reason, cut.text) == (50 * FRAME_SAMPLES, "length", 500 * TEXT)
    await rig.assert_empty()


async def test_an_omni_model_reads_what_markdown_shows(qwen):
    rig = Rig(qwen)
    texts = "It was ~~easy~~ **hard**. <!-- ask legal first -->", "It was hard.", "<!-- a draft -->"
    marked, plain, hidden = await rig.run(*(reading(text, talker=Sampling(max_tokens=4)) for text in texts))
    assert marked.text.split() == plain.text.split()
    assert "nothing is left to read" in str(hidden)


async def test_only_a_talker_that_reads_hidden_states_needs_the_thinker_to_read_aloud(qwen3, qwen25):
    for model, pools in (qwen3, ["talker", "vocoder"]), (qwen25, ["thinker", "talker", "vocoder"]):
        plan = family_of(model).frontend().plan(reading("Hello."))
        assert list(plan.work) == pools
    rig = Rig(qwen3)
    silent, spoken = await rig.run(Request(say="Hello."), reading("Hello.", talker=Sampling(max_tokens=4)))
    assert (silent.text, silent.audio, silent.completion_tokens) == ("Hello.", None, 6) and spoken.audio
    assert not rig.stage("thinker").stats()["computed_tokens"]
    asked = Request([Message("user", [clip(), "Repeat."])], say="Hello.", speak=True, talker=Sampling(max_tokens=4))
    assert (await rig.one(asked)).text == "Hello." and rig.stage("thinker").stats()["computed_tokens"]
