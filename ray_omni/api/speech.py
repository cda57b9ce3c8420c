"""/v1/audio/speech."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, Sequence
from contextlib import aclosing
from typing import Any, Literal

from fastapi import APIRouter
from fastapi import Request as HttpRequest
from starlette.responses import Response

from ray_omni.api.abilities import check_route
from ray_omni.api.reply_fields import b64, left_out_field, left_out_header, timings_header
from ray_omni.api.speech_request import SPEECH_NAMES, SpeechFields
from ray_omni.api.streaming import Streamed, sse
from ray_omni.common.blame import renaming
from ray_omni.common.checks import require
from ray_omni.common.errors import BadRequest
from ray_omni.config import Config
from ray_omni.media.encode import FORMATS, Encoder
from ray_omni.pipeline.control.service import Service
from ray_omni.pipeline.protocol.events import AudioDelta, Done, SpokenWord, Started, WordsDelta
from ray_omni.pipeline.protocol.request import Request
from ray_omni.schemas.body import load_json, parse


class SpeechBody(SpeechFields):
    input: str
    stream: bool | None = None
    stream_format: Literal["audio", "sse"] | None = None
    return_timings: bool = False
    word_timestamps: bool = False


def routes(service: Service, config: Config) -> APIRouter:
    router = APIRouter(prefix="/v1/audio")

    @router.post("/speech")
    async def speech(http: HttpRequest) -> Response:
        check_route("speech", service.info)
        body = parse(SpeechBody, load_json(await http.body()))
        if len(body.input) > (most := config.limits.max_speech_characters):
            raise BadRequest(f"input is over {most:,} characters (limits.max_speech_characters).", "input")
        if body.word_timestamps:
            service.info.check_speech_option("word_times", "word_timestamps")
            require(body.stream_format == "sse", "word_timestamps", 'sent with stream_format "sse"')
        fields = await body.request_fields(service, config.limits)
        fields["return_word_times"] = body.word_timestamps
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
        #: The words whose times have come, and have not been sent.
        self._words: list[SpokenWord] = []

    async def pieces(self) -> AsyncGenerator[bytes, None]:
        """Sound is encoded as it comes, since the samples of a long text are many times the size of its file."""
        encoder = self._encoder
        with renaming(SPEECH_NAMES):
            async with aclosing(self._events) as events:
                async for event in events:
                    if isinstance(event, Started | Done):
                        self.left_out = event.left_out
                    if isinstance(event, WordsDelta):
                        self._words += event.words
                    if isinstance(event, AudioDelta):
                        data = await encoder.push_async(event.samples)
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
                yield sse({"type": "speech.audio.delta", "audio": b64(data), **self._take_words()})
        usage = {"input_tokens": self.done.prompt_tokens, "output_tokens": self.done.completion_tokens}
        usage["total_tokens"] = sum(usage.values())
        timings = {"timings": self.done.timings} if with_timings else {}
        done = {"type": "speech.audio.done", "usage": usage, "finish_reason": self.done.finish_reason}
        yield sse(done | self._take_words() | left_out_field(self.left_out) | timings)

    def _take_words(self) -> dict[str, Any]:
        """The field of an event that has the newest words' times. It is empty if there are none."""
        speed = self._encoder.speed
        words = [
            {"word": word.text, "start": round(word.start_s / speed, 3), "end": round(word.end_s / speed, 3)}
            for word in self._words
        ]
        self._words = []
        return {"words": words} if words else {}
