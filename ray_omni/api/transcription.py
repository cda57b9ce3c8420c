"""/v1/audio/transcriptions and /v1/audio/translations."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, ClassVar, Literal

from fastapi import APIRouter
from fastapi import Request as HttpRequest
from starlette.datastructures import UploadFile
from starlette.responses import JSONResponse, PlainTextResponse, Response

from ray_omni.api.abilities import check_model, check_route
from ray_omni.api.loader import Loader
from ray_omni.api.reply_fields import timings_header
from ray_omni.api.streaming import Streamed, sse
from ray_omni.api.transcript import Transcript, TranscriptionHints
from ray_omni.common.errors import BadRequest
from ray_omni.config import Config
from ray_omni.media.items import Audio
from ray_omni.pipeline.control.service import Service
from ray_omni.pipeline.protocol.transcription import Transcription
from ray_omni.schemas.body import Items, parse
from ray_omni.schemas.messages import MediaFile

_MEDIA_TYPES = {"text": "text/plain", "srt": "text/plain", "vtt": "text/vtt"}


class TranscriptionForm(TranscriptionHints):
    unsupported: ClassVar = {"include": (), "known_speaker_names": ()}

    model: str | None = None
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    timestamp_granularities: Items[Literal["word", "segment"]] = ()
    stream: bool = False
    return_timings: bool = False

    @property
    def times(self) -> Literal["segment", "word"] | None:
        if self.timestamp_granularities and self.response_format != "verbose_json":
            raise BadRequest("timestamp_granularities needs the verbose_json format.", "timestamp_granularities")
        if self.stream and (self.timestamp_granularities or self.response_format in ("srt", "vtt")):
            raise BadRequest("A streamed transcript has no times. Leave stream out.", "stream")
        if self.stream or self.response_format in ("json", "text"):
            return None
        return "word" if "word" in self.timestamp_granularities else "segment"


def routes(service: Service, config: Config) -> APIRouter:
    router = APIRouter(prefix="/v1/audio")

    async def write_down(http: HttpRequest, translate: bool) -> Response:
        check_route("transcription", service.info)
        form, data = await _read_form(http)
        check_model(form.model, service.info)
        times = form.times
        (audio,) = await Loader(service, config.limits).load([MediaFile("audio", data, "file")])
        assert isinstance(audio, Audio)
        del data  # The file would otherwise be held for as long as its transcript takes.
        request = Transcription(
            audio, form.spoken_language, form.context, translate, times, http.state.request_id, languages=form.languages
        )
        transcript = Transcript()
        if form.stream:
            return Streamed(_events(service, request, transcript, form))
        await transcript.read(service, request)
        if form.response_format in _MEDIA_TYPES:
            text = f"{transcript.text}\n"
            if form.response_format in ("srt", "vtt"):
                text = await asyncio.to_thread(transcript.subtitles, form.response_format)
            headers = timings_header(transcript.timings) if form.return_timings else {}
            return PlainTextResponse(text, headers=headers, media_type=_MEDIA_TYPES[form.response_format])
        reply: dict[str, Any] = {"text": transcript.text, "usage": {"type": "duration", "seconds": audio.seconds}}
        if times:
            language = "english" if translate else form.spoken_language or transcript.language or "unknown"
            reply |= {"duration": audio.seconds, "language": language, **transcript.verbose(words=times == "word")}
        return JSONResponse(reply | _timings(form, transcript))

    @router.post("/transcriptions")
    async def transcriptions(http: HttpRequest) -> Response:
        return await write_down(http, translate=False)

    @router.post("/translations")
    async def translations(http: HttpRequest) -> Response:
        return await write_down(http, translate=True)

    return router


async def _read_form(http: HttpRequest) -> tuple[TranscriptionForm, bytes]:
    async with http.form(max_files=1) as fields:
        given: dict[str, Any] = {name.removesuffix("[]"): value for name, value in fields.items()}
        for key in "timestamp_granularities", "languages", "keywords":
            given[key] = [value for value in (*fields.getlist(key), *fields.getlist(f"{key}[]")) if value != ""]
        form = parse(TranscriptionForm, given)
        if not isinstance(file := fields.get("file"), UploadFile):
            raise BadRequest("file: Send the recording as a file in multipart/form-data.", "file")
        return form, await file.read()


async def _events(
    service: Service, request: Transcription, transcript: Transcript, form: TranscriptionForm
) -> AsyncGenerator[bytes, None]:
    async with aclosing(transcript.follow(service, request)) as deltas:
        async for delta in deltas:
            yield sse({"type": "transcript.text.delta", "delta": delta})
    yield sse({"type": "transcript.text.done", "text": transcript.text, **_timings(form, transcript)})


def _timings(form: TranscriptionForm, transcript: Transcript) -> dict[str, Any]:
    return {"timings": transcript.timings} if form.return_timings else {}
