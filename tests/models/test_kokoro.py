"""Kokoro against onnxruntime. `python -m bench.voice` has a listener hear 100 sentences from each."""

import shutil

import numpy as np
import onnx
import pytest
import torch

from ray_omni import BadRequest, Request, Sampling
from ray_omni.common.errors import ConfigError
from ray_omni.kernels import load_kernels
from ray_omni.loading.checkpoint import Checkpoint
from ray_omni.loading.onnx import load_onnxruntime
from ray_omni.models.kokoro.decoder import KokoroDecoder
from ray_omni.models.kokoro.frames import FRAME_SAMPLES, SAMPLE_RATE, heard_frames, heard_sound
from ray_omni.models.kokoro.phonemes import KokoroPhonemiser
from ray_omni.models.kokoro.prosody import ProsodyPredictor
from ray_omni.models.kokoro.reference import SPECTRAL_DECIBELS, OnnxKokoro
from ray_omni.models.kokoro.weights import MODEL_FILE, OnnxWeights
from ray_omni.parts.verification import decibels, spectral_decibels
from ray_omni.text.sentences import Ending
from ray_omni.verify import verify
from tests.api.harness import events, refusal, serving_rig
from tests.support.hearing import CPU_DEFAULT, hear, word_error_rate
from tests.support.kokoro import HAS_NPM, KOKORO, WHY_SKIPPED, published_voices, write_kokoro
from tests.support.rig import CPU, Rig, family_of

pytestmark = pytest.mark.slow
needs_voices = pytest.mark.skipif(not HAS_NPM, reason=WHY_SKIPPED)

TEXT = "# Tides\n\nThe sea is calm, and the tide is full. It costs $3.50 to see it!\n\nThen we go home."


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_kokoro(tmp_path_factory.mktemp("kokoro"))


@pytest.fixture(scope="module")
def phonemiser():
    return KokoroPhonemiser(Checkpoint(KOKORO), ["en_US", "en_GB"])


def reading(text=TEXT, **options):
    return Request(say=text, speak=True, **options)


def style_of(folder, name, phonemes):
    return torch.from_numpy(np.fromfile(folder / f"{name}.bin", "<f4").reshape(510, -1)[len(phonemes) - 1])[None]


def assert_same_durations(rig, reference, ids, style):
    with torch.inference_mode():
        ours = rig.stage("talker").model.predictor(ids, style.chunk(2, 1)[1].contiguous()).durations
    sound, durations = reference(ids, style)
    assert ours == durations
    return sound, durations


async def test_a_mix_is_onnxruntimes_speech_in_the_weighted_mean_of_the_styles(tiny, phonemiser):
    rig, reference, text = Rig(tiny), OnnxKokoro(tiny / MODEL_FILE), "The sea is calm."
    phonemes = phonemiser.phonemes(text, "en_US")
    style = (2 * style_of(tiny / "voices", "af_bella", phonemes) + style_of(tiny / "voices", "af_sky", phonemes)) / 3
    sound, durations = assert_same_durations(rig, reference, phonemiser.ids(phonemes), style)
    expected = heard_sound(sound, heard_frames(phonemes, durations, Ending.SENTENCE)).numpy()

    mixed, single = await rig.run(reading(text, voice="AF_bella(2) + af_sky"), reading(text, voice="af_bella"))
    assert spectral_decibels(expected, mixed.audio.samples) > SPECTRAL_DECIBELS
    assert not np.array_equal(mixed.audio.samples, single.audio.samples)
    for voice in "af_bella+nobody", "af_bella(x)", "af_bella(0)", "af_bella+", "+".join(["af_sky"] * 17), "jf_alpha":
        (error,) = await rig.run(reading(voice=voice))
        assert isinstance(error, BadRequest) and error.param == "voice", voice


