"""Adding, listing and deleting cloned voices."""

import asyncio
import os
from dataclasses import replace
from unittest import mock

import pytest

from ray_omni import OmniError
from ray_omni.media.voice_folder import Upload, VoiceFolder
from tests.api.harness import Scripted, b64, refusal, serving, serving_rig
from tests.media.files import audio_file
from tests.support.rig import Rig
from tests.support.samples import clip
from tests.support.wire import wav_bytes

CLIP = wav_bytes(clip(2))
ROUTE = "/v1/audio/voices"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "voices").mkdir()
    (tmp_path / "voices/zed.wav").write_bytes(wav_bytes(clip(1.5, seed=1)))
    return tmp_path / "voices"


def cloner(folder, **config):
    """A server whose only real part is its folder."""
    service = Scripted()
    voice_folder = VoiceFolder(str(folder)) if folder else None
    service.info = replace(service.info, voice_source="clip", voice_folder=voice_folder)
    return serving(service, **config)


def upload(api, name, sound=CLIP, **fields):
    return api.http.post(ROUTE, data={"name": name, **fields}, files={"audio_sample": ("../x.wav", sound, "audio/wav")})


def files_under(folder):
    return sorted(path.name for path in folder.parent.rglob("*") if path.is_file() and path.name != ".lock")


@pytest.mark.slow
async def test_an_upload_speaks_at_once_on_another_replica_until_it_is_deleted(qwen3_tts, folder):
    (folder / "zed.wav").unlink()
    rig = Rig(qwen3_tts("base"), stages={"talker": {"voice_dir": str(folder)}})
    async with cloner(folder) as first, serving_rig(rig) as second:

        def speak(**fields):
            body = {"input": "Hi.", "response_format": "pcm", "seed": 1, "max_new_tokens": 4}
            return second.http.post("/v1/audio/speech", json=body | fields)

        added = (await upload(first, "Ann", consent="c-1", ref_text=" Good day. ")).json()
        assert added["success"] and (added["voice"]["ref_text"], added["voice"]["file_size"]) == (
            "Good day.",
            len(CLIP),
        )
        assert (await second.http.get(ROUTE)).json() == {"voices": ["Ann"], "uploaded_voices": [added["voice"]]}
        assert files_under(folder) == [".Ann.json", "Ann.txt", "Ann.wav"]
        stored = b64((folder / "Ann.wav").read_bytes())
        by_name = (await speak(voice="ann")).raise_for_status()
        assert by_name.content == (await speak(ref_audio=stored, ref_text="Good day.")).content

        assert (await first.http.delete(f"{ROUTE}/ANN")).json()["success"] and not files_under(folder)
        assert refusal(await speak(voice="Ann"))["param"] == "voice"
        (await upload(first, "Ann", audio_file(clip(2, seed=5).samples, 16_000, "mp3"))).raise_for_status()
        assert (await speak(voice="Ann")).raise_for_status().content != by_name.content


async def test_an_upload_changes_neither_the_default_nor_the_operators_voices(folder):
    (folder / "notes.txt").write_text("Keep me.")
    async with cloner(folder, voice_aliases={"alloy": "zed"}) as api:
        made = await api.sdk.audio.voices.create(name="Åse 2", consent="c", audio_sample=("a.wav", CLIP))
        assert made.id == "Åse 2" and (await upload(api, "abe")).is_success
        assert (await api.http.get(ROUTE)).json()["voices"] == ["zed", "Åse 2", "abe"]
        for name in "ZED", "A\u030ase 2", "notes", "Alloy":
            assert refusal(await upload(api, name))["param"] == "name"
        refusal(await api.http.delete(f"{ROUTE}/zed"), 403)
        refusal(await api.http.delete(f"{ROUTE}/nobody"), 404)
    assert (folder / "notes.txt").read_text() == "Keep me." and (folder / "zed.wav").exists()


async def test_no_name_leads_out_of_the_folder(folder):
    (folder.parent / "outside.wav").write_bytes(CLIP)
    async with cloner(folder) as api:
        for name in (
            "../outside",
            f"{folder.parent}/x",
            "a/b",
            "a\\b",
            "..",
            ".hidden",
            "a\0",
            "a\nb",
            " ",
            "é" * 51,
            "a.",
        ):
            assert refusal(await upload(api, name))["param"] == "name", name
        refusal(await api.http.delete(f"{ROUTE}/..%2Foutside"), 404)
    assert files_under(folder) == ["outside.wav", "zed.wav"]


async def test_the_count_and_the_bytes_have_limits_that_hold_across_replicas(folder):
    limits = {"max_uploaded_voices": 2, "max_voice_bytes": len(CLIP)}
    async with cloner(folder, limits=limits) as first, cloner(folder, limits=limits) as second:
        assert "max_voice_bytes" in refusal(await upload(first, "big", CLIP + b"xx"), 413)["message"]
        for sound in b"not sound", wav_bytes(clip(0.5)):
            assert refusal(await upload(first, "bad", sound))["param"] == "audio_sample"
        replies = await asyncio.gather(*(upload(api, f"v{n}") for n, api in enumerate([first, second] * 2)))
    assert sorted(reply.status_code for reply in replies) == [200, 200, 400, 400]
    assert len(VoiceFolder(str(folder)).names()) == 3


def test_a_write_that_fails_leaves_no_voice_and_can_be_tried_again(folder):
    voices = VoiceFolder(str(folder))
    with (
        mock.patch.object(os, "fsync", side_effect=[None, None, OSError(28, "No space left")]),
        pytest.raises(OmniError, match="No space left"),
    ):
        voices.add("ann", CLIP, "Old.", Upload(), 9)
    assert voices.names() == ["zed"] and not list(folder.glob("*.part"))
    voices.add("ann", CLIP, "", Upload(), 9)
    assert voices.clip("ann").transcript == ""


async def test_the_refusal_says_what_the_server_lacks():
    async with cloner(None) as api, serving(Scripted()) as named:
        assert "stages.talker.voice_dir" in refusal(await upload(api, "ann"))["message"]
        assert "cannot clone" in refusal(await named.http.delete(f"{ROUTE}/ann"))["message"]
