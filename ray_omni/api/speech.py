"""/v1/audio/speech, and the voices."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, ClassVar, Literal

from fastapi import APIRouter
from fastapi import Request as HttpRequest
from pydantic import BeforeValidator, Field
from starlette.responses import JSONResponse, Response

from ray_omni.api.errors import renaming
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
    timings_header,
)
from ray_omni.config import Config
from ray_omni.media.encode import FORMATS, Encoder
from ray_omni.pipeline.control.service import Service
from ray_omni.pipeline.errors import BadRequest
from ray_omni.pipeline.protocol.events import AudioDelta, Done
from ray_omni.pipeline.protocol.request import Request, Sampling

_SPEECH_NAMES = {"say": "input", "messages": "input", "speak": "model", "max_tokens": "max_new_tokens"}
#: What telephony services, and OpenAI's first realtime protocol, call G.711.
_G711_NAMES = {"ulaw": "pcmu", "mulaw": "pcmu", "g711_ulaw": "pcmu", "alaw": "pcma", "g711_alaw": "pcma"}

SpeechFormat = Annotated[
    Literal["wav", "pcm16", "pcm", "mp3", "flac", "opus", "aac", "pcmu", "pcma"],
    BeforeValidator(lambda v: _G711_NAMES.get(v, v) if isinstance(v, str) else v),
]


class SpeechBody(Body):
    unsupported: ClassVar = {
        "ref_audio": (),
        "ref_text": (),
        "speaker_embedding": (),
        "x_vector_only_mode": (False,),
        "task_type": ("CustomVoice",),
        "non_streaming_mode": (),
        "language": ("auto", "Auto"),
        "lang_code": (),
        "ambient_sound": (),
        "duration_seconds": (),
        "word_timestamps": (False,),
        "extra_params": (),
        "temperature": (),
        "top_p": (),
        "top_k": (),
        "repetition_penalty": (),
        "pitch": (),
        "volume": (1,),
        "volume_multiplier": (1,),
    }

    model: str | None = None
    input: str
    voice: VoiceName | None = None
    speaker: VoiceName | None = None
    #: Clients send these to any voice, so a voice that cannot follow them ignores them.
    instructions: str = ""
    response_format: SpeechFormat = "mp3"
    sample_rate: Annotated[int, Field(ge=8_000, le=48_000)] | None = None
    speed: Annotated[float, Field(ge=0.25, le=4)] = 1
    stream: bool | None = None
    stream_format: Literal["audio", "sse"] | None = None
    seed: int | None = None
    #: The most frames that the talker may make.
    max_new_tokens: int | None = None
    timeout_s: float | None = None
    return_timings: bool = False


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
        if len(body.input) > (most := config.limits.max_speech_characters):
            raise BadRequest(f"input is over {most:,} characters (limits.max_speech_characters).", "input")
        spec = FORMATS[body.response_format]
        if body.sample_rate and spec.rates and body.sample_rate not in spec.rates:
            rates = ", ".join(map(str, spec.rates))
            raise BadRequest(f"sample_rate: {body.response_format} can only have {rates}.", "sample_rate")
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
        reading, media_type = _ReadAloud(service, request, body), spec.media_type
        if body.stream_format == "sse":
            return Streamed(reading.events())
        # Raw PCM and G.711 have no header that waits for the length, and players ask for them to start early.
        if body.stream_format or (media_type.startswith("audio/pcm") if body.stream is None else body.stream):
            if body.return_timings:
                message = 'A raw stream has no place for timings. Set stream_format to "sse", or stream to false.'
                raise BadRequest(message, "return_timings")
            return Streamed(reading.pieces(), media_type)
        data = b"".join([piece async for piece in reading.pieces(whole=True)])
        timings = timings_header(reading.done.timings) if body.return_timings else {}
        return Response(data, media_type=media_type, headers={"X-Finish-Reason": reading.done.finish_reason, **timings})

    return router


class _ReadAloud:
    #: Set once the last piece is made.
    done: Done

    def __init__(self, service: Service, request: Request, body: SpeechBody) -> None:
        self._service, self._request, self._body = service, request, body

    async def pieces(self, *, whole: bool = False) -> AsyncGenerator[bytes, None]:
        """Sound is encoded as it comes, since the samples of a long text are many times the size of its file."""
        rate, body = self._service.info.sample_rate, self._body
        encoder = Encoder(rate, body.response_format, body.speed, whole=whole, to_rate=body.sample_rate)
        with renaming(_SPEECH_NAMES):
            async with aclosing(self._service.stream(self._request)) as events:
                async for event in events:
                    if isinstance(event, AudioDelta):
                        data = await asyncio.to_thread(encoder.push, event.samples)
                    elif isinstance(event, Done):
                        self.done, data = event, await asyncio.to_thread(encoder.push, last=True)
                    else:
                        continue
                    if data:
                        yield data

    async def events(self) -> AsyncGenerator[bytes, None]:
        async with aclosing(self.pieces()) as pieces:
            async for data in pieces:
                yield sse({"type": "speech.audio.delta", "audio": b64(data)})
        usage = {"input_tokens": self.done.prompt_tokens, "output_tokens": self.done.completion_tokens}
        usage["total_tokens"] = sum(usage.values())
        timings = {"timings": self.done.timings} if self._body.return_timings else {}
        yield sse({"type": "speech.audio.done", "usage": usage, "finish_reason": self.done.finish_reason, **timings})
