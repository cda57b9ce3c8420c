import base64
import json
import zlib

import numpy as np
import pytest

from ray_omni.common.errors import BadRequest
from ray_omni.media.encode import encode
from ray_omni.media.items import Audio, Image, Video
from ray_omni.pipeline.protocol.request import Sampling
from tests.api.harness import RATE, SPEECH, STAGES, TEXT, Scripted, audio_part, b64, events, refusal, serving, url_part
from tests.media.files import audio_file, grey, image_file, play, video_file

HI = [{"role": "user", "content": "Hi there"}]


def spoken(format):
    audio = {"voice": "alloy", "format": format}
    return {"model": "scripted", "messages": HI, "modalities": ["text", "audio"], "audio": audio}


@pytest.mark.parametrize("format", ["wav", "pcm16", "mp3", "flac", "opus", "aac"])
async def test_streamed_and_whole_replies_agree(api, format):
    create = api.sdk.chat.completions.create
    whole = await create(**spoken(format))
    message = whole.choices[0].message
    assert message.content == message.audio.transcript == TEXT
    assert base64.b64decode(message.audio.data) == encode(SPEECH, RATE, format)

    *chunks, last = [
        c async for c in await create(**spoken(format), stream=True, stream_options={"include_usage": True})
    ]
    assert (last.usage, last.choices) == (whole.usage, []) and whole.usage.total_tokens == 7
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    deltas = {kind: [c.choices[0].delta for c in chunks if c.modality == kind] for kind in ("text", "audio")}
    assert "".join(delta.content or "" for delta in deltas["text"]) == TEXT
    assert "".join(delta.audio.transcript or "" for delta in deltas["text"] if delta.audio) == TEXT
    pieces = [base64.b64decode(delta.audio.data) for delta in deltas["audio"]]
    assert len(pieces) >= 5
    if format == "pcm16":
        assert b64(b"".join(pieces)) == message.audio.data
    elif format == "wav":
        np.testing.assert_allclose(np.concatenate([play(piece)[3] for piece in pieces]), SPEECH, atol=1e-4)
    else:
        container, _, rate, samples = play(b"".join(pieces))
        assert container == play(base64.b64decode(message.audio.data))[0]
        assert 1 <= len(samples) / rate < 1.09


async def test_the_sdk_joins_a_stream_into_the_whole_reply(api):
    whole = (await api.sdk.chat.completions.create(**spoken("pcm16"))).choices[0].message.audio
    async with api.sdk.chat.completions.stream(**spoken("pcm16")) as stream:
        joined = (await stream.get_final_completion()).choices[0].message.audio
    assert (joined.id, joined.data, joined.transcript) == (whole.id, whole.data, TEXT)


async def test_another_server_reads_an_earlier_turn_from_its_audio_id(api):
    answer = (await api.sdk.chat.completions.create(**spoken("wav"))).choices[0].message
    async with serving(other := Scripted()) as second:
        for earlier in ({"role": "assistant", "audio": {"id": answer.audio.id}}, answer):
            await second.sdk.chat.completions.create(model="scripted", messages=[*HI, earlier, *HI])
            assert other.requests[-1].messages[1].parts == [TEXT]


@pytest.mark.parametrize("id", ["", "audio_abc123", "é", "audio_" + b64(zlib.compress(bytes(2**21)))], ids=len)
async def test_a_made_up_audio_id_is_refused(api, id):
    error = refusal(await api.chat(messages=[{"role": "assistant", "audio": {"id": id}}]))
    assert error["param"] == "messages[0].audio.id"


