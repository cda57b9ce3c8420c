"""A listener and a voice that the product has never heard of, each alone and in a cascade, in process."""

import asyncio
import io

import pytest

from ray_omni import Audio, BadRequest, Message, Request, Sampling
from ray_omni.common.errors import ConfigError
from ray_omni.local import open_pipeline
from tests.api.harness import refusal, serving
from tests.support import speech
from tests.support.buzzer.voice import read_back
from tests.support.hearing import CPU_DEFAULT
from tests.support.rig import Rig, family_of
from tests.support.samples import clip
from tests.support.wire import read_wav, wav_bytes

needs_speech = pytest.mark.skipif(not speech.INSTALLED, reason=speech.WHY_SKIPPED)
TEXT = "Every byte of this text comes back, naïve or not."


@pytest.fixture(scope="module")
def recording():
    return speech.read_aloud()[0].audio


async def through_a_crash(rig, pool, call, stream):
    """Run `call`, and crash the pool once it has sent some of `stream`."""
    await rig.until(lambda: rig.stage(pool).counters[f"sent_{stream}"])
    await rig.turn()
    assert rig.stage(pool).tasks and not call.done()
    rig.crash(pool)
    await rig.until(call.done)
    assert (await rig.status())["ingress"]["failovers"] == {pool: 1}
    return call.result()


@needs_speech
async def test_a_listener_serves_alone(toy_models, recording):
    config = {"model": toy_models["ticker"], "stages": {"listener": {"prefix": "at"}}}
    async with open_pipeline(config) as pipeline, serving(pipeline) as api:
        upload = {"file": ("speech.wav", io.BytesIO(wav_bytes(recording)))}
        fields = {"response_format": "verbose_json", "timestamp_granularities[]": "word"}
        reply = (await api.http.post("/v1/audio/transcriptions", files=upload, data=fields)).json()
        assert len(reply["words"]) > 10
        assert [word["word"] for word in reply["words"]] == [f"at{round(100 * w['start'])}" for w in reply["words"]]
        assert "/v1/audio/transcriptions" in refusal(await api.chat())["message"]
        assert "cannot translate" in refusal(await api.http.post("/v1/audio/translations", files=upload))["message"]


async def test_a_voice_serves_alone(toy_models):
    async with open_pipeline(toy_models["buzzer"]) as pipeline, serving(pipeline) as api:
        assert (await api.http.get("/v1/audio/voices")).json() == {"voices": ["low", "high"]}
        body = {"input": TEXT, "voice": "HIGH", "response_format": "wav"}
        assert read_back(Audio(*read_wav((await api.http.post("/v1/audio/speech", json=body)).content))) == TEXT
        with pytest.raises(BadRequest, match="cannot clone"):
            await pipeline.generate(Request(say=TEXT, speak=True, ref_audio=clip()))


@needs_speech
async def test_a_listener_alone_survives_a_crash(toy_models, recording):
    rig = Rig(toy_models["ticker"])
    undisturbed = asyncio.create_task(rig.transcribe(recording))
    await rig.until(undisturbed.done)
    rig = Rig(toy_models["ticker"])
    call = asyncio.create_task(rig.transcribe(recording))
    assert await through_a_crash(rig, "listener", call, "transcripts") == undisturbed.result()


async def test_a_voice_alone_survives_a_crash(toy_models):
    rig = Rig(toy_models["buzzer"])
    reply = await through_a_crash(rig, "talker", rig.begin(Request(say=TEXT, speak=True)), "audio")
    assert read_back(reply.audio) == TEXT


@needs_speech
@pytest.mark.slow
async def test_each_goes_with_the_other_default_parts(toy_models, recording):
    request = Request([Message("user", [recording])], speak=True, thinker=Sampling(max_tokens=8))
    ticked = await Rig(CPU_DEFAULT, stages={"listener": {"model": toy_models["ticker"]}}).one(request)
    assert ticked.transcripts[0].startswith("t") and ticked.audio.sample_rate == 22_050
    buzzed = await Rig(CPU_DEFAULT, stages={"talker": {"model": toy_models["buzzer"]}}).one(request)
    assert "leisure" in buzzed.transcripts[0] and read_back(buzzed.audio) == buzzed.text


def test_a_part_has_only_its_own_settings_and_stages(toy_models):
    with pytest.raises(ConfigError, match=r"stages\.listener\.window"):
        family_of(toy_models["ticker"], stages={"listener": {"window": "full"}})
    with pytest.raises(ConfigError, match=r"stages\.vocoder: this model has no such stage"):
        family_of(CPU_DEFAULT, stages={"talker": {"model": toy_models["buzzer"]}, "vocoder": {}})
    with pytest.raises(ConfigError, match=r"stages\.talker\.model: .* is not a voice"):
        family_of(CPU_DEFAULT, stages={"talker": {"model": toy_models["ticker"]}})
