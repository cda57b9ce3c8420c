"""The listener with trained weights, on recorded speech. `python -m bench.hearing` measures it on many more clips."""

import asyncio
import itertools
import logging
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import transformers

from ray_omni import Audio, BadRequest, Request
from ray_omni.api.transcript import Transcript
from ray_omni.engines.torch.graphs import Graphs
from ray_omni.media.decode import decode_audio
from ray_omni.media.encode import encode
from ray_omni.media.limits import Limits
from ray_omni.media.turns import InputBuffer, TurnRules
from ray_omni.models.whisper import alignment
from ray_omni.models.whisper.picker import Pick
from ray_omni.models.whisper.recogniser import _before_repeats
from ray_omni.parts.replica import Replica
from ray_omni.pipeline.control.admission import confirmation
from ray_omni.pipeline.protocol.transcription import Transcription, Word
from ray_omni.stages import coverage
from ray_omni.stages.segments import group
from tests.api.harness import serving
from tests.media.files import audio_file
from tests.support import speech
from tests.support.hearing import word_error_rate
from tests.support.recording import run_again
from tests.support.rig import Rig

RATE = 16_000
TIME = np.arange(4 * RATE) / RATE


def trained(test):
    marks = (
        pytest.mark.skipif(not speech.INSTALLED, reason=speech.WHY_SKIPPED),
        pytest.mark.asyncio(loop_scope="module"),
    )
    return pytest.mark.slow(marks[0](marks[1](test)))


@pytest.fixture(scope="module")
def rigs():
    return {}


@pytest.fixture
def rig(rigs):
    """Made on first use, since it needs the running loop."""
    return lambda: rigs.get("base") or rigs.setdefault("base", Rig("openai/whisper-base"))


async def hear(rig, *audios, each_turn=lambda: None, **options):
    transcripts = [Transcript() for _ in audios]
    requests = [Transcription(a if isinstance(a, Audio) else Audio(a, RATE), **options) for a in audios]
    reading = asyncio.gather(*(one.read(rig, request) for one, request in zip(transcripts, requests, strict=True)))
    await rig.until(reading.done, each_turn)
    reading.result()
    return transcripts


@trained
async def test_padded_steps_from_graphs_give_the_same_words_and_times(rig, monkeypatch):
    """The prompt has more tokens than the largest graph."""
    audios, options = [clip.audio for clip in speech.cards()[:3]], {"prompt": "Cards, " * 9, "times": "word"}
    expected = await hear(rig(), *audios, **options)
    monkeypatch.setattr(Replica, "graphs", lambda replica: Graphs(replica.kernels, run_again, max_rows=8))
    padded = Rig("openai/whisper-base")
    for heard, plain in zip(await hear(padded, *audios, **options), expected, strict=True):
        assert [own.words for own in heard.segments] == [own.words for own in plain.segments] != []
    stats = padded.stage("listener").stats()
    assert stats["graph_replays"] > 20 and not stats["fallbacks"]


@trained
@pytest.mark.parametrize("name", ["openai/whisper-tiny", "openai/whisper-tiny.en"])
async def test_a_full_window_in_float32_gives_the_tokens_of_transformers(name):
    rig = Rig(name, stages={"listener": {"window": "full", "quantization": None}})
    processor, audio = transformers.WhisperProcessor.from_pretrained(name), speech.read_aloud()[1].audio
    features = processor(audio.samples, sampling_rate=RATE, return_tensors="pt").input_features
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    with torch.inference_mode():
        expected = model.generate(features, prompt_ids=processor.get_prompt_ids("Austen", return_tensors="pt"))
    (heard,) = await hear(rig, audio, prompt="Austen", times="word")
    assert [token for segment in heard.segments for word in segment.words for token in word.tokens] == expected[
        0
    ].tolist()
    assert heard.language == "en"


@trained
async def test_short_turns_are_heard_together_as_they_are_alone_and_never_repeat(rig):
    # Each of these loops on a short window with no silence after it.
    clips = [speech.prompt(name, telephone) for name in ("activated", "digits/6", "vm-toreply") for telephone in (0, 1)]
    stage = rig().stage("listener")
    with mock.patch.object(stage.recogniser.network, "encode", wraps=stage.recogniser.network.encode) as encode:
        together = await hear(rig(), *(clip.audio for clip in clips))
    assert [call.args[0].shape[1] < 400 for call in encode.call_args_list] == [True] * 6
    assert not any(word_error_rate(clip.text, one.text) for clip, one in zip(clips, together, strict=True))
    assert stage.counters["stepped_requests"] > stage.counters["steps"]
    stage._cache.clear()
    assert (await hear(rig(), clips[-1].audio))[0].text == together[-1].text


