"""Sends requests to a rehearsal's server, and splits their time into the devices' part and the pipeline's own."""

import asyncio
import base64
import io
import json
import statistics
import time
import uuid
import wave
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
import psutil

from bench.rehearsal.device import DeviceLog
from bench.servers import Server
from ray_omni import load

#: Each answer is ten seconds of speech.
FRAMES = 125
FRAME_S = 0.08
_TOKENS = 40
_TURN_S = 5
_PCM_BYTES_PER_S = 48_000


@dataclass
class Call:
    route: str
    body: bytes
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    #: When it was sent, on the wall clock.
    sent_at: float = 0
    trace: load.Trace = field(default_factory=load.Trace)


def new_call(kind: str) -> Call:
    """`kind` is a question as "text", a question as "speech", or a "reading". No two are alike."""
    text = f"{uuid.uuid4().hex[:8]}: tell me about the sea, and about what lives in it."
    body: dict[str, Any]
    if kind == "reading":
        body = {"input": text, "response_format": "pcm", "stream_format": "sse", "max_new_tokens": FRAMES}
        return Call("audio/speech", json.dumps(body).encode())
    body = load.chat_body(text, _TOKENS, True, FRAMES) | {"audio": {"format": "pcm16"}}
    if kind == "speech":
        body["messages"][0]["content"] = [{"type": "input_audio", "input_audio": {"data": _turn(), "format": "wav"}}]
    return Call("chat/completions", json.dumps(body).encode())


def _turn() -> str:
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, 16_000, 0, "NONE", ""))
        writer.writeframes(np.random.default_rng().integers(-3000, 3000, 16_000 * _TURN_S, np.int16).tobytes())
    return base64.b64encode(file.getvalue()).decode()


async def _send(session: aiohttp.ClientSession, url: str, call: Call) -> None:
    headers = {"Content-Type": "application/json", "X-Request-Id": call.id}
    call.sent_at = time.time()
    async with session.post(f"{url}/v1/{call.route}", data=call.body, headers=headers) as response:
        if response.status != 200:
            raise load.LoadError(await response.text())
        async for line in response.content:
            arrival = time.time() - call.sent_at
            if line.startswith(b"data: {") and (sound := _sound_in(json.loads(line[5:]))):
                call.trace.audio.append((arrival, len(sound) * 3 / 4 / _PCM_BYTES_PER_S))
    if abs(sum(seconds for _, seconds in call.trace.audio) - FRAMES * FRAME_S) > FRAME_S:
        raise load.LoadError("an answer has another length than was asked for")


def _sound_in(event: dict[str, Any]) -> str | None:
    if "error" in event:
        raise load.LoadError(str(event["error"]))
    for choice in event.get("choices") or ():
        return (choice["delta"].get("audio") or {}).get("data")
    return event.get("audio")


async def _send_all(url: str, calls: list[Call], at_once: int) -> None:
    """Callers join over the first second, and each sends its next request when its last has ended."""
    waiting = iter(calls)

    async def caller(number: int) -> None:
        await asyncio.sleep(number / at_once)
        for call in waiting:
            await _send(session, url, call)

    async with load.open_session() as session:
        await asyncio.gather(*map(caller, range(at_once)))


def _own_seconds(call: Call, devices: dict[str, DeviceLog]) -> dict[str, float]:
    """The legs of a request's way to its first audio, without the time in a stage whose device was busy."""
    legs = {}
    reached = call.sent_at
    heard_at = call.sent_at + call.trace.audio[0][0]
    for pool, device in devices.items():
        # A stage takes its job early, and then waits for the stage before it. A talker may make the first sound itself.
        taken, first_output = (min(max(moment, reached), heard_at) for moment in device.visits[call.id])
        if not legs:
            legs["ingress"] = taken - reached
            reached = taken
        legs[pool] = first_output - reached - device.busy_between(taken, first_output)
        reached = first_output
    return legs | {"delivery": heard_at - reached}


def measure(server: Server, logs: Path, kind: str, at_once: int, count: int) -> dict[str, Any]:
    """Times are in milliseconds."""
    status = server.status()
    pids = {"ingress": status["ingress"]["pid"]}
    pids |= {pool: stage["replicas"][0]["pid"] for pool, stage in status["stages"].items()}

    def cpu_seconds() -> dict[str, float]:
        return {name: sum(psutil.Process(pid).cpu_times()[:2]) for name, pid in pids.items()}

    asyncio.run(_send_all(server.url, [new_call(kind) for _ in range(at_once + 1)], at_once))
    calls = [new_call(kind) for _ in range(count)]
    before = cpu_seconds()
    started = time.monotonic()
    asyncio.run(_send_all(server.url, calls, at_once))
    seconds = time.monotonic() - started
    cpu_per_frame = {name: (used - before[name]) / (count * FRAMES) for name, used in cpu_seconds().items()}

    devices = {pool: DeviceLog(logs / pool) for pool in status["stages"]}
    measures = [call.trace.measures() for call in calls]
    first_audio = [own["first_audio_s"] for own in measures]
    legs = [_own_seconds(call, devices) for call in calls]
    own_cost = [sum(own.values()) for own in legs]
    return {
        "first_audio_ms": 1000 * statistics.median(first_audio),
        "slowest_first_audio_ms": 1000 * max(first_audio),
        "device_ms": 1000 * statistics.median(np.subtract(first_audio, own_cost)),
        "own_ms": 1000 * statistics.median(own_cost),
        "own_ms_by_leg": {leg: 1000 * statistics.median(own[leg] for own in legs) for leg in legs[0]},
        "worst_gap_ms": 1000 * max(own["gapless_s"] - own["first_audio_s"] for own in measures),
        "streams_fed": count * FRAMES * FRAME_S / seconds,
        "cpu_ms_per_frame": {name: 1000 * cost for name, cost in cpu_per_frame.items()},
        "streams_per_core": {name: FRAME_S / cost for name, cost in cpu_per_frame.items() if cost},
    }
