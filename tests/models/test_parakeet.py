"""Parakeet against transformers. `python -m bench hearing` measures it on many more clips."""

import asyncio
from itertools import pairwise

import numpy as np
import pytest
import regex
import torch

from ray_omni import Audio, BadRequest
from ray_omni.api.transcript import Transcript
from ray_omni.engines.torch.graphs import Graphs
from ray_omni.media.resample import at_rate
from ray_omni.models.parakeet.recogniser import END_SILENCE_S
from ray_omni.parts.replica import Replica
from ray_omni.pipeline.protocol.transcription import Transcription
from tests.api.harness import refusal, serving_rig
from tests.support import speech
from tests.support.hearing import word_error_rate
from tests.support.parakeet import BLANK, PARAKEET, reference, write_parakeet
from tests.support.recording import run_again
from tests.support.rig import Rig, edited_copy, family_of
from tests.support.samples import clip
from tests.support.wire import wav_bytes

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_parakeet(tmp_path_factory.mktemp("parakeet"))


async def hear(rig, *audios, each_turn=lambda: None, **options):
    transcripts = [Transcript() for _ in audios]
    requests = [Transcription(audio, times="word", **options) for audio in audios]
    reading = asyncio.gather(*(one.read(rig, request) for one, request in zip(transcripts, requests, strict=True)))
    await rig.until(reading.done, each_turn)
    reading.result()
    return transcripts


def words_of(transcript):
    return [word for segment in transcript.segments for word in segment.words]


def unrounded(model):
    return Rig(model, stages={"listener": {"quantization": None}})


def by_transformers(model, *audios, silence_s=END_SILENCE_S):
    """Each clip is followed by silence. No word starts later than the clip's last frame."""
    transcribe = reference(model)
    for audio in audios:
        tokens, starts = transcribe(np.pad(audio.samples, (0, round(silence_s * 16_000))))
        yield tokens, np.minimum(starts, round(audio.seconds - 0.08, 2))


def assert_is_transformers(transcript, expected):
    tokens, starts = expected
    words = words_of(transcript)
    assert [token for word in words for token in word.tokens] == tokens and len(tokens) > 3
    firsts = np.cumsum([0] + [len(word.tokens) for word in words[:-1]])
    np.testing.assert_allclose([word.start for word in words], np.array(starts)[firsts], atol=1e-3)


async def test_tokens_and_times_are_those_of_transformers_alone_and_in_a_batch(tiny, monkeypatch):
    # Silence flattens the normalised features, of which a random model then writes too little to compare.
    monkeypatch.setattr("ray_omni.models.parakeet.recogniser.END_SILENCE_S", 0)
    clips = [clip(seconds, seed) for seed, seconds in enumerate([1.3, 2.04, 3.33, 24.9])]
    expected = list(by_transformers(tiny, *clips, silence_s=0))
    rig = unrounded(tiny)
    for own, tokens in zip(clips, expected, strict=True):
        assert_is_transformers(*await hear(rig, own), tokens)

    rig = unrounded(tiny)
    recogniser = rig.stage("listener").recogniser
    encode, decode, encoded, decoded = recogniser.encode, recogniser.decode, [], []
    recogniser.encode = lambda layer, states: encoded.append(len(states)) or encode(layer, states)
    recogniser.decode = lambda rows, inputs: decoded.append(len(rows)) or decode(rows, inputs)
    rig.held.add("listener")
    hearing = asyncio.ensure_future(hear(rig, *clips))
    await rig.until(lambda: sum(bool(request.has_started) for request in rig._requests.values()) == len(clips))
    await rig.idle()
    rig.held.clear()
    for transcript, tokens in zip(await hearing, expected, strict=True):
        assert_is_transformers(transcript, tokens)
    assert max(encoded) > 1 and max(decoded) > 1
    await rig.assert_empty()


async def test_padded_steps_from_graphs_give_the_same_tokens(tiny, monkeypatch):
    audios = [clip(seconds) for seconds in (2, 3, 5)]
    expected = await hear(Rig(tiny), *audios)
    monkeypatch.setattr(Replica, "graphs", lambda replica: Graphs(replica.kernels, run_again))
    rig = Rig(tiny)
    assert list(map(words_of, await hear(rig, *audios))) == list(map(words_of, expected))
    stats = rig.stage("listener").stats()
    assert stats["graph_replays"] > 20 and not stats["fallbacks"]


async def test_a_long_recording_goes_on_after_a_crash_with_each_word_once(tiny):
    recording = clip(130)
    undisturbed = Rig(tiny)
    (whole,) = await hear(undisturbed, recording)
    rig = Rig(tiny)

    def crash_midway():
        if rig.channel.counters["received_transcripts"] and not crashed:
            crashed.append(rig.crash("listener"))

    crashed = []
    (resumed,) = await hear(rig, recording, each_turn=crash_midway)
    assert rig.failovers == {"listener": 1} and words_of(resumed) == words_of(whole) and words_of(whole)[-1].end > 125
    assert rig.stage("listener").counters["windows"] < undisturbed.stage("listener").counters["windows"]


