"""GET /openapi.json. The requests' schemas are the routes' own, and the replies' are those of OpenAI's SDK."""

import asyncio
import functools
import json
from importlib.metadata import version
from typing import Any, NamedTuple

from fastapi import APIRouter
from pydantic import BaseModel, TypeAdapter, create_model
from starlette.responses import Response

from ray_omni.api.abilities import served_routes
from ray_omni.api.chat_request import ChatBody
from ray_omni.api.realtime.schema import SecretBody, SessionSettings
from ray_omni.api.responses_request import ResponsesBody
from ray_omni.api.speech import SpeechBody
from ray_omni.api.transcription import TranscriptionForm
from ray_omni.api.voices import VoiceForm
from ray_omni.media.encode import FORMATS
from ray_omni.pipeline.control.service import Service

_JSON = "application/json"
_FORM = "multipart/form-data"
_EVENTS = "text/event-stream"


class ErrorDetails(BaseModel):
    message: str
    type: str
    param: str | None
    code: str


class ErrorReply(BaseModel):
    error: ErrorDetails


class ModelCard(BaseModel):
    id: str
    object: str
    created: int
    owned_by: str
    inputs: list[str]
    outputs: list[str]
    routes: list[str]
    max_model_len: int | None


class ModelList(BaseModel):
    object: str
    data: list[ModelCard]


class VoiceList(BaseModel):
    voices: list[str]
    uploaded_voices: list[dict[str, Any]] = []


class VoiceAdded(BaseModel):
    id: str
    name: str
    created_at: int
    success: bool


class VoiceDeleted(BaseModel):
    success: bool
    message: str


class HealthReply(BaseModel):
    status: str


class StatusReply(BaseModel):
    model: str
    ingress: dict[str, Any]
    stages: dict[str, dict[str, Any]]


class SecretReply(BaseModel):
    value: str
    expires_at: int
    session: dict[str, Any]


class _Operation(NamedTuple):
    method: str
    path: str
    summary: str
    #: The type of the body and of the reply, by media type. An event stream's is that of each event.
    request: dict[str, Any]
    reply: dict[str, Any]
    #: The route that the model must have for this one to be served.
    needs: str = ""
    status: int = 200


def routes(service: Service) -> APIRouter:
    router = APIRouter()

    @router.get("/openapi.json")
    async def description() -> Response:
        text = await asyncio.to_thread(_description, tuple(served_routes(service.info)))
        return Response(text, media_type=_JSON)

    return router


def _operations() -> list[_Operation]:
    # The imports are late because they take a second, and few clients ask for this.
    from openai.types import audio, chat, responses

    recording = {_FORM: create_model("TranscriptionUpload", __base__=TranscriptionForm, file=(bytes, ...))}
    transcript = {
        _JSON: audio.Transcription | audio.TranscriptionVerbose,
        _EVENTS: audio.TranscriptionStreamEvent,
        "text/plain": str,
        "text/vtt": str,
    }
    completion = {_JSON: chat.ChatCompletion, _EVENTS: chat.ChatCompletionChunk}
    response = {_JSON: responses.Response, _EVENTS: responses.ResponseStreamEvent}
    sound = {spec.media_type: bytes for spec in FORMATS.values()} | {_EVENTS: dict[str, Any]}
    voice = {_FORM: create_model("VoiceUpload", __base__=VoiceForm, audio_sample=(bytes, ...))}
    secret = {_JSON: create_model("SecretRequest", __base__=SecretBody, session=(SessionSettings, None))}
    offer = {"application/sdp": str, _FORM: create_model("CallOffer", sdp=(str, ...), session=(SessionSettings, None))}

    def model_route(path: str, summary: str, request: dict[str, Any], reply: dict[str, Any]) -> _Operation:
        return _Operation("post", path, summary, request, reply, needs=path)

    speech = "/v1/audio/speech"
    calls = "/v1/realtime"
    return [
        model_route("/v1/chat/completions", "Answer in text or speech", {_JSON: ChatBody}, completion),
        model_route("/v1/responses", "Answer in text", {_JSON: ResponsesBody}, response),
        model_route(speech, "Read a text aloud", {_JSON: SpeechBody}, sound),
        model_route("/v1/audio/transcriptions", "Transcribe a recording", recording, transcript),
        model_route("/v1/audio/translations", "Translate a recording into English", recording, transcript),
        _Operation("get", "/v1/audio/voices", "List the voices", {}, {_JSON: VoiceList}, speech),
        _Operation("post", "/v1/audio/voices", "Add a cloned voice", voice, {_JSON: VoiceAdded}, speech),
        _Operation("delete", "/v1/audio/voices/{name}", "Delete a cloned voice", {}, {_JSON: VoiceDeleted}, speech),
        _Operation("post", f"{calls}/client_secrets", "Make a client secret", secret, {_JSON: SecretReply}, calls),
        _Operation("post", f"{calls}/calls", "Start a WebRTC call", offer, {"application/sdp": str}, calls, 201),
        _Operation("get", "/v1/models", "List the model's names", {}, {_JSON: ModelList}),
        _Operation("get", "/v1/models/{name}", "Describe the model", {}, {_JSON: ModelCard}),
        _Operation("get", "/v1/status", "Show the ingress and each replica", {}, {_JSON: StatusReply}),
        _Operation("get", "/health", "Tell whether every stage can serve", {}, {_JSON: HealthReply}),
    ]


@functools.cache
def _description(served: tuple[str, ...]) -> str:
    operations = [operation for operation in _operations() if not operation.needs or operation.needs in served]
    kinds = {ErrorReply, *(kind for each in operations for kind in (*each.request.values(), *each.reply.values()))}
    adapters: list[Any] = [(kind, "validation", TypeAdapter(kind)) for kind in kinds]
    schemas, shared = TypeAdapter.json_schemas(adapters, ref_template="#/components/schemas/{model}")

    def content(types: dict[str, Any]) -> dict[str, Any]:
        return {"content": {media_type: {"schema": schemas[kind, "validation"]} for media_type, kind in types.items()}}

    paths: dict[str, dict[str, Any]] = {}
    for operation in operations:
        replies = {
            str(operation.status): {"description": "Success", **content(operation.reply)},
            "default": {"description": "An error", **content({_JSON: ErrorReply})},
        }
        entry: dict[str, Any] = {"summary": operation.summary, "responses": replies}
        if operation.request:
            entry["requestBody"] = {"required": True, **content(operation.request)}
        if "{name}" in operation.path:
            entry["parameters"] = [{"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}]
        paths.setdefault(operation.path, {})[operation.method] = entry
    return json.dumps(
        {
            "openapi": "3.1.0",
            "info": {"title": "ray-omni", "version": version("ray-omni")},
            "paths": paths,
            "components": {
                "schemas": shared["$defs"],
                "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
            },
            # The empty entry says that a server may have no key.
            "security": [{"key": []}, {}],
        }
    )
