"""/v1/audio: speech, transcriptions and voices."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from fastapi import APIRouter
from fastapi import Request as HttpRequest
from pydantic import Field
from starlette.datastructures import UploadFile
from starlette.responses import JSONResponse, PlainTextResponse, Response

from ray_omni.api.chat_request import AudioFormat
from ray_omni.api.errors import renaming
from ray_omni.api.loader import Loader
from ray_omni.api.wire import (
    Body,
    Streamed,
    VoiceName,
    b64,
    check_model,
    check_route,
    load_json,
    parse,
    pick_voice,
    sse,
)
from ray_omni.config import Config
from ray_omni.media.encode import FORMATS, Encoder, encode
from ray_omni.pipeline.control.service import Service
from ray_omni.pipeline.errors import BadRequest
from ray_omni.pipeline.protocol.events import AudioDelta, Done, collect
from ray_omni.pipeline.protocol.request import Audio, Request, Sampling

_SPEECH_NAMES = {"say": "input", "messages": "input", "speak": "model", "max_tokens": "max_new_tokens"}


class SpeechBody(Body):
    unsupported: ClassVar = {"instructions": (), "ref_audio": (), "ref_text": ()}

    model: str | None = None
    input: str
    voice: VoiceName | None = None
    speaker: VoiceName | None = None
    response_format: AudioFormat = "mp3"
    speed: Annotated[float, Field(ge=0.25, le=4)] = 1
    stream: bool | None = None
    stream_format: Literal["audio", "sse"] | None = None
    seed: int | None = None
    #: The most frames that the talker may make.
    max_new_tokens: int | None = None
    timeout_s: float | None = None


class TranscriptionForm(Body):
    unsupported: ClassVar = {
        "prompt": (),
        "keywords": (),
        "include": (),
        "timestamp_granularities": (),
        "known_speaker_names": (),
    }

    model: str | None = None
    language: str | None = None
    response_format: Literal["json", "text", "verbose_json"] = "json"
    stream: bool = False


def routes(service: Service, config: Config) -> APIRouter:
    router = APIRouter(prefix="/v1/audio")

    @router.get("/voices")
    async def voices() -> Response:
        return JSONResponse({"voices": service.info.voices})

    @router.post("/speech")
    async def speech(http: HttpRequest) -> Response:
        check_route("speech", service.info)
        body = parse(SpeechBody, load_json(await http.body()))
        check_model(body.model, service.info)
        media_type = FORMATS[body.response_format].media_type
        with renaming(_SPEECH_NAMES):
            request = Request(
                say=body.input,
                speak=True,
                voice=pick_voice(body.voice or body.speaker, service.info),
                seed=body.seed,
                talker=Sampling(max_tokens=body.max_new_tokens),
                request_id=http.state.request_id,
                timeout_s=body.timeout_s,
            )
            if body.stream_format == "sse":
                return Streamed(_speak(service, request, body))
            # Raw PCM has no header that waits for the length, and players ask for it to start early.
            if body.stream_format or (media_type == "audio/pcm" if body.stream is None else body.stream):
                return Streamed(_speak(service, request, body), media_type)
            reply = await collect(service.stream(request))
        samples = reply.audio.samples if reply.audio else np.zeros(0)
        rate = service.info.sample_rate
        data = await asyncio.to_thread(encode, samples, rate, body.response_format, body.speed)
        return Response(data, media_type=media_type, headers={"X-Finish-Reason": reply.finish_reason})

    @router.post("/transcriptions")
    async def transcriptions(http: HttpRequest) -> Response:
        check_route("transcription", service.info)
        async with http.form(max_files=1) as fields:
            form = parse(TranscriptionForm, {name.removesuffix("[]"): v for name, v in fields.items()})
            check_model(form.model, service.info)
            if not isinstance(file := fields.get("file"), UploadFile):
                raise BadRequest("file: Send the recording as a file in multipart/form-data.", "file")
            data = await file.read()
        loader = Loader(service.info, config.limits)
        loader.admit("audio", "file")
        audio = await loader.load("audio", data, "file")
        assert isinstance(audio, Audio)
        text = await service.transcribe(audio, form.language or None)
        if form.stream:
            events = [
                {"type": "transcript.text.delta", "delta": text},
                {"type": "transcript.text.done", "text": text},
            ]
            return Response(b"".join(map(sse, events)), media_type="text/event-stream")
        if form.response_format == "text":
            return PlainTextResponse(text + "\n")
        reply: dict[str, Any] = {"text": text, "usage": {"type": "duration", "seconds": audio.seconds}}
        if form.response_format == "verbose_json":
            reply |= {"duration": audio.seconds, "language": form.language or "unknown"}
        return JSONResponse(reply)

    return router


async def _speak(service: Service, request: Request, body: SpeechBody) -> AsyncGenerator[bytes, None]:
    encoder = Encoder(service.info.sample_rate, body.response_format, body.speed)
    as_events = body.stream_format == "sse"
    with renaming(_SPEECH_NAMES):
        async with aclosing(service.stream(request)) as events:
            async for event in events:
                if isinstance(event, AudioDelta):
                    data = await asyncio.to_thread(encoder.push, event.samples)
                elif isinstance(event, Done):
                    data = await asyncio.to_thread(encoder.push, last=True)
                else:
                    continue
                if data:
                    yield sse({"type": "speech.audio.delta", "audio": b64(data)}) if as_events else data
    assert isinstance(event, Done)
    if as_events:
        usage = {"input_tokens": event.prompt_tokens, "output_tokens": event.completion_tokens}
        usage["total_tokens"] = sum(usage.values())
        yield sse({"type": "speech.audio.done", "usage": usage, "finish_reason": event.finish_reason})
