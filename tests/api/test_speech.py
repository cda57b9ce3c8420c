import base64
import io
import json

import av
import httpx
import numpy as np
import pytest

from ray_omni import Sampling
from ray_omni.common.errors import StageLost
from ray_omni.media.encode import FORMATS, Encoder, encode
from ray_omni.pipeline.protocol.events import Done
from tests.api.harness import RATE, SPEECH, STAGES, events, refusal
from tests.media.files import play, tone

SAY = {"model": "scripted", "input": "Hello.", "voice": "alloy"}
PITCH = np.abs(np.fft.rfft(SPEECH)).argmax()


@pytest.mark.parametrize("format", ["mp3", "opus", "aac", "flac", "wav", "pcm"])
async def test_speech_whole_raw_and_as_events(api, format):
    create = api.sdk.audio.speech.create
    assert (await create(**SAY, response_format=format)).content == encode(SPEECH, RATE, format)
    raw = (await create(**SAY, response_format=format, stream_format="audio")).content
    *deltas, done = events(await create(**SAY, response_format=format, stream_format="sse"))
    assert b"".join(base64.b64decode(delta["audio"]) for delta in deltas) == raw
    assert ({delta["type"] for delta in deltas}, done["type"]) == ({"speech.audio.delta"}, "speech.audio.done")
    if format == "pcm":
        assert len(raw) == 2 * 24_000
    else:
        *_, rate, samples = play(raw)
        assert 1 <= len(samples) / rate < 1.09


async def test_speech_takes_vllm_omnis_fields_and_a_speed(api, service):
    fields = {"input": "Hello.", "speaker": "ethan", "seed": 4, "stream": True, "speed": 2, "max_new_tokens": 9}
    response = await api.http.post("/v1/audio/speech", json=fields)
    container, _, rate, samples = play(response.content)
    assert (container, response.headers["content-type"]) == ("mp3", "audio/mpeg")
    assert 0.48 < len(samples) / rate < 0.6 and "content-length" not in response.headers
    request = service.requests[0]
    assert (request.say, request.voice, request.seed, request.talker.max_tokens) == ("Hello.", "ethan", 4, 9)


@pytest.mark.parametrize(
    "fields",
    [
        {"input": " "},
        {"speed": 5},
        {"voice": "nobody"},
        {"instructions": 3},
        {"sample_rate": 0},
        {"sample_rate": 10**9},
        {"sample_rate": 9_000},
        {"response_format": ["pcmu"]},
        {"word_timestamps": True},
        {"duration_seconds": 2},
        {"extra_params": 2},
    ],
    ids=str,
)
@pytest.mark.parametrize("stream", [False, True])
async def test_bad_speech_names_its_field(api, fields, stream):
    response = await api.http.post("/v1/audio/speech", json={**SAY, **fields, "stream": stream})
    assert refusal(response)["param"] in fields


async def test_sampling_is_taken_at_the_top_or_in_extra_params(api, service):
    await api.http.post("/v1/audio/speech", json=SAY | {"temperature": 0, "extra_params": {"top_k": 3}})
    assert service.requests[0].talker == Sampling(temperature=0, top_k=3)
    response = await api.http.post("/v1/audio/speech", json=SAY | {"extra_params": {"cfg": 2}})
    assert refusal(response)["param"] == "extra_params.cfg"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("format", ["wav", "flac", "mp3", "aac", "pcm"])
@pytest.mark.slow
async def test_speech_has_the_rate_that_was_asked_for(api, format, stream):
    for wanted in 8_000, 44_100:
        fields = {"response_format": format, "sample_rate": wanted, "stream": stream}
        data = (await api.http.post("/v1/audio/speech", json=SAY | fields)).content
        *_, rate, samples = (wanted, np.frombuffer(data, "<i2")) if format == "pcm" else play(data)
        # Codecs pad by up to two frames.
        assert rate == wanted and 0 <= len(samples) - wanted <= (2304 if format in ("mp3", "aac") else 0)
        assert abs(np.abs(np.fft.rfft(samples, 2 * rate)).argmax() / 2 - PITCH) <= 1