@trained
async def test_noise_hum_and_beeps_are_no_words_and_quiet_speech_is(rig):
    clip, hum = speech.read_aloud()[4], [0.05 / k * np.sin(2 * np.pi * 50 * k * TIME) for k in range(1, 12)]
    noise = np.random.default_rng(0).normal(0, 0.003, len(TIME))
    beeps = 0.3 * np.sin(2 * np.pi * 440 * TIME) * (TIME % 1 < 0.3)
    quiet = clip.audio.samples / np.abs(clip.audio.samples).max() * 0.003
    inverted = decode_audio(audio_file(np.stack([clip.audio.samples, -clip.audio.samples]), RATE), Limits())
    *wordless, soft, stereo, plain = await hear(rig(), noise, hum[0], sum(hum), beeps, quiet, inverted, clip.audio)
    assert [heard.text for heard in wordless] == [""] * 4
    assert soft.text == stereo.text == plain.text and word_error_rate(clip.text, plain.text) < 0.15


@trained
async def test_language_translation_and_prompt(rig):
    spanish, english = speech.spanish(), speech.read_aloud()[1]
    (heard,), (translated,) = await hear(rig(), spanish.audio), await hear(rig(), spanish.audio, translate=True)
    assert (heard.language, heard.text) == ("es", spanish.text) and "only person" in translated.text
    (plain,), (told,) = (
        await hear(rig(), english.audio),
        await hear(rig(), english.audio, prompt="SHE WAS NOT AN ILL-DISPOSED GIRL. <|de|>"),
    )
    assert "disposed" in told.text.lower() and told.text != plain.text
    with pytest.raises(BadRequest, match="does not know the language"):
        await hear(rig(), english.audio, language="Klingon")


@trained
@pytest.mark.parametrize(("asked", "code"), [("nb", "no"), ("jv", "jw"), ("fil-PH", "tl"), ("auto", "en")])
async def test_the_language_codes_that_browsers_send_are_known(rig, asked, code):
    (heard,) = await hear(rig(), speech.prompt("call-waiting").audio, language=asked)
    assert heard.language == code


@pytest.mark.slow
async def test_a_checkpoint_that_cannot_translate_refuses_to(published):
    request = Transcription(Audio(np.ones(RATE, np.float32), RATE), translate=True)
    reasons = {"openai/whisper-large-v3-turbo": "trained only to transcribe", "openai/whisper-tiny.en": "only English"}
    for model, reason in reasons.items():
        family = published({"model": model})
        with pytest.raises(BadRequest, match=reason):
            family.frontend().plan_transcription(request)
        assert not family.frontend().info.translates


@trained
async def test_the_speech_after_an_early_stop_is_transcribed(rig):
    audio = decode_audio((Path(__file__).parents[1] / "data/whisper_stops_early.flac").read_bytes(), Limits())
    (heard,) = await hear(rig(), audio, times="word")
    for phrase in "copy each", "drop old tables", "track page view", "that is all", "not counting salaries":
        assert heard.text.lower().count(phrase) == 1
    words = [word for segment in heard.segments for word in segment.words]
    assert [word.start for word in words] == sorted(word.start for word in words)
    assert words[-1].end == pytest.approx(audio.seconds, abs=0.6)


@trained
@pytest.mark.parametrize("first", ["en", "es"])
async def test_each_language_of_a_recording_is_written_in_that_language(rig, first):
    english = [speech.prompt("conf-onlyperson"), speech.prompt("agent-pass")]
    spanish = [speech.spanish("vm-nobodyavail"), speech.spanish("vm-toforward")]
    clip = speech.one_after_another(english + spanish if first == "en" else spanish + english, pause_s=1)
    (heard,) = await hear(rig(), clip.audio)
    for phrase in "only person in this conference", "enter your password", "para responder", "a otro usuario":
        assert heard.text.count(phrase) == 1
    assert word_error_rate(clip.text, heard.text) < 0.1


@trained
async def test_a_short_remark_in_another_language_is_not_translated(rig):
    clips = [speech.prompt("vm-sorry"), speech.spanish(), speech.prompt("agent-pass")]
    clip = speech.one_after_another(clips, pause_s=0.5)
    (heard,) = await hear(rig(), clip.audio)
    assert word_error_rate(clip.text, heard.text) == 0