@pytest.mark.parametrize(
    ("fields", "speak", "voice"),
    [
        ({"modalities": None}, False, None),
        ({"sampling_params_list": [{"top_k": -1}]}, False, None),
        ({"modalities": ["text"], "voice": "ethan"}, False, None),
        ({"modalities": ["audio"]}, True, None),
        ({"sampling_params_list": [{}, {"max_tokens": 3}]}, True, None),
        ({"speaker": "ETHAN"}, True, "ETHAN"),
        ({"audio": {"voice": {"id": "ethan"}}}, True, "ethan"),
        ({"voice": "Alloy"}, True, None),
        ({"voice": "nova"}, True, "nova"),  # OpenAI's name, but the model's too.
    ],
)
async def test_when_it_speaks_and_in_which_voice(api, service, fields, speak, voice):
    message = (await api.chat(**fields)).json()["choices"][0]["message"]
    assert ("audio" in message, service.requests[0].speak, service.requests[0].voice) == (speak, speak, voice)


async def test_a_deployment_can_speak_by_default(service):
    async with serving(service, default_modalities=["text", "audio"]) as api:
        await api.chat()
        await api.chat(modalities=["text"])
    assert [request.speak for request in service.requests] == [True, False]


async def test_sampling_fields_reach_their_stages(api, service):
    top = {"temperature": 0, "top_p": 0.5, "stop": "\n", "seed": 3, "max_tokens": 9, "max_completion_tokens": 2}
    stages = [{"top_p": 0.9, "detokenize": True, "stop_token_ids": [5]}, {"max_tokens": 4, "seed": 8}]
    harmless = {"n": 1, "tools": [], "tool_choice": "none", "response_format": {"type": "text"}, "user": "me"}
    response = await api.chat(**top, **harmless, sampling_params_list=stages, ignore_eos=True, timeout_s=5)
    assert response.json()["choices"][0]["finish_reason"] == "length"
    request = service.requests[0]
    assert request.thinker == Sampling(
        temperature=0, top_p=0.9, stop=("\n",), max_tokens=2, stop_token_ids=(5,), ignore_eos=True
    )
    assert (request.talker, request.vocoder) == (Sampling(max_tokens=4, seed=8), Sampling())
    assert (request.seed, request.timeout_s) == (3, 5)


async def test_token_ids_codes_timings_and_running_usage(api):
    asked = {"return_token_ids": True, "return_codes": True, "return_timings": True}
    whole = (await api.chat(**asked)).json()
    chunks = events(await api.chat(**asked, stream=True, stream_options={"continuous_usage_stats": True}))
    for key, expected in [("token_ids", [0, 1, 2, 3, 4]), ("codes", [[i, 7] for i in range(5)])]:
        assert whole["choices"][0][key] == [x for chunk in chunks for x in chunk["choices"][0][key]] == expected
    assert whole["timings"] == chunks[-1]["timings"] == {"stages": STAGES}
    assert sorted({chunk["usage"]["completion_tokens"] for chunk in chunks}) == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize(("has_listener", "expected"), [(True, ["heard", "heard"]), (False, [])])
async def test_transcripts_come_on_request_and_before_the_answer(api, service, has_listener, expected):
    if has_listener:
        service.with_listener()
    clips = [audio_part(audio_file(SPEECH, RATE))] * 2
    assert (await api.chat(clips, return_transcripts=True)).json()["transcripts"] == expected
    first, *rest = events(await api.chat(clips, return_transcripts=True, stream=True))
    unasked = [(await api.chat(clips)).json(), *events(await api.chat(clips, stream=True))]
    assert first["transcripts"] == expected and not any("transcripts" in reply for reply in rest + unasked)