@pytest.mark.parametrize("format", FORMATS)
def test_each_rate_that_a_format_lists_can_be_written(format):
    for rate in FORMATS[format].rates or (8_000, 9_001, 48_000):
        encoder = Encoder(RATE, format, to_rate=rate)
        assert encoder.push(SPEECH[: RATE // 10], last=True) and encoder.seconds == pytest.approx(0.1, abs=1e-3)


@pytest.mark.parametrize(
    ("name", "law"), [("pcmu", "mulaw"), ("g711_ulaw", "mulaw"), ("pcma", "alaw"), ("alaw", "alaw")]
)
async def test_g711_is_streamed_at_8_khz_and_no_other_rate(api, name, law):
    async def speak(**fields):
        return await api.http.post("/v1/audio/speech", json={**SAY, "response_format": name, **fields})

    response = await speak()
    assert response.headers["content-type"] == {"mulaw": "audio/pcmu", "alaw": "audio/pcma"}[law]
    assert "content-length" not in response.headers and len(response.content) == 8_000
    assert (await speak(sample_rate=8_000, stream=False)).content == response.content
    with av.open(io.BytesIO(response.content), format=law, options={"sample_rate": "8000"}) as file:
        samples = np.concatenate([frame.to_ndarray()[0] for frame in file.decode(audio=0)]) / 32768
    assert np.abs(samples - tone(1, 8_000))[50:-50].max() < 0.02
    assert refusal(await speak(sample_rate=16_000))["param"] == "sample_rate"


async def test_instructions_leave_a_voice_that_cannot_follow_them_as_it_is(api):
    speech = await api.sdk.audio.speech.create(**SAY, instructions="Whisper.", response_format="wav")
    assert speech.content == encode(SPEECH, RATE, "wav")


@pytest.mark.parametrize("format", ["wav", "mp3"])
async def test_a_text_with_no_words_is_read_as_a_pause(api, service, format):
    service.answers = [[Done("stop", 0, 0, {"stages": {}})]]
    speech = await api.http.post("/v1/audio/speech", json={"input": "...", "response_format": format})
    *_, rate, samples = play(speech.content)
    assert 0.1 <= len(samples) / rate < 0.2 and not samples.any()


async def test_open_webui_gets_objects_and_speech_under_its_own_base_url(api):
    for base in "/v1", "/open-webui/v1":
        assert (await api.http.get(f"{base}/audio/models")).json() == {
            "models": [{"id": "scripted", "name": "scripted"}]
        }
    voices = (await api.http.get("/open-webui/v1/audio/voices")).json()["voices"]
    assert voices == [{"id": "Ethan", "name": "Ethan"}, {"id": "Nova", "name": "Nova"}]
    assert (await api.http.post("/open-webui/v1/audio/speech", json=SAY)).content == encode(SPEECH, RATE, "mp3")


async def test_a_failure_in_mid_speech_cannot_pass_for_the_end(api, service):
    service.midway = StageLost("The talker is gone.")
    response = await api.http.post("/v1/audio/speech", json={**SAY, "stream_format": "sse"})
    assert events(response)[-1]["error"]["code"] == "stage_lost"
    with pytest.raises(httpx.RemoteProtocolError):
        await api.http.post("/v1/audio/speech", json={**SAY, "stream": True})


async def test_voices(api):
    assert (await api.http.get("/v1/audio/voices")).json() == {"voices": ["Ethan", "Nova"]}


async def test_timings_come_in_a_header_or_the_last_event_and_never_go_missing(api):
    async def speak(**fields):
        return await api.http.post("/v1/audio/speech", json={**SAY, "return_timings": True, **fields})

    assert json.loads((await speak()).headers["x-timings"]) == {"stages": STAGES}
    assert events(await speak(stream_format="sse"))[-1]["timings"] == {"stages": STAGES}
    assert refusal(await speak(stream=True))["param"] == "return_timings"
    assert "x-timings" not in (await speak(return_timings=False)).headers
