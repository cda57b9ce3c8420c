"""What clients may call the model and its voices."""

import typing

import pytest
from openai.types import AudioModel
from openai.types.audio import SpeechModel
from openai.types.shared import ChatModel

from ray_omni.common.errors import ConfigError
from ray_omni.config import parse_config
from tests.api.harness import RATE, SPEECH, Scripted, refusal, serving
from tests.media.files import audio_file

INFO = Scripted().info


async def test_served_names_replace_the_models_own_on_every_route():
    async with serving(Scripted(), served_model_name=["agent", "org/agent", "agent"]) as api:
        assert [model.id async for model in api.sdk.models.list()] == ["agent", "org/agent"]
        assert (await api.http.get("/v1/models/org/agent")).json()["id"] == "org/agent"
        for name, status in {"agent": 200, "org/agent": 200, "gpt-4.1": 200, "scripted": 404}.items():
            file = {"file": audio_file(SPEECH, RATE)}
            replies = [
                await api.chat(model=name),
                await api.http.get(f"/v1/models/{name}"),
                await api.http.post("/v1/audio/speech", json={"model": name, "input": "Hi"}),
                await api.http.post("/v1/audio/transcriptions", data={"model": name}, files=file),
            ]
            assert [reply.status_code for reply in replies] == [status] * 4
        assert (await api.chat(model="org/agent")).json()["model"] == "agent"
        assert "'agent'" in refusal(await api.chat(model="scripted"), 404)["message"]
        api.model = "gpt-realtime"
        async with api.realtime(model="gpt-realtime-2.1-mini") as call:
            assert call.events[-1].session.model == "agent"


def test_openais_names_mean_the_served_model_and_no_others_do():
    theirs = {name for kind in (ChatModel, AudioModel, SpeechModel) for name in typing.get_args(kind)}
    assert {name for name in theirs if not INFO.answers_to(name)} <= {"codex-mini-latest"}
    others = "gpt-oss-120b gpt-j-6b gpt-2 gpt-image-1 openai/gpt-4o whisper-large-v3 whisper-10 olmo o11y llama3"
    assert not list(filter(INFO.answers_to, others.split()))


@pytest.mark.parametrize(("given", "names"), [(None, ("scripted",)), ("a", ("a",)), (["a", "b"], ("a", "b"))])
def test_a_served_name_is_one_or_several(given, names):
    assert parse_config({"model": "m", "served_model_name": given}).named(INFO).names == names


async def test_a_voices_alias_holds_on_every_route():
    async with serving(service := Scripted(), voice_aliases={"Echo": "nova", "anna": "ethan"}) as api:
        await api.http.post("/v1/audio/speech", json={"input": "Hi", "voice": "echo"})
        await api.chat(audio={"voice": "ANNA"})
        async with api.realtime(audio={"output": {"voice": "echo"}}) as call:
            await call.type("Hi")
            await call.answer()
    assert [request.voice for request in service.requests] == ["Nova", "Ethan", "Nova"]
    assert list(map(service.info.voice, ["echo", "alloy", "nova", None])) == ["Nova", "Ethan", "Nova", "Ethan"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"voice_aliases.alloy": "Anna"}, "voice_aliases.alloy: Unknown voice 'Anna'. The voices are Ethan, Nova"),
        ({"voice_aliases": {"nova": "Ethan"}}, "voice_aliases.nova: a voice has this name"),
        ({"voice_aliases": {"a": "Ethan", "A": "Nova"}}, "voice_aliases.A: a voice has this name"),
        ({"voice_aliases": ["alloy"]}, "voice_aliases: "),
        ({"served_model_name": " "}, "served_model_name"),
    ],
)
def test_a_bad_name_fails_at_start(keys, message):
    with pytest.raises(ConfigError, match=message):
        parse_config({"model": "m", **keys}).named(INFO)
