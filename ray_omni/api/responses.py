"""POST /v1/responses, with no stored state. A whole reply is the last event of its stream."""

import time
import uuid
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from typing import Any

from fastapi import APIRouter
from fastapi import Request as HttpRequest
from starlette.responses import JSONResponse, Response

from ray_omni.api.abilities import check_model, check_route
from ray_omni.api.answer_options import wire_logprob
from ray_omni.api.errors import describe
from ray_omni.api.loader import Loader
from ray_omni.api.responses_request import WIRE_NAMES, ResponsesBody
from ray_omni.api.streaming import Streamed, sse
from ray_omni.common.blame import renaming
from ray_omni.config import Config
from ray_omni.pipeline.control.service import Service
from ray_omni.pipeline.protocol.events import Done, Started, TextDelta
from ray_omni.pipeline.protocol.request import Request
from ray_omni.schemas.body import load_json, parse

WireEvent = dict[str, Any]


def routes(service: Service, config: Config) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/responses")
    async def responses(http: HttpRequest) -> Response:
        check_route("chat", service.info)
        body = parse(ResponsesBody, load_json(await http.body()))
        check_model(body.model, service.info)
        request = await body.to_request(Loader(service, config.limits), http.state.request_id)
        answer = _Responding(service, body, request)
        if body.stream:
            return Streamed(answer.stream())
        async with aclosing(answer.events()) as events:
            async for event in events:
                response = event.get("response")
        return JSONResponse(response)

    return router


class _Responding:
    """One request's reply, as the events of the Responses API."""

    def __init__(self, service: Service, body: ResponsesBody, request: Request) -> None:
        self._service = service
        self._request = request
        self._output = _OutputItems()
        self._head = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": service.info.name,
            "store": False,
            **body.model_dump(include={"instructions", "max_output_tokens", "metadata", "temperature", "top_p"}),
            **body.model_dump(include={"tools", "parallel_tool_calls", "reasoning"}),
            **body.model_dump(include={"tool_choice", "text"}, exclude_none=True, by_alias=True),
        }

    async def stream(self) -> AsyncGenerator[bytes, None]:
        sent = 0
        try:
            async with aclosing(self.events()) as events:
                async for event in events:
                    yield _sse(event, sent)
                    sent += 1
        except Exception as error:
            if not sent:
                raise
            cause = describe(error, str(self._request.request_id))
            code = "invalid_prompt" if cause["type"] == "invalid_request_error" else "server_error"
            yield _sse(self._state("failed", "failed", error={"code": code, "message": cause["message"]}), sent)

    async def events(self) -> AsyncGenerator[WireEvent, None]:
        reasoning_tokens = 0
        with renaming(WIRE_NAMES):
            async with aclosing(self._service.stream(self._request)) as events:
                async for event in events:
                    if isinstance(event, Started):
                        yield self._state("created", "in_progress")
                        yield self._state("in_progress", "in_progress")
                    elif isinstance(event, TextDelta):
                        reasoning_tokens += event.reasoning_tokens
                        for step in self._output.add(event):
                            yield step
        assert isinstance(event, Done)
        status = "incomplete" if event.finish_reason == "length" else "completed"
        for step in self._output.end(status):
            yield step
        usage = {
            "input_tokens": event.prompt_tokens,
            # The SDK requires a count of writes, which are only a matter of billing.
            "input_tokens_details": {"cached_tokens": event.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": event.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
            "total_tokens": event.prompt_tokens + event.completion_tokens,
        }
        cause = {"reason": "max_output_tokens"} if status == "incomplete" else None
        yield self._state(status, status, usage=usage, incomplete_details=cause)

    def _state(self, step: str, status: str, **more: Any) -> WireEvent:
        return _event(step, response=self._head | {"status": status, "output": self._output.items, **more})


class _OutputItems:
    """The answer's items. Only the last is open."""

    def __init__(self) -> None:
        self.items: list[dict[str, Any]] = []
        #: The log-probabilities of tokens that have given no text yet.
        self._logprobs: list[dict[str, Any]] = []

    def add(self, delta: TextDelta) -> Iterator[WireEvent]:
        if delta.reasoning:
            yield from self._open("rs", {"type": "reasoning", "summary": []}, {"type": "reasoning_text"})
            self._part["text"] += delta.reasoning
            yield _event("reasoning_text.delta", **self._place, content_index=0, delta=delta.reasoning)
        self._logprobs += map(wire_logprob, delta.logprobs)
        if delta.text:
            yield from self._open_message()
            self._part["text"] += delta.text
            self._part["logprobs"] += self._logprobs
            yield _event("output_text.delta", **self._place, content_index=0, delta=delta.text, logprobs=self._logprobs)
        if delta.text or delta.reasoning or delta.tool_calls:
            self._logprobs = []
        for call in delta.tool_calls:
            yield from self._open("fc", {"type": "function_call", "call_id": call.id, "name": call.name})
            self.items[-1]["arguments"] += call.arguments
            if call.arguments:
                yield _event("function_call_arguments.delta", **self._place, delta=call.arguments)

    def end(self, status: str) -> Iterator[WireEvent]:
        if not self.items:
            yield from self._open_message()
        yield from self._close(status)

    @property
    def _place(self) -> dict[str, Any]:
        return {"item_id": self.items[-1]["id"], "output_index": len(self.items) - 1}

    @property
    def _part(self) -> dict[str, Any]:
        return self.items[-1]["content"][0]

    def _open_message(self) -> Iterator[WireEvent]:
        part = {"type": "output_text", "annotations": [], "logprobs": []}
        return self._open("msg", {"type": "message", "role": "assistant"}, part)

    def _open(self, prefix: str, fields: dict[str, Any], part: dict[str, Any] | None = None) -> Iterator[WireEvent]:
        """Start an item that has these fields, unless the open item is that one."""
        if self.items and all(self.items[-1].get(name) == value for name, value in fields.items()):
            return
        if self.items:
            yield from self._close("completed")
        empty: dict[str, Any] = {"content": []} if part else {"arguments": ""}
        item = {"id": f"{prefix}_{uuid.uuid4().hex}", "status": "in_progress", **fields, **empty}
        self.items.append(item)
        yield _event("output_item.added", output_index=len(self.items) - 1, item=item)
        if part:
            item["content"] = [part | {"text": ""}]
            yield _event("content_part.added", **self._place, content_index=0, part=self._part)

    def _close(self, status: str) -> Iterator[WireEvent]:
        item = self.items[-1]
        if item["type"] == "function_call":
            yield _event("function_call_arguments.done", **self._place, name=item["name"], arguments=item["arguments"])
        else:
            whole = {name: value for name, value in self._part.items() if name in ("text", "logprobs")}
            yield _event(f"{self._part['type']}.done", **self._place, content_index=0, **whole)
            yield _event("content_part.done", **self._place, content_index=0, part=self._part)
        item["status"] = status
        yield _event("output_item.done", output_index=len(self.items) - 1, item=item)


def _event(step: str, **fields: Any) -> WireEvent:
    """An event holds items that go on changing, so it must be sent before the next one is made."""
    return {"type": f"response.{step}", **fields}


def _sse(event: WireEvent, number: int) -> bytes:
    return f"event: {event['type']}\n".encode() + sse(event | {"sequence_number": number})