@torch.inference_mode()
def test_from_the_same_source_the_waveform_itself_is_onnxruntimes(tiny, phonemiser):
    """Only the phases of the source's spectrum differ, which are rounding noise wherever it is silent."""
    model = onnx.load(tiny / MODEL_FILE)
    model.graph.output.add().name = "/decoder/decoder/generator/Concat_3_output_0"
    phonemes = phonemiser.phonemes("Hello.", "en_US")
    ids, style = phonemiser.ids(phonemes), style_of(tiny / "voices", "af_sky", phonemes)
    inputs = {"input_ids": np.array([ids]), "style": style.numpy(), "speed": np.ones(1, np.float32)}
    expected, source = load_onnxruntime().InferenceSession(model.SerializeToString()).run(None, inputs)

    weights = OnnxWeights(tiny / MODEL_FILE, load_kernels(CPU, torch.float32))
    timbre, prosody_style = style.chunk(2, 1)
    prosody, decoder = ProsodyPredictor(weights)(ids, prosody_style), KokoroDecoder(weights)
    assert decibels(source[0, :11].T, decoder._source.spectrum(prosody.pitch.flatten())[:, :11].numpy()) > 40
    decoder._source.spectrum = lambda pitch: torch.from_numpy(source[0].T)
    sound = decoder(prosody.phonemes, prosody.pitch, prosody.energy, timbre)
    # The graph scales its first few samples differently, and those are never heard.
    assert decibels(expected[0, 10:], sound[10:].numpy()) > 70


def test_verify_agrees(tiny):
    findings = list(verify({"model": str(tiny)}))
    assert [(found.part, found.agrees) for found in findings] == [("vocoder", True)] * 2, findings


@pytest.mark.parametrize("pool", ["talker", "vocoder"])
async def test_a_reading_resumes_after_a_crash_and_makes_only_what_was_not_heard(tiny, pool):
    rig = Rig(tiny, flow={"seconds_ahead": 1})
    request = reading(TEXT, return_word_times=True)
    whole = await rig.one(request)
    frames = rig.stage("talker").counters["sent_codes"]

    call = rig.begin(request)
    await rig.until(lambda: rig.channel.counters["received_audio"] > 1.6 * len(whole.audio.samples))
    rig.crash(pool)
    await rig.until(lambda: rig.failovers)
    before = rig.stage("talker").counters["sent_codes"]
    await rig.until(call.done)
    np.testing.assert_array_equal(call.result().audio.samples, whole.audio.samples)
    assert call.result().words == whole.words and 0 < rig.stage("talker").counters["sent_codes"] - before < frames / 2
    await rig.assert_empty()


async def test_speech_starts_at_the_first_clause_and_no_length_breaks_it(tiny):
    rig = Rig(tiny)

    async def rest_once_it_speaks():
        yield " and"
        await rig.until(lambda: rig.channel.counters["received_audio"])
        yield " goodbye."

    call = rig.begin(reading("Hello there,"), rest_once_it_speaks())
    await rig.until(call.done)
    assert call.result().audio.seconds > 0.5

    numbers = "Count: " + " ".join(["777,777,777,777"] * 4) + "."
    long, cut = await rig.run(reading(numbers, return_word_times=True), reading(talker=Sampling(max_tokens=30)))
    assert [word.text for word in long.words] == numbers.split() and long.words[-1].end_s <= long.audio.seconds
    assert cut.finish_reason == "length" and len(cut.audio.samples) <= 30 * FRAME_SAMPLES


async def test_the_routes_take_its_voices_and_give_word_times(tiny):
    async with serving_rig(Rig(tiny)) as api:
        listed = (await api.http.get("/v1/audio/voices")).json()["voices"]
        assert listed == ["af_heart", "af_bella", "af_sky", "bm_george", "ef_dora"]
        body = {"input": "Hello there.", "voice": "shimmer", "word_timestamps": True, "stream_format": "sse"}

        async def words(**changes):
            reply = await api.http.post("/v1/audio/speech", json=body | changes)
            return [word for event in events(reply) for word in event.get("words", ())]

        usual, quick = await words(), await words(speed=2, voice="af_bella")
        assert [word["word"] for word in usual] == ["Hello", "there."]
        assert quick[-1]["end"] == pytest.approx(usual[-1]["end"] / 2, abs=0.001)
        assert await words(input="Hola.", voice="ef_dora", language="es")
        for changes, param in ({"stream_format": None}, "word_timestamps"), ({"language": "es"}, "language"):
            assert refusal(await api.http.post("/v1/audio/speech", json=body | changes))["param"] == param


