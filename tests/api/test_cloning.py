"""The speech route's fields for Qwen3-TTS, and voices from clips."""

from contextlib import asynccontextmanager

import numpy as np
import pytest
import pytest_asyncio

from ray_omni import Audio
from ray_omni.common.errors import ConfigError
from ray_omni.local import open_pipeline
from ray_omni.media.encode import encode
from ray_omni.pipeline.control.model_info import ModelInfo
from tests.api.harness import b64, refusal, serving
from tests.support.equality import WAVEFORM_TOLERANCE
from tests.support.hearing import CPU_DEFAULT
from tests.support.qwen3_tts import reading
from tests.support.rig import family_of
from tests.support.samples import clip

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]

SAY = {"input": "Hello.", "response_format": "pcm", "temperature": 0, "max_new_tokens": 3, "ignore_eos": True}


def wav(audio):
    return encode(audio.samples, audio.sample_rate, "wav")


@asynccontextmanager
async def served(model, **talker):
    async with open_pipeline({"model": str(model), "stages": {"talker": talker}}) as pipeline, serving(pipeline) as api:
        api.pipeline = pipeline
        yield api


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def cloner(qwen3_tts, tmp_path_factory):
    folder = tmp_path_factory.mktemp("voices")
    (folder / "Ann.wav").write_bytes(wav(clip(seed=1)))
    (folder / "Ann.txt").write_text("A rise.\n", "utf-8-sig")
    (folder / "bob.wav").write_bytes(wav(clip(seed=2)))
    async with served(qwen3_tts("base"), voice_dir=str(folder)) as api:
        yield api


async def speak(api, **fields):
    return await api.http.post("/v1/audio/speech", json=SAY | fields)


async def sound(api, **fields):
    return np.frombuffer((await speak(api, **fields)).raise_for_status().content, "<i2") / 32767


def same(first, second):
    return np.abs(first - second).max() <= WAVEFORM_TOLERANCE


async def test_a_folders_voices_are_those_of_the_same_clips_in_a_request(cloner):
    assert (await cloner.http.get("/v1/audio/voices")).json() == {"voices": ["Ann", "bob"], "uploaded_voices": []}
    ann, bob = (f"data:audio/wav;base64,{b64(wav(clip(seed=seed)))}" for seed in (1, 2))
    named = [await sound(cloner, voice=voice) for voice in ("ann", "Bob", "alloy")]
    assert same(named[0], named[2]) and not same(named[0], named[1]) and len(named[0]) == 3 * 1920
    assert same(await sound(cloner, ref_audio=ann, ref_text="A rise.", voice="any", task_type="Base"), named[0])
    assert same(await sound(cloner, ref_audio=bob, x_vector_only_mode=True), named[1])
    assert not same(await sound(cloner, voice="ann", x_vector_only_mode=True), named[0])


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"ref_audio": Audio(np.zeros(32_000, np.float32), 16_000)}, "ref_audio", "silent"),
        ({"ref_audio": clip(0.4)}, "ref_audio", "too short"),
        ({"ref_audio": clip(31)}, "ref_audio", "too long"),
        ({"ref_audio": b64(b"not a sound")}, "ref_audio", "ref_audio: "),
        ({"ref_audio": "OWN SERVER"}, "ref_audio", "allow_private_urls"),
        ({"ref_audio": clip(), "ref_text": " "}, "ref_text", "x_vector_only_mode"),
        ({"ref_text": "a" * 5000}, "ref_text", "4,096"),
        ({"task_type": "VoiceDesign"}, "task_type", "Base"),
        ({"language": "Klingon"}, "language", "English, Chinese"),
        ({"top_p": 2}, "top_p", "top_p"),
        ({"voice": "nobody"}, "voice", "Ann"),
    ],
)
async def test_a_bad_field_gets_a_400_that_says_why(cloner, fields, param, cause):
    if given := fields.get("ref_audio"):
        source = b64(wav(given)) if isinstance(given, Audio) else given.replace("OWN SERVER", f"{cloner.url}/health")
        fields = {"ref_text": "Ah."} | fields | {"ref_audio": source}
    error = refusal(await speak(cloner, **fields))
    assert error["param"] == param and cause in error["message"], error


async def test_each_field_reaches_the_model(qwen3_tts):
    async with served(qwen3_tts("custom_voice")) as api:
        fields = {"voice": "ben", "language": "English", "instructions": "Whisper.", "non_streaming_mode": False}
        expected = (await api.pipeline.generate(reading("Hello.", 3, **fields))).audio.samples
        assert same(await sound(api, **fields | {"language": "en-GB"}), expected)
        for name in fields:
            assert not same(await sound(api, **fields | {name: None}), expected), name
        first, again, other = [await sound(api, temperature=1, seed=seed) for seed in (1, 1, 2)]
        assert same(first, again) and not same(first, other)
        assert same(await sound(api, seed=1), await sound(api, seed=2)), "a greedy talker has a greedy predictor"
        error = refusal(await speak(api, ref_audio=b64(wav(clip())), ref_text="Ah."))
        assert "cannot clone" in error["message"]


@pytest.mark.parametrize(("kind", "param"), [("voice_design", "instructions"), ("base", "ref_audio")])
async def test_a_model_with_no_voice_of_its_own_says_what_it_needs(qwen3_tts, kind, param):
    async with served(qwen3_tts(kind)) as api:
        assert refusal(await speak(api))["param"] == param


@pytest.mark.parametrize(
    ("files", "cause"),
    [({"a.wav": 0.3}, r"a\.wav: .*too short"), ({"a.wav": 2, "A.flac": 2}, "of this name")],
)
async def test_a_bad_folder_of_voices_is_refused_at_start(qwen3_tts, tmp_path, files, cause):
    for name, seconds in files.items():
        clip(seconds).save(tmp_path / name)
    with pytest.raises(ConfigError, match=f"^stages.talker.voice_dir: .*{cause}"):
        family_of(qwen3_tts("base"), stages={"talker": {"voice_dir": str(tmp_path)}}).frontend()


async def test_a_cascade_needs_a_voice_from_the_start(qwen3_tts, tmp_path):
    talker = {"model": str(qwen3_tts("base")), "voice_dir": str(tmp_path)}
    with pytest.raises(ConfigError, match=r"^stages\.talker\.voice_dir: .*no sound file"):
        family_of(CPU_DEFAULT, stages={"talker": talker}).voice.describe(ModelInfo("cascade"))