async def test_a_model_that_would_stay_on_one_frame_for_ever_is_moved_on(tiny, tmp_path):
    def always_stay(tensors):
        tensors["joint.head.bias"][BLANK : BLANK + 2] = torch.tensor([-100, 100])

    (heard,) = await hear(Rig(edited_copy(tiny, tmp_path, always_stay)), clip(0.8))
    assert sum(len(word.tokens) for word in words_of(heard)) == 14 * 10  # With its silence, it has 14 frames.


async def test_languages_rule_out_other_scripts(tiny):
    rig = Rig(tiny)

    async def scripts(**options):
        (heard,) = await hear(rig, clip(20), **options)
        return {name for name in ("Latin", "Cyrillic") if regex.search(rf"\p{{{name}}}", heard.text)}

    assert await scripts() == await scripts(languages=["en", "uk"]) == {"Latin", "Cyrillic"}
    assert await scripts(language="pt-BR") == await scripts(languages=["en", "Spanish"]) == {"Latin"}
    assert await scripts(language="ru") == {"Cyrillic"}


async def test_what_it_cannot_do_is_refused_on_every_route(tiny):
    async with serving_rig(Rig(tiny)) as api:

        async def refused(route="transcriptions", **form):
            return refusal(await api.http.post(f"/v1/audio/{route}", data=form, files={"file": wav_bytes(clip())}))

        assert "cannot translate" in (await refused("translations"))["message"]
        assert (await refused(prompt="Ulm"))["param"] == (await refused(keywords="Ulm"))["param"] == "prompt"
        assert (await refused(language="ja"))["param"] == "language"
        assert (await refused(languages=["en", "ja"]))["param"] == "languages"

        async with api.realtime(type="transcription") as call:
            hints = {"audio": {"input": {"transcription": {"prompt": "Ulm"}}}}
            await call.sdk.session.update(session={"type": "transcription", **hints})
            assert "sound alone" in (await call.until("error")).error.message


async def test_a_realtime_turn_of_several_pieces_needs_no_prompt(tiny):
    manual = {"input": {"turn_detection": None}}
    async with serving_rig(Rig(tiny)) as api, api.realtime(type="transcription", audio=manual) as call:
        await call.say(wav_bytes(clip(30))[44:], size=48_000)
        await call.sdk.input_audio_buffer.commit()
        done = await call.until("conversation.item.input_audio_transcription.completed")
    assert done.transcript and len(call.seen("conversation.item.input_audio_transcription.delta")) > 1


def test_the_footprint_is_that_of_the_published_weights():
    assert family_of(PARAKEET).footprint("listener").weights == pytest.approx(2 * 627e6, rel=0.01)


@pytest.mark.extended
@pytest.mark.skipif(not speech.INSTALLED, reason=speech.WHY_SKIPPED)
async def test_the_trained_model_writes_what_transformers_does_and_nothing_for_noise():
    said = speech.read_aloud()[1]
    (expected,) = by_transformers(PARAKEET, said.audio)
    rig = unrounded(PARAKEET)
    heard, noise = await hear(rig, said.audio, Audio(np.random.default_rng(0).normal(0, 0.1, 16_000), 16_000))
    assert_is_transformers(heard, expected)
    assert word_error_rate(said.text, heard.text) < 0.2 and noise.text == ""
    # With windows this short, the cuts fall inside the sentence.
    rig.stage("listener").recogniser.window_s = 2
    (in_windows,) = await hear(rig, said.audio)
    assert word_error_rate(said.text, " ".join(in_windows.text.split()[:8])) == 0
    assert rig.stage("listener").counters["windows"] > 3
    with pytest.raises(BadRequest, match="cannot translate"):
        await hear(rig, said.audio, translate=True)


@pytest.mark.extended
@pytest.mark.skipif(not speech.INSTALLED, reason=speech.WHY_SKIPPED)
async def test_the_trained_default_adds_no_word_to_tightly_cut_telephone_speech():
    said = [speech.prompt(name, telephone=True) for name in ("conf-hasleft", "confbridge-invalid", "vm-msgsaved")]
    # A client that widens a call to 16 kHz rounds it to 16 bits again.
    widened = [Audio((at_rate(own.audio, 16_000).numpy() * 32767).round() / 32768, 16_000) for own in said]
    for own, heard in zip(said, await hear(Rig(PARAKEET), *widened), strict=True):
        assert word_error_rate(own.text, heard.text) == 0, heard.text


async def test_each_window_hears_past_its_cuts_and_keeps_only_its_own_words(tiny):
    rig, lengths = Rig(tiny), []
    recogniser = rig.stage("listener").recogniser
    features = recogniser._features
    recogniser._features = lambda samples: lengths.append(len(samples) / 16_000) or features(samples)
    (heard,) = await hear(rig, clip(40))
    assert len(lengths) == 2 and 43 <= sum(lengths) - END_SILENCE_S <= 46
    assert all(before.end <= after.start + 0.09 for before, after in pairwise(words_of(heard)))
    assert all(word.start < word.end for word in words_of(heard))
