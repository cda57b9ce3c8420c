"""/openapi.json names every route, and real requests and replies fit its schemas."""

import jsonschema
import pytest
from fastapi.openapi.models import OpenAPI

from ray_omni.api import create_app
from ray_omni.config import parse_config
from tests.api.harness import RATE, SPEECH, Scripted, events, serving
from tests.media.files import audio_file

JSON = "application/json"


@pytest.fixture
async def document(api):
    return (await api.http.get("/openapi.json")).json()


def check(document, content, media_type, value):
    schema = content["content"][media_type]["schema"] | {"components": document["components"]}
    jsonschema.Draft202012Validator(schema).validate(value)


async def test_it_is_openapi_and_has_every_route_of_the_api(document):
    OpenAPI.model_validate(document)
    app = create_app(Scripted(), parse_config({"model": "scripted", "turn_model": None}))
    served = {
        (route.path.replace(":path", ""), method.lower())
        for route in app.routes
        for method in getattr(route, "methods", {"HEAD"}) - {"HEAD"}
        if route.path.startswith(("/v1/", "/health"))
    }
    described = {(path, method) for path, methods in document["paths"].items() for method in methods}
    assert served - described == {("/v1/audio/models", "get")} and described <= served


async def test_a_model_is_shown_only_its_own_routes():
    async with serving(Scripted(abilities=["speech"])) as api:
        paths = (await api.http.get("/openapi.json")).json()["paths"]
    assert "/v1/audio/speech" in paths and not {"/v1/chat/completions", "/v1/realtime/calls"} & paths.keys()


async def test_requests_and_replies_fit(api, document):
    chat = {"messages": [{"role": "user", "content": "Hi"}], "modalities": ["text", "audio"], "stop": "."}
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    chat["messages"] += [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "A cat."},
    ]
    chat["tools"] = [{"type": "function", "function": {"name": "look"}}]
    picture = {"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}
    operation = document["paths"]["/v1/chat/completions"]["post"]
    check(document, operation["requestBody"], JSON, {"messages": [{"role": "user", "content": [picture]}]})
    with pytest.raises(jsonschema.ValidationError):
        check(document, operation["requestBody"], JSON, {"messages": "Hi"})
    check(document, operation["responses"]["default"], JSON, (await api.chat(temperature=-1)).json())

    secret = {"session": {"type": "realtime", "instructions": "Be brief.", "max_output_tokens": "inf"}}
    speech = {"input": "Hi", "voice": {"id": "Nova"}, "stream_format": "sse"}
    posts = [("/v1/chat/completions", chat), ("/v1/responses", {"input": "Hi"})]
    posts += [(path, body | {"stream": True}) for path, body in posts]
    for path, body in *posts, ("/v1/realtime/client_secrets", secret), ("/v1/audio/speech", speech):
        operation = document["paths"][path]["post"]
        check(document, operation["requestBody"], JSON, body)
        reply = await api.http.post(path, json=body)
        media_type = reply.headers["content-type"].partition(";")[0]
        for value in [reply.json()] if media_type == JSON else events(reply):
            check(document, operation["responses"]["200"], media_type, value)

    path = "/v1/audio/transcriptions"
    for form in "json", "verbose_json":
        reply = await api.http.post(path, data={"response_format": form}, files={"file": audio_file(SPEECH, RATE)})
        check(document, document["paths"][path]["post"]["responses"]["200"], JSON, reply.json())
    for path in "/v1/models", "/v1/audio/voices", "/health":
        check(document, document["paths"][path]["get"]["responses"]["200"], JSON, (await api.http.get(path)).json())
