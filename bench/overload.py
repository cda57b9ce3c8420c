"""python -m bench.overload [CASE...]: loads that must not stop the CPU default, nor swell it.

Each case prints its figures, and fails if one is past its bound. The command then exits with 1.
"""

import argparse
import asyncio
import json
import socket
import statistics
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any

import aiohttp
import numpy as np
import psutil
import websockets

from bench.calls import first_audio_s, silent_calls
from bench.servers import Server, cpu_default
from ray_omni import load
from tests.api.harness import b64
from tests.api.raw_call import handshake_refusal, raw_call
from tests.media.files import audio_file
from tests.support import speech

MIB = 2**20
#: What a case may leave behind in all the server's processes, in MB.
KEPT_MB = 150


def check(name: str, value: float, at_most: float | None = None) -> None:
    print(f"  {name}: {value:.3g}" + ("" if at_most is None else f", of at most {at_most:.3g}"), flush=True)
    assert at_most is None or value <= at_most, name


def private_mb(server: Server) -> float:
    """What all its processes hold, but for the object store, whose size is fixed."""
    total = 0
    for process in server.process.children(recursive=True):
        with suppress(psutil.Error):
            memory = process.memory_info()
            total += memory.rss - memory.shared
    return total / 1e6


@asynccontextmanager
async def memory_capped(server: Server, cap_mb: float) -> AsyncIterator[None]:
    """Check the most that the block adds, and what is left of that soon after it."""
    before = private_mb(server)
    added = [0.0]

    async def watch() -> None:
        while True:
            added.append(await asyncio.to_thread(private_mb, server) - before)
            await asyncio.sleep(0.5)

    watcher = asyncio.create_task(watch())
    try:
        yield
    finally:
        watcher.cancel()
    check("most MB added", max(added), cap_mb)
    await asyncio.sleep(7)
    check("MB kept", private_mb(server) - before, KEPT_MB)


async def status(server: Server) -> dict[str, Any]:
    return await asyncio.to_thread(server.status)


async def until_no_leases(server: Server, timeout_s: float) -> None:
    started = time.perf_counter()
    while any(stage["replicas"][0]["leases"] for stage in (await status(server))["stages"].values()):
        assert time.perf_counter() < started + timeout_s, "a place in a stage is still held"
        await asyncio.sleep(0.5)
    check("seconds until no stage holds it", time.perf_counter() - started)


async def timed(session: aiohttp.ClientSession, url: str, **body: Any) -> tuple[int, float]:
    started = time.perf_counter()
    async with session.request("POST" if body else "GET", url, **body) as response:
        await response.read()
    return response.status, time.perf_counter() - started


async def seconds_to_answer(url: str, **body: Any) -> float:
    async with load.open_session() as session:
        code, seconds = await timed(session, url, **body)
    assert code == 200, code
    return seconds


