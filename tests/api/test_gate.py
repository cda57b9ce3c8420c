"""What holds for every route: failures, leaving, limits and access."""

import asyncio
import logging

import openai
import pytest
import websockets

from ray_omni.common.errors import OutOfMemory, Overloaded, Unavailable
from tests.api.harness import RATE, SPEECH, audio_part, events, eventually, refusal, serving, url_part
from tests.media.files import audio_file

WAV = audio_file(SPEECH, RATE)
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "modalities": ["audio"]}


async def test_models_health_and_status(api, service):
    assert [model.id async for model in api.sdk.models.list()] == ["scripted"]
    assert (await api.sdk.models.retrieve("scripted")).id == "scripted"
    status = (await api.http.get("/v1/status")).json()
    assert "turn_model is null" in status.pop("turn_detection")["semantic_vad"] and status == await service.status()
    assert (await api.http.get("/health")).status_code == 200
    service.missing = ["talker"]
    response = await api.http.get("/health")
    assert "talker" in refusal(response, 503)["message"] and response.json()["missing"] == ["talker"]


async def test_unknown_models_routes_and_methods(api):
    assert refusal(await api.chat(model="llama3"), 404)["code"] == "model_not_found"
    refusal(await api.http.get("/v1/embeddings"), 404)
    refusal(await api.http.get("/v1/chat/completions"), 405)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("error", [Overloaded("Full."), Unavailable("Down.")], ids=type)
async def test_a_failure_before_the_start_is_an_http_error(api, service, error, stream):
    service.before = error
    response = await api.chat(stream=stream)
    assert refusal(response, error.status)["code"] == error.code and response.headers["retry-after"] == "1"


async def test_a_later_failure_is_an_error_event(api, service):
    service.midway = OutOfMemory("No memory.")
    with pytest.raises(openai.APIError, match="No memory"):
        async for chunk in await api.sdk.chat.completions.create(model="scripted", stream=True, **CHAT):
            assert chunk.choices[0].finish_reason is None


async def test_a_bug_shows_nothing_to_the_client_and_no_prompt_in_the_log(api, service, caplog):
    caplog.set_level(logging.INFO)
    service.midway = KeyError("/srv/weights: my secret")
    api.http.headers["X-Request-Id"] = "trace-7"
    whole, streamed = await api.chat("my secret"), await api.chat("my secret", stream=True)
    assert refusal(whole, 500) == events(streamed)[-1]["error"]
    assert "srv" not in whole.text and "KeyError" not in whole.text
    assert caplog.text.count("request trace-7: unexpected KeyError") == 2 and "secret" not in caplog.text


async def test_request_ids(api, service):
    made = (await api.chat(stream=True)).headers["x-request-id"]
    api.http.headers["X-Request-Id"] = "mine"
    assert [(await api.chat(n=n)).headers["x-request-id"] for n in (1, 2)] == ["mine", "mine"]
    assert [request.request_id for request in service.requests] == [made, "mine"]
    api.http.headers["X-Request-Id"] = "x" * 129
    assert refusal(await api.chat())["param"] == "X-Request-Id"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("when", ["before", "midway"])
@pytest.mark.parametrize("path", ["chat/completions", "audio/speech"])
async def test_a_client_that_leaves_is_aborted(api, service, stream, when, path):
    setattr(service, when, asyncio.Event())
    call = asyncio.create_task(api.http.post(f"/v1/{path}", json={**CHAT, "input": "Hi", "stream": stream}))
    await eventually(lambda: service.running and (when == "before" or service.steps == 3))
    call.cancel()
    await eventually(lambda: not service.running)


async def test_a_reader_that_stops_holds_the_answer_back(api, service):
    service.repeats = 10_000
    async with api.http.stream("POST", "/v1/chat/completions", json={**CHAT, "stream": True}):
        before = -1
        while service.steps != before:
            before = service.steps
            await asyncio.sleep(0.1)
        assert service.running and service.steps < 5_000
    await eventually(lambda: not service.running)


async def test_a_large_body_is_refused_with_or_without_a_stated_length(service):
    async def chunked():
        yield bytes(600)
        yield bytes(600)

    async with serving(service, limits={"max_body_bytes": 1000}) as api:
        for content in (bytes(1001), chunked()):
            refusal(await api.http.post("/v1/chat/completions", content=content), 413)


async def test_a_flood_of_tiny_parts_is_refused(api):
    refusal(await api.chat(messages=[{"role": "user", "content": [""] * 10_000}] * 30), 413)


@pytest.mark.parametrize(("limit", "value"), [("max_items", 2), ("max_decoded_bytes", 10 * RATE)])
async def test_limits_count_all_the_parts_of_a_request(service, limit, value):
    async with serving(service, limits={limit: value}) as api:
        assert (await api.chat([audio_part(WAV)] * 2)).status_code == 200
        error = refusal(await api.chat([audio_part(WAV)] * 3))
    assert error["param"] == "messages[0].content[2]" and limit in error["message"]


async def test_a_local_url_is_fetched_only_if_the_deployment_allows_it(api, service):
    visits = []

    async def answer(reader, writer):
        visits.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n" + WAV)
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as files:
        part = url_part("audio", f"http://127.0.0.1:{files.sockets[0].getsockname()[1]}/a.wav")
        assert "private or local" in refusal(await api.chat([part]))["message"] and not visits
        async with serving(service, limits={"allow_private_urls": True, "max_fetch_bytes": len(WAV)}) as open_:
            await open_.chat([part])
            assert "max_fetch_bytes" in refusal(await open_.chat([part, part]))["message"]
    assert service.requests[0].messages[0].parts[0].seconds == 1


@pytest.fixture
async def guarded(service, monkeypatch):
    monkeypatch.setenv("RAY_OMNI_API_KEY", "sesame")
    async with serving(service, key="sesame") as api:
        yield api


async def test_the_key_guards_every_route_but_health(guarded, service):
    assert (await guarded.http.get("/health")).status_code == 200
    paths = "/ /v1/models /v1/status /v1/chat/completions /v1/audio/speech /v1/audio/voices /health/x"
    for wrong in (b"", b"Bearer sesam", b"Bearer \xe9", b"Basic !", b"sesame"):
        for path in paths.split():
            refusal(await guarded.http.post(path, json=CHAT, headers={b"Authorization": wrong}), 401)
    assert not service.requests
    assert (await guarded.sdk.chat.completions.create(model="scripted", **CHAT)).choices


async def test_a_browsers_remembered_key_does_not_serve_other_sites(guarded):
    assert (await guarded.http.get("/")).headers["www-authenticate"].startswith("Basic")
    for origin, status in [(guarded.url, 200), ("http://other.test", 401)]:
        response = await guarded.http.get("/v1/status", auth=("anyone", "sesame"), headers={"Origin": origin})
        assert response.status_code == status


async def test_the_key_guards_the_websocket(guarded):
    url = guarded.url.replace("http", "ws") + "/v1/realtime"
    with pytest.raises(websockets.InvalidStatus, match="401"):
        await websockets.connect(url, subprotocols=["realtime", "openai-insecure-api-key.wrong"])
    async with websockets.connect(url, subprotocols=["realtime", "openai-insecure-api-key.sesame"]) as socket:
        assert socket.subprotocol == "realtime" and "session.created" in await socket.recv()
    async with guarded.realtime() as call:
        assert call.seen("session.updated")