@trained
async def test_a_sentence_that_a_caller_repeats_is_written_twice(rig):
    names = "conf-onlyperson", "vm-sorry", "vm-sorry", "agent-pass"
    clip = speech.one_after_another([speech.prompt(name) for name in names], pause_s=0.3)
    turn = encode(np.pad(clip.audio.samples, (0, 2 * RATE)), RATE, "pcm")
    settings = {"input": {"turn_detection": {"type": "server_vad", "silence_duration_ms": 1200}}}

    async def call_in():
        async with serving(rig()) as api, api.realtime(type="transcription", audio=settings) as call:
            await call.say(turn)
            return await call.until("conversation.item.input_audio_transcription.completed")

    calling = asyncio.create_task(call_in())
    await rig().until(calling.done)
    assert word_error_rate(clip.text, calling.result().transcript) == 0


@trained
async def test_a_greeting_of_two_words_is_heard_as_often_as_with_the_full_window(rig):
    requests = [Request(say="Hello there.", speak=True, seed=seed) for seed in range(20)]
    replies = await Rig("en_US-ljspeech-medium").run(*requests)
    heard = await hear(rig(), *(reply.audio for reply in replies))
    # With the 30 s window, 16 of the 20 are right.
    assert sum(word_error_rate("Hello there.", one.text) == 0 for one in heard) >= 16


@trained
async def test_times_streaming_and_a_crash_in_a_recording_of_several_windows(rig, monkeypatch):
    recogniser = rig().stage("listener").recogniser
    monkeypatch.setattr(recogniser, "window_s", 5)
    monkeypatch.setattr(recogniser, "rows", 14)  # It was built with 8, so one request now gets one row at a time.
    clips, pause = [speech.prompt(name) for name in ("vm-youhave", "conf-muted", "auth-thankyou")], np.zeros(2 * RATE)
    samples = np.concatenate([part for clip in clips for part in (pause, clip.audio.samples)])
    worker, transcript, seen = rig().workers["listener"], Transcript(), []

    async def follow():
        async for delta in transcript.follow(rig(), Transcription(Audio(samples, RATE), times="word")):
            if not seen:
                assert worker.stage.tasks, "the first text waited for the last"
                worker.stage._cache.clear()
                worker.evict()
            seen.append(delta)

    before, following = worker.stage.counters["windows"], asyncio.create_task(follow())
    await rig().until(following.done)
    following.result()
    assert transcript.timings["attempts"] == 2 and worker.stage.counters["windows"] - before == len(seen) > 1
    start = 0
    for clip, segment in zip(clips, transcript.segments, strict=True):
        loud = start + 2 + np.flatnonzero(np.abs(clip.audio.samples) > 0.02) / RATE
        assert word_error_rate(clip.text, segment.text) == 0 and len(segment.words) == len(clip.text.split())
        assert (segment.start, segment.end) == pytest.approx((loud[0], loud[-1]), abs=0.2)
        assert (np.diff([time for word in segment.words for time in (word.start, word.end)]) >= 0).all()
        start += 2 + clip.audio.seconds
    await rig().assert_empty()


