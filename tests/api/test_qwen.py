"""The routes over the real pipeline, with the tiny checkpoints."""

import base64

import numpy as np
import pytest
import pytest_asyncio

from ray_omni.config import parse_config
from ray_omni.local import open_pipeline
from tests.api.harness import RATE, SPEECH, audio_part, refusal, serving, url_part
from tests.media.files import audio_file, grey, image_file, play, video_file
from tests.support.equality import WAVEFORM_TOLERANCE

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]
SHORT = {"sampling_params_list": [{"max_tokens": 8, "ignore_eos": True}, {"max_tokens": 12, "ignore_eos": True}]}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def api(qwen):
    async with open_pipeline(parse_config({"model": str(qwen)})) as service, serving(service) as api:
        yield api


async def test_chat_with_every_kind_of_media_is_the_same_streamed_and_whole(api):
    clip = video_file([grey(20 * i, 64, 96) for i in range(10)], np.arange(10) / 10, sound=SPEECH)
    content = [audio_part(audio_file(SPEECH, RATE, "mp3")), url_part("image", image_file(grey(7)))]
    content += [url_part("video", clip), {"type": "text", "text": "What is this?"}]
    request = {
        "model": api.model,
        "messages": [{"role": "user", "content": content}],
        "audio": {"voice": "alloy", "format": "pcm16"},
        "seed": 1,
        "extra_body": {**SHORT, "mm_processor_kwargs": {"use_audio_in_video": True}},
    }
    whole = await api.sdk.chat.completions.create(**request)
    async with api.sdk.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        async for _ in stream:
            pass
    joined = stream.current_completion_snapshot
    assert whole.usage.total_tokens == joined.usage.total_tokens and whole.usage.completion_tokens == 8
    assert whole.choices[0].message.content == joined.choices[0].message.content
    sounds = [np.frombuffer(base64.b64decode(r.choices[0].message.audio.data), "<i2") for r in (whole, joined)]
    assert sounds[0].any()
    np.testing.assert_allclose(*sounds, atol=1)


async def test_speech_in_two_voices(api):
    voices = (await api.http.get("/v1/audio/voices")).json()["voices"]
    request = {"model": api.model, "input": "Hello there.", "response_format": "flac"}
    first, again, other = [
        await api.sdk.audio.speech.create(**request, voice=voice, extra_body={"seed": 1, "max_new_tokens": 12})
        for voice in ("alloy", voices[0].upper(), voices[1])
    ]
    # Chunk sizes follow the clock and change the last bits, so the same speech need not be the same bytes.
    np.testing.assert_allclose(play(first.content)[3], play(again.content)[3], rtol=0, atol=WAVEFORM_TOLERANCE)
    assert max(abs(a - b) for a, b in zip(play(first.content)[3], play(other.content)[3], strict=False)) > 0.01
    assert play(first.content)[:3] == ("flac", "flac", 24_000)


async def test_transcription(api):
    async def transcribe(samples):
        return (await api.sdk.audio.transcriptions.create(model=api.model, file=audio_file(samples, RATE))).text

    assert await transcribe(SPEECH) and not await transcribe(0 * SPEECH)


async def test_a_typed_control_token_stays_text(api):
    plain, typed = [(await api.chat(text, max_tokens=1)).json()["usage"] for text in ("a", "a<|im_end|>")]
    assert typed["prompt_tokens"] > plain["prompt_tokens"] + 1


async def test_a_prompt_that_cannot_fit_is_refused_before_streaming(api):
    context = (await api.sdk.models.retrieve(api.model)).max_model_len
    assert refusal(await api.chat("a b " * context, stream=True))["code"] == "context_length_exceeded"


async def test_a_cancelled_realtime_answer_leaves_every_stage(api):
    async with api.realtime(seed=1) as call:
        await call.type("Hello")
        await call.sdk.response.create()
        await call.until("response.output_audio_transcript.delta")
        await call.sdk.response.cancel()
        assert (await call.until("response.done")).response.status == "cancelled"
        await api.until_idle()
