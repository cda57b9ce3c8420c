import base64
import json

import httpx
import pytest

from ray_omni.media.encode import encode
from ray_omni.pipeline.errors import StageLost
from tests.api.harness import RATE, SPEECH, STAGES, events, refusal
from tests.media.files import play

SAY = {"model": "scripted", "input": "Hello.", "voice": "alloy"}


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
    "fields", [{"input": " "}, {"speed": 5}, {"voice": "nobody"}, {"instructions": "Whisper."}], ids=str
)
@pytest.mark.parametrize("stream", [False, True])
async def test_bad_speech_names_its_field(api, fields, stream):
    response = await api.http.post("/v1/audio/speech", json={**SAY, **fields, "stream": stream})
    assert refusal(response)["param"] in fields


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
