"""A running service, made to look like the pipeline in this process."""

import asyncio
import base64
import json
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import asynccontextmanager
from typing import Any, Self

import httpx
import numpy as np

from ray_omni.cli.remote import checked, headers
from ray_omni.common.errors import error_from_code
from ray_omni.media.encode import PCM_RATE, encode
from ray_omni.pipeline.protocol.events import AudioDelta, Done, Event, SpokenWord, WordsDelta
from ray_omni.pipeline.protocol.request import Request
from ray_omni.pipeline.protocol.transcription import TranscriptDelta, Transcription, TranscriptSegment, Word

#: A busy or restarting service is asked again after each of these waits, so that one refusal does not lose a long job.
_WAITS_S = (1, 2, 4, 8, 16)


class HttpBackend:
    def __init__(self, url: str) -> None:
        self._client = httpx.AsyncClient(base_url=url, headers=headers(), timeout=httpx.Timeout(None, connect=10))
        #: Whether to ask for the times of words. Some models refuse to give them.
        self._has_word_times = True

    async def __aenter__(self) -> Self:
        # This finds a wrong address or key before any file is read.
        async with self._call("GET", "/v1/models"):
            return self

    async def __aexit__(self, *error: object) -> None:
        await self._client.aclose()

    async def listen(self, request: Transcription) -> AsyncGenerator[Event, None]:
        route = "/v1/audio/translations" if request.translate else "/v1/audio/transcriptions"
        file = await asyncio.to_thread(encode, request.audio.samples, request.audio.sample_rate, "flac")
        form: dict[str, Any] = {"prompt": request.prompt, "languages": list(request.languages)}
        if request.times:
            form["response_format"] = "verbose_json"
            form["timestamp_granularities"] = "word" if self._has_word_times else "segment"
        async with self._call("POST", route, data=form, files={"file": ("part.flac", file)}, check=False) as response:
            await response.aread()
        if response.status_code == 400 and self._has_word_times and "timestamp_granularities" in response.text:
            self._has_word_times = False
            async for event in self.listen(request):
                yield event
            return
        reply = checked(response).json()
        language = None if reply.get("language") == "unknown" else reply.get("language")
        yield TranscriptDelta(f" {reply['text']}", [], language, list(_segments(reply)))

    async def stream(self, request: Request) -> AsyncGenerator[Event, None]:
        body = {
            "input": request.say,
            "response_format": "pcm",
            "stream_format": "sse",
            "word_timestamps": request.return_word_times,
            **{name: getattr(request, name) for name in ("voice", "language", "instructions", "seed", "read_code")},
        }
        async with self._call("POST", "/v1/audio/speech", json=body) as response:
            async for line in response.aiter_lines():
                if line.startswith("data: {"):
                    for event in _speech_events(json.loads(line.removeprefix("data:"))):
                        yield event

    @asynccontextmanager
    async def _call(self, method: str, route: str, check: bool = True, **content: Any) -> AsyncIterator[httpx.Response]:
        for wait_s in (*_WAITS_S, None):
            async with self._client.stream(method, route, **content) as response:
                if wait_s is None or response.status_code not in (429, 503):
                    if check and not response.is_success:
                        await response.aread()
                        checked(response)
                    yield response
                    return
            await asyncio.sleep(wait_s)


def _segments(reply: dict[str, Any]) -> Iterator[TranscriptSegment]:
    """OpenAI's format lists the words apart from their segments, and without the spaces between them."""
    words = reply.get("words", [])
    taken = 0
    for segment in reply.get("segments", ()):
        rest = segment["text"]
        own: list[Word] = []
        while taken < len(words) and rest.strip() and rest.lstrip().startswith(words[taken]["word"]):
            word = words[taken]
            blanks, found, rest = rest.partition(word["word"]) if word["word"] else ("", "", rest)
            own.append(Word(blanks + found, word["start"], word["end"], [] if own else segment["tokens"]))
            taken += 1
        scores = (segment["avg_logprob"], segment["no_speech_prob"])
        yield TranscriptSegment(segment["text"], segment["start"], segment["end"], own, *scores)


def _speech_events(event: dict[str, Any]) -> Iterator[Event]:
    if error := event.get("error"):
        raise error_from_code(error["code"], error["message"], error["param"])
    if words := event.get("words"):
        yield WordsDelta([SpokenWord(word["word"], word["start"], word["end"]) for word in words])
    if event["type"] == "speech.audio.delta":
        yield AudioDelta(np.frombuffer(base64.b64decode(event["audio"]), "<i2") / np.float32(32767), PCM_RATE)
    elif event["type"] == "speech.audio.done":
        yield Done(event["finish_reason"], 0, 0, {}, left_out=event.get("left_out", ()))
