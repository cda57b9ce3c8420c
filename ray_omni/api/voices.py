"""/v1/audio/voices: lists the voices, and adds and deletes cloned ones with vLLM-Omni's fields."""

import asyncio
from typing import Annotated, Any, ClassVar

import msgspec
from fastapi import APIRouter
from fastapi import Request as HttpRequest
from pydantic import Field
from starlette.datastructures import UploadFile
from starlette.responses import JSONResponse, Response

from ray_omni.api.abilities import check_route
from ray_omni.api.loader import Loader
from ray_omni.common.blame import blaming
from ray_omni.common.errors import BadRequest, TooLarge
from ray_omni.config import Config
from ray_omni.media.encode import Encoder
from ray_omni.media.items import Audio
from ray_omni.media.voice_clips import check_clip
from ray_omni.media.voice_folder import Upload, VoiceFolder
from ray_omni.pipeline.control.model_info import ModelInfo
from ray_omni.pipeline.control.service import Service
from ray_omni.schemas.body import Body, parse
from ray_omni.schemas.messages import MediaFile

#: A clip is stored at no higher rate than this, so the count of the voices bounds the size of their folder.
_HIGHEST_RATE = 48_000
_LONGEST_MEDIA_TYPE = 100

_ShortText = Annotated[str, Field(max_length=4096)]


class VoiceForm(Body):
    unsupported: ClassVar = {"speaker_embedding": ()}

    name: _ShortText
    consent: _ShortText = ""
    ref_text: _ShortText = ""
    speaker_description: _ShortText = ""


def routes(service: Service, config: Config) -> APIRouter:
    router = APIRouter(prefix="/v1/audio/voices")
    limits = config.limits

    @router.get("")
    async def list_voices() -> Response:
        return JSONResponse(await asyncio.to_thread(_listing, service.info))

    @router.post("")
    async def add_voice(http: HttpRequest) -> Response:
        folder = _folder(service.info)
        async with http.form(max_files=1) as fields:
            form = parse(VoiceForm, dict(fields))
            if not isinstance(file := fields.get("audio_sample"), UploadFile):
                raise BadRequest("audio_sample: Send the clip as a file in multipart/form-data.", "audio_sample")
            data = await file.read()
        if len(data) > limits.max_voice_bytes:
            cause = f"The file is over {limits.max_voice_bytes:,} bytes (limits.max_voice_bytes)"
            raise TooLarge(f"audio_sample: {cause}.", "audio_sample")
        if form.name.strip().casefold() in service.info.voice_aliases:
            raise BadRequest("name: this name is an alias of another voice. Choose another.", "name")

        (clip,) = await Loader(service, limits, takes={"audio"}).load([MediaFile("audio", data, "audio_sample")])
        assert isinstance(clip, Audio)
        with blaming("audio_sample"):
            check_clip(clip)
        # The folder gets our own WAV file, so that the ingress itself never has to decode a caller's.
        encoder = Encoder(clip.sample_rate, "wav", whole=True, to_rate=min(clip.sample_rate, _HIGHEST_RATE))
        wav = await asyncio.to_thread(encoder.push, clip.samples, last=True)
        upload = Upload(
            form.consent, form.speaker_description, len(data), (file.content_type or "")[:_LONGEST_MEDIA_TYPE]
        )
        transcript = form.ref_text.strip()
        name = await asyncio.to_thread(folder.add, form.name, wav, transcript, upload, limits.max_uploaded_voices)
        voice = _describe(name, upload, transcript)
        # OpenAI's SDK reads the voice's own fields, and vLLM-Omni's clients read the other two.
        return JSONResponse(
            voice | {"object": "audio.voice", "type": "audio_sample", "id": name, "success": True, "voice": voice}
        )

    @router.delete("/{name:path}")
    async def delete_voice(name: str) -> Response:
        await asyncio.to_thread(_folder(service.info).delete, name)
        return JSONResponse({"success": True, "message": "The voice is deleted."})

    return router


def _folder(info: ModelInfo) -> VoiceFolder:
    check_route("speech", info)
    if info.voice_source != "clip":
        raise BadRequest("This model cannot clone a voice. Serve one that can, with stages.talker.voice_dir.", "model")
    if not info.voice_folder:
        raise BadRequest("This server has no folder to keep voices in. Start it with stages.talker.voice_dir set.")
    return info.voice_folder


def _listing(info: ModelInfo) -> dict[str, Any]:
    folder = info.voice_folder
    if not folder:
        return {"voices": info.voice_names()}
    uploaded = [_describe(name, upload, folder.transcript(name)) for name, upload in folder.uploads().items()]
    return {"voices": folder.names(), "uploaded_voices": uploaded}


def _describe(name: str, upload: Upload, transcript: str) -> dict[str, Any]:
    return msgspec.to_builtins(upload) | {"name": name, "ref_text": transcript, "created_at": int(upload.created_at)}