async def start_post(server: Server, path: str, length: int, sent: bytes) -> asyncio.StreamWriter:
    """A client that sends this much, and reads no more than its own small buffers hold."""
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
    client.connect(("127.0.0.1", int(server.url.rpartition(":")[2])))
    _, writer = await asyncio.open_connection(sock=client)
    writer.write(f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n".encode())
    writer.write(sent)
    return writer


def question(number: int, **fields: Any) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": load.question(number)}], "max_tokens": 4} | fields


async def hiss(server: Server) -> None:
    limit = (await status(server))["ingress"]["max_calls"]
    check("the limit", limit)
    async with silent_calls(server.url, limit):
        assert (await handshake_refusal(server.url))[0] == 429
        check("seconds for /health", await seconds_to_answer(f"{server.url}/health"), 2)


async def files(server: Server) -> None:
    reading = speech.one_after_another(speech.read_aloud() * 3, 0.3).audio.samples[: 60 * 16_000]
    usual = statistics.median(await first_audio_s(server.url, 5))
    check("usual seconds to a turn's first audio", usual)
    url = f"{server.url}/v1/audio/transcriptions"

    def recordings(count: int) -> list[bytes]:
        """Each starts elsewhere, so that no cache knows it. At 48 kHz, a minute is 6 MB."""
        return [audio_file(np.roll(reading, 997 * (count + n)).repeat(3), 48_000) for n in range(count)]

    # The first files start the decoders and fill the listener's batch. That memory is meant to stay.
    await asyncio.gather(*(seconds_to_answer(url, data={"file": data}) for data in recordings(4)))
    for uploads in map(recordings, (30, 80)):
        count = len(uploads)
        async with load.open_session() as session, memory_capped(server, cap_mb=2200):
            started = time.perf_counter()
            batch = asyncio.gather(*(timed(session, url, data={"file": data}) for data in uploads))
            await asyncio.sleep(2)
            beside = statistics.median(await first_audio_s(server.url, 5))
            assert not batch.done(), "the files were done before the turns"
            ingress = (await status(server))["ingress"]
            assert {code for code, _ in await batch} == {200}
            check(f"seconds for {count} files", time.perf_counter() - started)
            check("MB that the budgets counted", (ingress["media_bytes"] + ingress["upload_bytes"]) / 1e6)
            check("seconds to first audio beside them", beside, 2 * usual)


async def quiet_sockets(server: Server) -> None:
    address = f"{server.url.replace('http', 'ws')}/v1/audio/speech/stream"
    async with AsyncExitStack() as stack:
        clients = [await stack.enter_async_context(websockets.connect(address, max_queue=None)) for _ in range(128)]
        for client in clients:
            await client.send(json.dumps({"type": "session.config", "stream_audio": True, "response_format": "pcm"}))
            await client.send(json.dumps({"type": "input.text", "text": "One moment, please. I"}))
        for client in clients:
            while not isinstance(message := await client.recv(), bytes):
                assert "error" not in message, message
        await until_no_leases(server, 30)
        speech_url = f"{server.url}/v1/audio/speech"
        check("seconds for speech", await seconds_to_answer(speech_url, json={"input": "Hello."}), 2)
        check("seconds for chat", await seconds_to_answer(f"{server.url}/v1/chat/completions", json=question(0)), 2)
        await clients[0].send(json.dumps({"type": "input.text", "text": " am back."}))
        await clients[0].send(json.dumps({"type": "input.done"}))
        while isinstance(message := await clients[0].recv(), bytes):
            pass
        assert json.loads(message)["finish_reason"] == "stop"


async def uncommitted_calls(server: Server) -> None:
    minute = json.dumps({"type": "input_audio_buffer.append", "audio": b64(bytes(60 * 48_000))})
    async with memory_capped(server, cap_mb=800), AsyncExitStack() as stack:
        for _ in range(24):
            call = await stack.enter_async_context(raw_call(server.url))
            await call.update(audio={"input": {"turn_detection": None}})
            for _ in range(29):
                await call.socket.send(minute)
                await call.send("session.update", session={})
                if (await call.until("session.updated", "error"))["type"] == "error":
                    break
        check("MB that the budget counted", (await status(server))["ingress"]["call_bytes"] / 1e6)
        await first_audio_s(server.url, 1)


async def stalled_uploads(server: Server) -> None:
    chat = "/v1/chat/completions"
    async with memory_capped(server, cap_mb=700):
        most = bytes(59 * MIB)
        writers = [await start_post(server, chat, 60 * MIB, most) for _ in range(20)]
        await asyncio.sleep(3)
        for _ in range(4500):
            writers.append(await start_post(server, chat, 2, b"{"))
        check("seconds for /health", await seconds_to_answer(f"{server.url}/health"), 2)
        check("seconds for chat", await seconds_to_answer(server.url + chat, json=question(1, padding="x" * MIB)), 2)
        for writer in writers:
            writer.transport.abort()


async def unread_reading(server: Server) -> None:
    async def seconds_made() -> float:
        return (await status(server))["stages"]["vocoder"]["replicas"][0].get("sent_audio", 0) / 22_050

    before = await seconds_made()
    body = json.dumps({"input": "This goes on for an hour or so. " * 2000, "response_format": "pcm"}).encode()
    writer = await start_post(server, "/v1/audio/speech", len(body), body)
    await asyncio.sleep(2)
    await until_no_leases(server, 120)
    check("seconds of speech made", await seconds_made() - before, 120)
    writer.transport.abort()


async def costly_schemas(server: Server) -> None:
    def body(**schema: Any) -> dict[str, Any]:
        return question(2, response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": schema}})

    chat = "/v1/chat/completions"
    costly = [json.dumps(body(type="array", minItems=10**9 + n)).encode() for n in range(24)]
    async with memory_capped(server, cap_mb=1000):
        writers = [await start_post(server, chat, len(data), data) for data in costly]
        await asyncio.sleep(0.5)
        for writer in writers:
            writer.transport.abort()
        check("seconds for the next schema", await seconds_to_answer(server.url + chat, json=body(type="array")), 2)


async def flood(server: Server) -> None:
    async with load.open_session() as session:
        url = f"{server.url}/v1/chat/completions"
        burst = asyncio.gather(*(timed(session, url, json=question(n, max_tokens=20)) for n in range(300)))
        health = []
        while not burst.done():
            health.append((await timed(session, f"{server.url}/health"))[1])
            await asyncio.sleep(0.2)
    assert {code for code, _ in burst.result()} == {200, 429}
    check("median seconds for a 429", statistics.median(took for code, took in burst.result() if code == 429), 1)
    check("most seconds for /health", max(health), 2)


CASES: dict[str, Callable[[Server], Awaitable[None]]] = {
    case.__name__: case
    for case in (hiss, files, quiet_sockets, uncommitted_calls, stalled_uploads, unread_reading, costly_schemas, flood)
}


async def holds(name: str, server: Server) -> bool:
    print(name, flush=True)
    try:
        async with asyncio.timeout(900):
            await CASES[name](server)
    except Exception as error:
        print(f"  FAILED: {error!r}", flush=True)
        return False
    return True


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.overload", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)} (default: all)")
    names = parser.parse_args().cases or list(CASES)
    if unknown := set(names) - CASES.keys():
        parser.error(f"unknown case {unknown.pop()}")
    with cpu_default() as server:
        results = [asyncio.run(holds(name, server)) for name in names]
        log = server.log.read_text()
    if "Traceback" in log:
        print(f"The log has a traceback:\n{log[log.index('Traceback') :][:3000]}")
    sys.exit(0 if all(results) and "Traceback" not in log else 1)


if __name__ == "__main__":
    main()
