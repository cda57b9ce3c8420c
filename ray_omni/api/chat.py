"""POST /v1/chat/completions."""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any

import numpy as np
from fastapi import APIRouter
from fastapi import Request as HttpRequest
from starlette.responses import JSONResponse, Response

from ray_omni.api.abilities import check_model, check_route
from ray_omni.api.answer_options import wire_logprob
from ray_omni.api.chat_request import ChatBody
from ray_omni.api.reply_fields import b64, left_out_field
from ray_omni.api.streaming import Streamed, sse
from ray_omni.common.blame import renaming
from ray_omni.config import Config
from ray_omni.media.encode import Encoder, encode
from ray_omni.pipeline.control.service import Service
from ray_omni.pipeline.protocol.events import AudioDelta, CodesDelta, Done, Logprob, Started, TextDelta, collect
from ray_omni.pipeline.protocol.request import Request
from ray_omni.pipeline.protocol.tools import ToolCall
from ray_omni.schemas.audio_id import audio_id
from ray_omni.schemas.body import load_json, parse

#: An audio id never expires, but the field is required.
_ID_LIFETIME_S = 365 * 24 * 3600


def routes(service: Service, config: Config) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/chat/completions")
    async def chat(http: HttpRequest) -> Response:
        check_route("chat", service.info)
        body = parse(ChatBody, load_json(await http.body()))
        check_model(body.model, service.info)
        answer = _Completion(service, body, await body.to_request(service, config, http.state.request_id))
        return Streamed(answer.stream()) if body.stream else JSONResponse(await answer.whole())

    return router