@trained
@pytest.mark.parametrize(("repeats", "most"), [(1, 448), (1, 100), (None, 448)], ids=["whole", "split", "loop"])
async def test_a_script_of_many_tokens_is_not_cut_off_and_a_loop_is(rig, monkeypatch, repeats, most):
    """The small checkpoints cannot write Hindi, so the decoder is made to. Each second of sound holds 36 tokens."""
    recogniser, audio = rig().stage("listener").recogniser, speech.read_aloud()[2].audio
    network, vocabulary = recogniser.network, recogniser.vocabulary
    text = "भारत एक विशाल देश है और यहाँ बहुत सारी भाषाएँ बोली जाती हैं। আমি বাংলায় গান গাই এবং দেশের মানুষকে খুব ভালোবাসি।"
    tokens = vocabulary.context(text, 999)[1:]

    def decode(rows, inputs):
        row = network.rows[rows[0]]
        row.tokens += len(inputs[0].tokens)
        script = tokens[: len(tokens) * row.window.dense // 304] if repeats else tokens[:7] * 99
        return [(Pick([*script, vocabulary.end][max(row.tokens - 4, 0)], 0.0, 0.0, []), None)]

    def attention(row, queries, positions):
        """The tokens are spread evenly over the sound."""
        distances = torch.linspace(0, positions, len(queries))[:, None] - torch.arange(positions)
        return (-distances.abs()).softmax(1)[None]

    # The scripted words are not the clip's, so they do not cover its speech.
    monkeypatch.setattr(coverage, "uncovered_utterances", lambda clip, words: [])
    monkeypatch.setattr(recogniser, "decode", decode)
    monkeypatch.setattr(network, "attention", attention)
    monkeypatch.setattr(network, "max_tokens", most if most == 448 else len(tokens) - 1)
    rig().stage("listener")._cache.clear()
    (heard,) = await hear(rig(), audio, language="hi")
    assert len(tokens) > 30 * audio.seconds
    if not repeats:
        assert heard.text == vocabulary.text(tokens[:7]).strip()
    else:
        assert heard.text == text if most == 448 else heard.text.count("भारत एक") == 2


@trained
async def test_a_request_logs_its_stages_and_no_content_and_a_withdrawn_guess_nothing(rig, caplog):
    caplog.set_level(logging.INFO, "ray_omni")
    audio, outcomes = speech.prompt("call-waiting").audio, []

    async def guess():
        confirmation.set(asyncio.Event())
        await rig().transcribe(audio)

    with mock.patch.object(rig(), "on_outcome", lambda outcome, timings: outcomes.append(outcome)):
        guessing = asyncio.create_task(guess())
        await rig().until(lambda: rig().stage("listener").tasks)
        guessing.cancel()
        await rig().assert_empty()
        (heard,) = await hear(rig(), audio, request_id="mine")
    (line,) = caplog.messages
    assert line.startswith("request mine stop: ") and " listener=" in line and outcomes == ["stop"]
    assert "waiting" in heard.text.lower() and "waiting" not in line.lower()


def test_tokens_start_where_their_attention_does_and_never_go_back():
    attention = torch.full((2, 4, 100), 0.001)
    for token, (start, end) in enumerate([(0, 20), (20, 35), (35, 80), (80, 100)]):
        attention[:, token, start:end] = 0.05
    attention[0, 3, 5:15] = 0.3  # One head's stray look.
    assert alignment.token_starts(attention) == [0, 20, 35, 80]


def test_words_are_whole_characters_and_segments_end_with_sentences():
    def split(pieces, language):
        return alignment.word_starts(pieces, lambda some: b"".join(some).decode(errors="replace"), language)

    assert split([b" Hel", b"lo", b",", b" \xc3", b"\xa9", b"t"], "fr") == [0, 3]
    assert split([b"\xe6\x9d", b"\xb1", "京".encode(), "。".encode()], "zh") == [0, 2]
    texts = [" Mr.", " Lee", " left.", " Then", " came", " rain"]
    words = [Word(text, start, start + 0.4, []) for text, start in zip(texts, [0, 0.4, 0.8, 1.2, 1.6, 3], strict=True)]
    assert [len(segment) for segment in group(words)] == [3, 2, 1]


@pytest.mark.parametrize(
    ("tokens", "kept"),
    [([9, 8, *[1, 2] * 9], 4), ([5] * 30, 1), ([*range(30), 1, 1, 1], None), ([*range(9)] * 2, None)],
)
def test_only_a_long_repetition_is_a_loop(tokens, kept):
    assert _before_repeats(tokens) == kept


@trained
async def test_a_language_is_chosen_only_among_those_given(rig):
    digits = [speech.spanish_digit(number) for number in (1, 4, 12, 14, 15)]
    free = await hear(rig(), *digits)
    promised = await hear(rig(), *digits, languages=["en", "Spanish"])
    assert {heard.language for heard in free} - {"en", "es"}
    assert {"es"} <= {heard.language for heard in promised} <= {"en", "es"}
    with pytest.raises(BadRequest, match="Klingon") as refusal:
        await hear(rig(), digits[0], languages=["en", "Klingon"])
    assert refusal.value.param == "languages"


@trained
async def test_the_fading_end_of_a_turn_is_not_another_turn(rig):
    """The Agents SDK commits what is left as it hangs up. Whisper would hear the end of "France" as "you"."""
    said = await Rig("en_US-ljspeech-medium").one(Request(say="What is the capital of France?", speak=True, seed=0))
    for frames_before in range(20, 24):
        pcm = bytes(1920 * frames_before) + encode(said.audio.samples, said.audio.sample_rate, "pcm") + bytes(144_000)
        committed, whole = InputBuffer("pcm", 60), InputBuffer("pcm", 60)
        for buffer, start in itertools.product((committed, whole), range(0, len(pcm), 1920)):
            buffer.append(pcm[start : start + 1920], TurnRules(0.5, 0.3, 0.5))
        rest = whole.take()
        assert rest.samples.any() and not committed.take_for_commit().samples.any()
        assert (await hear(rig(), rest))[0].text == ""