async def test_media_are_known_by_content_and_keep_their_places(api, service):
    clip = video_file([grey(9)] * 10, np.arange(10) / 10, sound=SPEECH)
    content = [audio_part(audio_file(SPEECH, RATE, "webm")), {"type": "text", "text": ""}]
    content += [url_part("image", image_file(grey(1))), url_part("video", clip)]
    messages = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": content}]
    await api.chat(messages=messages)
    await api.chat(messages=messages, mm_processor_kwargs={"use_audio_in_video": True})
    silent, heard = (request.messages for request in service.requests)
    assert silent[0].role == "system"
    assert [type(part) for part in silent[1].parts] == [Audio, str, Image, Video]
    assert silent[1].parts[3].sound is None and heard[1].parts[3].sound is not None


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"messages": []}, "messages", "non-empty"),
        ({"messages": None}, "messages", "required"),
        ({"messages": [{"role": "robot", "content": "x"}]}, "messages[0].role", "'user'"),
        ({"content": None}, "messages[0]", "needs content"),
        ({"content": 5}, "messages[0].content", "string or a list"),
        ({"content": [{"type": "image_url"}]}, "messages[0].content[0]", "needs the field"),
        ({"content": ["a", audio_part(b"junk")]}, "messages[0].content[1]", "not audio"),
        ({"content": [url_part("image", "file:///tmp/a.png")]}, "messages[0].content[0]", "Local files"),
        ({"temperature": -1}, "temperature", "from 0"),
        ({"max_completion_tokens": 0}, "max_completion_tokens", "from 1"),
        ({"seed": 10**30}, "seed", "whole number"),
        ({"sampling_params_list": [{}, {"top_p": 2}]}, "sampling_params_list[1].top_p", "from 0"),
        ({"audio": {"format": "midi"}}, "audio.format", "'wav'"),
        ({"audio": {"voice": "nobody"}, "stream": True}, "audio.voice", "Ethan or Nova"),
        ({"speaker": "nobody"}, "speaker", "Ethan or Nova"),
        ({"n": 2}, "n", "not supported"),
        ({"tools": [{"type": "function"}]}, "tools[0].name", "required"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type", "'function'"),
        ({"tools": [{"name": "a b"}]}, "tools[0]", "letters"),
        ({"tools": [{"name": "a"}, {"name": "a"}]}, "tools", "repeated"),
        ({"tool_choice": "required"}, "tool_choice", "if there are tools"),
        ({"tool_choice": "always"}, "tool_choice", "'required'"),
        ({"tool_choice": {"type": "function", "function": {"name": "f"}}}, "tool_choice", "not one of the tools"),
        ({"messages": [{"role": "tool", "content": "9"}]}, "messages[0]", "tool_call_id"),
        ({"response_format": {"type": "json_schema"}}, "response_format", "needs a schema"),
        ({"top_logprobs": 21}, "top_logprobs", "20"),
    ],
)
async def test_a_bad_request_names_its_field_and_the_next_one_works(api, fields, param, cause):
    error = refusal(await api.chat(**fields))
    assert error["param"] == param and error["message"].startswith(param) and cause in error["message"]
    assert (await api.chat()).status_code == 200


async def test_the_services_field_names_become_the_clients(api, service):
    service.before = BadRequest("max_tokens does not fit.", "max_tokens")
    error = refusal(await api.chat(max_completion_tokens=5))
    assert (error["param"], error["message"]) == ("max_completion_tokens", "max_completion_tokens does not fit.")


async def test_a_kind_that_the_model_cannot_take_is_refused_before_anything_is_decoded():
    async with serving(Scripted(inputs=["audio"])) as api:
        error = refusal(await api.chat([audio_part(b"junk"), url_part("image", b"junk")]))
    assert error["param"] == "messages[0].content[1]" and "does not take image" in error["message"]


@pytest.mark.parametrize(
    "body",
    [b"", b"[]", b"{", b"\xff\xfe\xfd", b"[" * 10_000]
    + [
        b'{"messages": [{"role": "user", "content": "Hi"}], %s}' % field
        for field in (b'"top_p": NaN', b'"timeout_s": 1e999', b'"model": "\\ud800"', b'"seed": ' + b"9" * 5000)
    ],
    ids=len,
)
async def test_broken_json_is_a_400(api, body):
    refusal(await api.http.post("/v1/chat/completions", content=body))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
async def test_a_body_saved_by_windows_needs_no_content_type(api, service, encoding):
    body = json.dumps({"messages": [{"role": "user", "content": "Grüß"}]}, ensure_ascii=False)
    await api.http.post("/v1/chat/completions", content=body.encode(encoding))
    assert service.requests[0].messages[0].parts == ["Grüß"]