def test_a_folder_with_no_usable_voice_is_refused_by_name(tiny, tmp_path):
    def family():
        return family_of(CPU_DEFAULT, stages={"talker": {"model": str(tiny), "voice_dir": str(tmp_path)}})

    with pytest.raises(ConfigError, match=r"^stages\.talker\.voice_dir: .* has no Kokoro voice"):
        family().voice.styles  # noqa: B018
    (tmp_path / "mine.bin").write_bytes((tiny / "voices/af_sky.bin").read_bytes()[:-64])
    with pytest.raises(ConfigError, match=r"mine\.bin is not a Kokoro voice"):
        family().build_stage("talker", torch.device("cpu"))


def test_a_model_file_that_is_cut_short_is_named(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "copy")
    (folder / MODEL_FILE).write_bytes((tiny / MODEL_FILE).read_bytes()[:100_000])
    with pytest.raises(ConfigError, match=r"model\.onnx cannot be read"):
        family_of(folder).build_stage("vocoder", torch.device("cpu"))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("The apple, the pear and a plum", "ði ˈæpᵊl, ðə pˈɛɹ ænd ɐ plˈʌm"),
        ("to eat, to go, to", "tʊ ˈit, tə ɡˌO, tu"),
        ("I want to record a record.", "ˌI wˈɑnt tə ɹəkˈɔɹd ɐ ɹˈɛkəɹd."),
        ("We live for live music", "wi lˈɪv fɔɹ lˈIv mjˈuzɪk"),
        ("dogs, NASA’s twenty-two", "dˈɔɡz, nˈæsəz twˈɛnti tˈu"),
        ("the US told us at nine AM", "ðə jˌuˈɛs tˈOld ˌʌs æt nˈIn ˌAˈɛm"),
        ("plan A is better", "plˈæn ˈA ɪz bˈɛTəɹ"),
        ("Blorfate", "blˈɔɹfAt"),
    ],
)
def test_english_is_pronounced_from_the_lexicon(phonemiser, text, expected):
    assert "".join(phonemiser.phonemes(text, "en_US")) == expected


def test_a_british_voice_has_a_lexicon_of_its_own(phonemiser):
    assert "".join(phonemiser.phonemes("No water", "en_GB")) == "nˈQ wˈɔːtə"


@needs_voices
def test_openais_names_are_thirteen_different_voices():
    info = family_of(KOKORO, stages={"talker": {"voice_dir": str(published_voices())}}).frontend().info
    names = "alloy ash ballad cedar coral echo fable marin nova onyx sage shimmer verse"
    assert len(set(map(info.voice, names.split()))) == 13 and info.voice(None) == "af_heart"


@needs_voices
@pytest.mark.extended
async def test_the_trained_voice_is_onnxruntimes_within_a_bound_that_a_fault_breaks(phonemiser):
    voices = published_voices()
    rig, reference = (
        Rig(KOKORO, stages={"talker": {"voice_dir": str(voices)}}),
        OnnxKokoro(Checkpoint(KOKORO).path(MODEL_FILE)),
    )
    text = "Your table is ready."
    reply = await rig.one(reading(text, return_word_times=True))
    ours = reply.audio.samples

    def level(phonemes, voice):
        sound, durations = assert_same_durations(
            rig, reference, phonemiser.ids(phonemes), style_of(voices, voice, phonemes)
        )
        theirs = heard_sound(sound, heard_frames(phonemes, durations, Ending.SENTENCE)).numpy()
        length = min(len(ours), len(theirs))
        return spectral_decibels(theirs[:length], ours[:length])

    phonemes = phonemiser.phonemes(text, "en_US")
    without_last_sound = [*phonemes[:-2], "."]
    assert (
        level(phonemes, "af_heart")
        > SPECTRAL_DECIBELS
        > max(level(phonemes, "af_bella"), level(without_last_sound, "af_heart"))
    )
    assert word_error_rate(text, hear(ours, SAMPLE_RATE)) == 0

    # The sound starts soon, and the words' times span it.
    loud = np.flatnonzero(np.abs(ours) > 0.02) / SAMPLE_RATE
    assert loud[0] < 0.2 and reply.words[0].start_s == pytest.approx(loud[0], abs=0.1)
    assert reply.words[-1].end_s == pytest.approx(loud[-1], abs=0.15)
