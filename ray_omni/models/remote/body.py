"""A `Request` as the body of a chat completion."""

import base64
import io
from typing import Any

import PIL.Image

from ray_omni.media.items import Image
from ray_omni.pipeline.protocol.request import Message, Part, Request
from ray_omni.pipeline.protocol.tools import Tool

#: These fields of `Sampling` have the same names on the wire. The last four are extensions that vLLM has.
_SAMPLING = ("temperature", "top_p", "presence_penalty", "frequency_penalty", "seed", "stop")
_EXTENSIONS = ("top_k", "repetition_penalty", "stop_token_ids", "ignore_eos")


def chat_body(request: Request) -> dict[str, Any]:
    """It has only what the caller asked for, since endpoints refuse the fields that they do not know."""
    body: dict[str, Any] = {"messages": list(map(_message, request.messages))}
    for name in (*_SAMPLING, *_EXTENSIONS):
        value = getattr(request.thinker, name)
        if value is not None and value is not False and value != ():
            body[name] = value
    if request.thinker.max_tokens:
        body["max_completion_tokens"] = request.thinker.max_tokens
    if request.logprobs is not None:
        body |= {"logprobs": True, "top_logprobs": request.logprobs}
    return body | _tools(request) | _response_format(request) | _template_variables(request)


def _message(message: Message) -> dict[str, Any]:
    wire: dict[str, Any] = {"role": message.role}
    if all(isinstance(part, str) for part in message.parts):
        wire["content"] = "".join(map(str, message.parts))
    else:
        wire["content"] = list(map(_part, message.parts))
    if message.role == "tool":
        wire["tool_call_id"] = message.tool_call_id
    elif message.name:
        wire["name"] = message.name
    if message.tool_calls:
        wire["content"] = wire["content"] or None
        wire["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in message.tool_calls
        ]
        # A model goes on from its reasoning after a tool's result. That of a finished turn is never read again.
        if message.reasoning:
            wire["reasoning_content"] = message.reasoning
    return wire


def _part(part: Part) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    assert isinstance(part, Image)
    # The picture was decoded and checked here, so the endpoint never fetches a URL that a caller gave.
    file = io.BytesIO()
    PIL.Image.fromarray(part.pixels).save(file, "JPEG", quality=95, subsampling=0)
    return {
        "type": "image_url",
        "image_url": {"url": f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"},
    }


def _tools(request: Request) -> dict[str, Any]:
    if not request.tools:
        return {}
    fields: dict[str, Any] = {"tools": list(map(_tool, request.tools)), "tool_choice": request.tool_choice}
    if isinstance(request.tool_choice, Tool):
        fields["tool_choice"] = {"type": "function", "function": {"name": request.tool_choice.name}}
    if not request.parallel_tool_calls:
        fields["parallel_tool_calls"] = False
    return fields


def _tool(tool: Tool) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function | ({"strict": True} if tool.strict else {})}


def _response_format(request: Request) -> dict[str, Any]:
    if request.schema is None:
        return {}
    if request.schema == {"type": "object"}:
        return {"response_format": {"type": "json_object"}}
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": request.schema}}}


def _template_variables(request: Request) -> dict[str, Any]:
    variables = dict(request.chat_template_kwargs)
    fields: dict[str, Any] = {}
    if effort := variables.pop("reasoning_effort", None):
        # The routes derive `enable_thinking` from the effort, and an endpoint that has the variable does the same.
        variables.pop("enable_thinking", None)
        fields["reasoning_effort"] = effort
    return fields | ({"chat_template_kwargs": variables} if variables else {})
