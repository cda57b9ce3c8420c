"""Clients that stall, in sending or in reading, against the ingress's own server."""

import asyncio
import json
import logging
import socket

import pytest
import websockets

from tests.api.harness import Scripted, eventually, refusal, serving

MIB = 2**20


async def connect(api, receive_buffer=None):
    client = socket.socket()
    if receive_buffer:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
    client.connect(("127.0.0.1", int(api.url.rpartition(":")[2])))
    return await asyncio.open_connection(sock=client, limit=1024)


def head(path, length):
    size = f"Content-Length: {length}" if length else "Transfer-Encoding: chunked"
    return f"POST {path} HTTP/1.1\r\nHost: localhost\r\n{size}\r\n\r\n".encode()


async def stall(api, declared, sent):
    reader, writer = await connect(api)
    writer.write(head("/v1/chat/completions", declared) + bytes(sent))
    return reader, writer


async def all_until_closed(reader):
    async with asyncio.timeout(20):
        return await reader.read()


async def test_stalled_uploads_are_counted_hold_up_no_small_one_and_are_given_back(service):
    async with serving(service, flow={"max_upload_bytes": 16 * MIB}) as api:
        uploads = service.admission.uploads
        stalled = [await stall(api, 6 * MIB, 5 * MIB) for _ in range(5)]
        await eventually(lambda: uploads.waiting == 3)
        assert uploads.used == 12 * MIB
        assert (await api.chat(padding="x" * MIB)).status_code == 200
        # The bodies that wait are not being read, so their clients still hold most of them.
        assert sum(writer.transport.get_write_buffer_size() > 0 for _, writer in stalled) == 3
        large = asyncio.create_task(api.chat(padding="x" * 5 * MIB))
        await eventually(lambda: uploads.waiting == 4)
        for _, writer in stalled:
            writer.transport.abort()
        assert (await large).status_code == 200
        await eventually(lambda: not uploads.used)


async def test_a_body_of_unknown_length_is_counted_too(service):
    async def pieces():
        yield b'{"messages": [{"role": "user", "content": "Hi"}]'
        yield b" " * MIB
        await eventually(lambda: service.admission.uploads.used == 8 * MIB)
        yield b"}"

    service.before = asyncio.Event()
    async with serving(service, limits={"max_body_bytes": 8 * MIB}) as api:
        call = asyncio.create_task(api.http.post("/v1/chat/completions", content=pieces()))
        await eventually(lambda: service.requests)
        assert MIB < service.admission.uploads.used < MIB + 100
        service.before.set()
        assert (await call).status_code == 200


async def test_an_upload_that_gets_no_room_is_refused(service):
    async with serving(service, flow={"max_upload_bytes": MIB, "stall_timeout_s": 0.1}) as api:
        _, writer = await stall(api, MIB, 1)
        await eventually(lambda: service.admission.uploads.used)
        assert "max_upload_bytes" in refusal(await api.chat(padding="x" * 100_000), 429)["message"]
        writer.close()


@pytest.mark.parametrize("drips", [False, True], ids=["silent", "a byte at a time"])
async def test_a_slow_body_gets_a_408_and_no_traceback(service, caplog, drips):
    async with serving(service, flow={"read_timeout_s": 0.2}) as api:
        reader, writer = await stall(api, MIB, 1)
        first_line = asyncio.create_task(reader.readline())
        async with asyncio.timeout(20):
            while not (await asyncio.wait([first_line], timeout=0.02))[0]:
                writer.write(b" " * drips)
        assert b" 408 " in first_line.result() and not service.admission.uploads.used
        writer.close()
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize("sent", [b"", b"GET /health HTTP/1.1\r\nHost: x\r\n\r\nGET /health HTTP/1.1\r\nHo"])
async def test_headers_that_never_end_lose_their_connection(service, sent):
    async with serving(service, flow={"read_timeout_s": 0.1}) as api:
        reader, writer = await connect(api)
        for piece in sent[:40], sent[40:]:
            writer.write(piece)
            await asyncio.sleep(0.03)
        assert (await all_until_closed(reader)).count(b"200 OK") == bool(sent)
        writer.close()


async def test_too_many_unfinished_bodies_lose_the_oldest_and_stop_nobody(service):
    async with serving(service, flow={"max_requests": 1}) as api:
        stalled = [await stall(api, 2, 1) for _ in range(40)]
        assert b" 408 " in await all_until_closed(stalled[0][0])
        assert (await api.http.get("/health")).status_code == (await api.chat()).status_code == 200
        await eventually(lambda: len(api.server.requests) <= 16)
        for _, writer in stalled:
            writer.close()


async def test_a_client_that_reads_nothing_stops_its_answer_and_is_dropped(service):
    service.repeats = 10_000
    body = json.dumps({"input": "Hi", "response_format": "pcm"}).encode()
    async with serving(service, flow={"stall_timeout_s": 0.5}) as api:
        _, writer = await connect(api, receive_buffer=4096)
        writer.write(head("/v1/audio/speech", len(body)) + body)
        await eventually(lambda: service.steps and not service.running)
        # Each step is 0.2 s of speech.
        assert service.steps < 75
        writer.close()


@pytest.mark.parametrize("path", ["/v1/realtime", "/v1/audio/speech/stream"])
async def test_an_unused_socket_is_told_why_it_is_closed(path):
    async with (
        serving(Scripted(), flow={"idle_timeout_s": 0.1}) as api,
        websockets.connect(api.url.replace("http", "ws") + path) as client,
        asyncio.timeout(20),
    ):
        messages = [message async for message in client]
    assert "idle_timeout_s" in messages[-1] and client.close_code == 1001


async def test_a_leaving_server_fails_its_probe_finishes_its_answers_and_takes_no_more(api, service):
    service.midway = asyncio.Event()
    assert (await api.http.get("/-/healthz")).status_code == 200
    call = asyncio.create_task(api.chat())
    await eventually(lambda: service.running)
    api.server.is_leaving = True
    assert (await api.http.get("/-/healthz")).status_code == 503
    drain = asyncio.create_task(api.server.drain())
    await asyncio.sleep(0.01)
    with pytest.raises(ConnectionRefusedError):
        await connect(api)
    assert not drain.done()
    service.midway.set()
    assert (await call).status_code == 200
    await asyncio.wait_for(drain, 20)
