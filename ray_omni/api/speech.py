"""/v1/audio/speech, and the voices."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, Sequence
from contextlib import aclosing
from typing import Literal

from fastapi import APIRouter
from fastapi import Request as HttpRequest
from starlette.responses import JSONResponse, Response

from ray_omni.api.abilities import check_route
from ray_omni.api.reply_fields import b64, left_out_field, left_out_header, timings_header
from ray_omni.api.speech_request import SPEECH_NAMES, SpeechFields
from ray_omni.api.streaming import Streamed, sse
from ray_omni.common.blame import renaming
from ray_omni.common.errors import BadRequest
from ray_omni.config import Config
from ray_omni.media.encode import FORMATS, Encoder
from ray_omni.pipeline.control.service import Service
from ray_omni.pipeline.protocol.events import AudioDelta, Done, Started
from ray_omni.pipeline.protocol.request import Request
from ray_omni.schemas.body import load_json, parse


class SpeechBody(SpeechFields):
    input: str
    stream: bool | None = None
    stream_format: Literal["audio", "sse"] | None = None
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
        if len(body.input) > (most := config.limits.max_speech_characters):
            raise BadRequest(f"input is over {most:,} characters (limits.max_speech_characters).", "input")
        fields = await body.request_fields(service, config.limits)
        with renaming(SPEECH_NAMES):
            request = Request(say=body.input, request_id=http.state.request_id, **fields)
        media_type = FORMATS[body.response_format].media_type
        # Raw PCM and G.711 have no header that waits for the length, and players ask for them to start early.
        streams = media_type.startswith("audio/pcm") if body.stream is None else body.stream
        streams = streams or body.stream_format is not None
        reading = ReadAloud(service, request, body.encoder(service.info.sample_rate, whole=not streams))
        if body.stream_format == "sse":
            return Streamed(reading.events(body.return_timings))
        if streams:
            if body.return_timings:
                message = 'A raw stream has no place for timings. Set stream_format to "sse", or stream to false.'
                raise BadRequest(message, "return_timings")
            return Streamed(reading.pieces(), media_type, lambda: left_out_header(reading.left_out))
        data = b"".join([piece async for piece in reading.pieces()])
        headers = {"X-Finish-Reason": reading.done.finish_reason} | left_out_header(reading.left_out)
        if body.return_timings:
            headers |= timings_header(reading.done.timings)
        return Response(data, media_type=media_type, headers=headers)

    return router


class ReadAloud:
    #: This is set once the last piece is made.
    done: Done
    #: The words that the voice cannot read. For a whole text, they are known before the first piece.
    left_out: Sequence[str] = ()

    def __init__(
        self, service: Service, request: Request, encoder: Encoder, more: AsyncIterable[str] | None = None
    ) -> None:
        self._events = service.stream(request) if more is None else service.stream(request, more)
        self._encoder = encoder

    async def pieces(self) -> AsyncGenerator[bytes, None]:
        """Sound is encoded as it comes, since the samples of a long text are many times the size of its file."""
        encoder = self._encoder
        with renaming(SPEECH_NAMES):
            async with aclosing(self._events) as events:
                async for event in events:
                    if isinstance(event, Started | Done):
                        self.left_out = event.left_out
                    if isinstance(event, AudioDelta):
                        data = await asyncio.to_thread(encoder.push, event.samples)
                    elif isinstance(event, Done):
                        self.done = event
                        data = await asyncio.to_thread(encoder.end_of_reading)
                    else:
                        continue
                    if data:
                        yield data

    async def events(self, with_timings: bool) -> AsyncGenerator[bytes, None]:
        async with aclosing(self.pieces()) as pieces:
            async for data in pieces:
                yield sse({"type": "speech.audio.delta", "audio": b64(data)})
        usage = {"input_tokens": self.done.prompt_tokens, "output_tokens": self.done.completion_tokens}
        usage["total_tokens"] = sum(usage.values())
        timings = {"timings": self.done.timings} if with_timings else {}
        done = {"type": "speech.audio.done", "usage": usage, "finish_reason": self.done.finish_reason}
        yield sse(done | left_out_field(self.left_out) | timings)