class _Completion:
    """One chat request's reply, whole or as a stream."""

    def __init__(self, service: Service, body: ChatBody, request: Request) -> None:
        self._service = service
        self._body = body
        self._request = request
        self._format = body.audio.format if body.audio else "wav"
        self._created = int(time.time())
        self._head = {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "created": self._created,
            "model": service.info.name,
        }
        self._prompt_tokens = 0
        self._completion_tokens = 0
        self._calls_begun = 0
        self._cached_tokens = 0

    async def whole(self) -> dict[str, Any]:
        with renaming(self._body.wire_names()):
            reply = await collect(self._service.stream(self._request))
        self._prompt_tokens = reply.prompt_tokens
        self._completion_tokens = reply.completion_tokens
        self._cached_tokens = reply.cached_tokens
        message: dict[str, Any] = {"role": "assistant", "content": reply.text}
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        if reply.tool_calls:
            message |= {"content": reply.text or None, "tool_calls": list(map(_wire_call, reply.tool_calls))}
        if self._request.speak:
            samples = reply.audio.samples if reply.audio else np.zeros(0)
            data = await asyncio.to_thread(encode, samples, self._service.info.sample_rate, self._format)
            message["audio"] = {**self._audio_label(reply.text), "data": b64(data), "transcript": reply.text}
        choice = self._choice(reply.finish_reason, reply.token_ids, reply.codes, reply.logprobs) | {"message": message}
        timings = {"timings": reply.timings} if self._body.return_timings else {}
        extras = self._usage() | timings | self._heard(reply.transcripts) | left_out_field(reply.left_out)
        return {**self._head, "object": "chat.completion", "choices": [choice], **extras}

    async def stream(self) -> AsyncGenerator[bytes, None]:
        speak = self._request.speak
        text = ""
        sound = _AudioPieces(self._service.info.sample_rate, self._format) if speak else None
        with renaming(self._body.wire_names()):
            async with aclosing(self._service.stream(self._request)) as events:
                async for event in events:
                    if isinstance(event, Started):
                        self._prompt_tokens = event.prompt_tokens
                        yield sse(self._chunk({"role": "assistant", "content": ""}) | self._heard(event.transcripts))
                    elif isinstance(event, TextDelta):
                        text += event.text
                        self._completion_tokens += len(event.token_ids)
                        self._cached_tokens += event.cached_tokens
                        says_something = event.text or event.reasoning or event.tool_calls or event.logprobs
                        if says_something or self._body.return_token_ids:
                            yield sse(self._chunk(self._delta(event), ids=event.token_ids, logprobs=event.logprobs))
                    elif isinstance(event, CodesDelta):
                        yield sse(self._chunk({}, codes=event.frames))
                    elif sound and isinstance(event, AudioDelta | Done) and (data := await sound.push(event)):
                        yield sse(self._chunk({"audio": {"data": b64(data)}}) | {"modality": "audio"})
        assert isinstance(event, Done)
        self._prompt_tokens = event.prompt_tokens
        self._completion_tokens = event.completion_tokens
        self._cached_tokens = event.cached_tokens
        # The SDK joins the strings of all deltas, so the id is sent once.
        chunks = [self._chunk({"audio": self._audio_label(text)} if speak else {}, event.finish_reason)]
        chunks[0] |= left_out_field(event.left_out)
        if self._body.stream_options.include_usage:
            chunks.append(self._chunk({}) | {"choices": [], **self._usage()})
        if self._body.return_timings:
            chunks[-1]["timings"] = event.timings
        yield b"".join(map(sse, chunks)) + b"data: [DONE]\n\n"

    def _delta(self, event: TextDelta) -> dict[str, Any]:
        delta: dict[str, Any] = {"reasoning_content": event.reasoning} if event.reasoning else {}
        for call in event.tool_calls:
            # Clients join the strings of all deltas, so a call's id and name are sent once.
            fields: dict[str, Any] = {"function": {"arguments": call.arguments}}
            if call.index == self._calls_begun:
                fields = _wire_call(ToolCall(call.id, call.name, call.arguments))
            self._calls_begun = call.index + 1
            delta.setdefault("tool_calls", []).append({"index": call.index, **fields})
        if event.text or not delta:
            delta["content"] = event.text
            if self._request.speak:
                delta["audio"] = {"transcript": event.text}
        return delta

    def _chunk(
        self,
        delta: dict[str, Any],
        finish_reason: str | None = None,
        ids: list[int] | None = None,
        codes: list[list[int]] | None = None,
        logprobs: Sequence[Logprob] = (),
    ) -> dict[str, Any]:
        choice = self._choice(finish_reason, ids or [], codes or [], logprobs) | {"delta": delta}
        usage = self._usage() if self._body.stream_options.continuous_usage_stats else {}
        return {
            **self._head,
            "object": "chat.completion.chunk",
            "modality": "text",
            "choices": [choice],
            **usage,
        }

    def _choice(
        self, finish_reason: str | None, ids: list[int], codes: list[list[int]], logprobs: Sequence[Logprob]
    ) -> dict[str, Any]:
        choice: dict[str, Any] = {"index": 0, "finish_reason": finish_reason}
        if logprobs:
            choice["logprobs"] = {"content": list(map(wire_logprob, logprobs))}
        if self._body.return_token_ids:
            choice["token_ids"] = ids
        if self._body.return_codes:
            choice["codes"] = codes
        return choice

    def _usage(self) -> dict[str, Any]:
        prompt = self._prompt_tokens
        completion = self._completion_tokens
        counts = {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }
        return {"usage": counts}

    def _heard(self, transcripts: list[str]) -> dict[str, Any]:
        return {"transcripts": transcripts} if self._body.return_transcripts else {}

    def _audio_label(self, transcript: str) -> dict[str, Any]:
        return {"id": audio_id(transcript), "expires_at": self._created + _ID_LIFETIME_S}


def _wire_call(call: ToolCall) -> dict[str, Any]:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


class _AudioPieces:
    """With wav, each piece is a file. With any other format, the pieces join into one."""

    def __init__(self, rate: int, format: str) -> None:
        self._encoder = None if format == "wav" else Encoder(rate, format)
        self._held = b""

    async def push(self, event: AudioDelta | Done) -> bytes:
        if self._encoder is None:
            return b"" if isinstance(event, Done) else encode(event.samples, event.sample_rate, "wav")
        if isinstance(event, Done):
            return self._held + await asyncio.to_thread(self._encoder.push, last=True)
        data = self._held + await self._encoder.push_async(event.samples)
        # Six bytes are whole samples and need no base64 padding, so a client may join the strings too.
        end = len(data) - len(data) % 6
        self._held = data[end:]
        return data[:end]
