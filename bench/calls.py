"""What a silent call costs, and what many of them do to a real turn."""

import asyncio
import base64
import itertools
import json
import statistics
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext

import httpx
import numpy as np
import websockets
from openai import AsyncOpenAI
from websockets.frames import Frame, Opcode

from bench.comparison import Comparison, Setup, Side
from bench.realtime import FRAME, RATE, hold_call, turns
from bench.servers import Server, cpu_default
from ray_omni.api.realtime.capacity import measured_call_limit
from tests.support.rtc_caller import RtcCaller

MANY_CALLS = 100
#: The baseline cannot carry many more than this on two cores.
FEW_CALLS = 20
#: At -74 dB, the hiss of `conversation` is too faint for the voice detector to look at. A room's at -50 dB is not.
_FAINT_HISS = 2e-4
_ROOM_NOISE = 3e-3
_WEBRTC_CALLS = 8
_MEASURED_S = 5
#: The calls' frames are spread over this many moments in each 20 ms, as those of separate callers would be.
_PHASES = 10


def _hiss_frames(level: float) -> list[bytes]:
    """WebSocket frames that are made beforehand, so that the callers take little of the server's cores."""
    hiss = np.random.default_rng(0).normal(0, level * 32768, (50, FRAME)).astype("<i2")
    events = ({"type": "input_audio_buffer.append", "audio": base64.b64encode(row).decode()} for row in hiss)
    return [Frame(Opcode.TEXT, json.dumps(event).encode()).serialize(mask=True) for event in events]


@asynccontextmanager
async def silent_calls(url: str, count: int, level: float = _FAINT_HISS) -> AsyncIterator[None]:
    """Each streams a faint hiss in 20 ms frames. The block fails if the server has not kept up with them."""
    frames = _hiss_frames(level)
    address = f"{url.replace('http', 'ws')}/v1/realtime"
    async with AsyncExitStack() as stack:
        calls = []
        for _ in range(count):
            calls.append(await stack.enter_async_context(websockets.connect(address, compression=None, proxy=None)))
            await calls[-1].recv()

        async def stream() -> None:
            started = time.perf_counter()
            for tick in itertools.count():
                await asyncio.sleep(started + tick * FRAME / RATE / _PHASES - time.perf_counter())
                for call in calls[tick % _PHASES :: _PHASES]:
                    call.transport.write(frames[tick // _PHASES % len(frames)])

        streaming = asyncio.create_task(stream())
        stack.callback(streaming.cancel)
        await asyncio.sleep(1)
        yield
        async with asyncio.timeout(1):
            for call in calls:
                await call.send('{"type": "input_audio_buffer.clear"}')
            for call in calls:
                assert "input_audio_buffer.cleared" in await call.recv()


async def first_audio_s(url: str, count: int) -> list[float]:
    """From the end of speech to the first sound, for this many turns. Each is the first of a call."""
    found = defaultdict[str, list[float]](list)
    async with AsyncOpenAI(base_url=f"{url}/v1", api_key="unused") as client:
        for clip in turns()[:count]:
            await hold_call(client, [clip], str(time.time_ns()), found)
    assert len(found["first audio"]) == count, "a turn got no sound"
    return found["first audio"]


async def _cores(server: Server) -> float:
    before = server.cpu_seconds()
    started = time.perf_counter()
    await asyncio.sleep(_MEASURED_S)
    return (server.cpu_seconds() - before) / (time.perf_counter() - started)


async def _cost(server: Server, count: int, level: float = _FAINT_HISS) -> dict[str, float]:
    """The CPU time of all the server's processes, less what they take when idle."""
    idle = await _cores(server)
    async with silent_calls(server.url, count, level):
        return {"cores_per_call": (await _cores(server) - idle) / count}


async def _webrtc_cost(server: Server) -> dict[str, float]:
    idle = await _cores(server)
    async with AsyncExitStack() as stack, httpx.AsyncClient(base_url=server.url) as http:
        for _ in range(_WEBRTC_CALLS):
            caller = await stack.enter_async_context(RtcCaller())
            reply = await http.post("/v1/realtime/calls", content=caller.offer)
            await caller.accept(reply.raise_for_status().text)
        return {"cores_per_call": (await _cores(server) - idle) / _WEBRTC_CALLS}


async def _turn(server: Server, others: int) -> dict[str, float]:
    async with silent_calls(server.url, others):
        return {"first_audio_s": statistics.median(await first_audio_s(server.url, 5))}


def calls(setup: Setup) -> Iterator[Comparison]:
    """The baseline is another checkout, if one is given. Both servers run throughout, and take turns."""
    rounds = defaultdict[str, list[dict[str, float]]](list)
    limit = measured_call_limit()
    with (
        cpu_default(f"flow.max_calls={2 * MANY_CALLS}") as server,
        cpu_default(checkout=setup.checkout) if setup.checkout else nullcontext() as other,
    ):
        for _ in range(setup.rounds):
            rounds["many"].append(asyncio.run(_cost(server, MANY_CALLS)))
            rounds["noisy"].append(asyncio.run(_cost(server, MANY_CALLS, _ROOM_NOISE)))
            rounds["few"].append(asyncio.run(_cost(server, FEW_CALLS)))
            if other:
                rounds["baseline"].append(asyncio.run(_cost(other, FEW_CALLS)))
            rounds["webrtc"].append(asyncio.run(_webrtc_cost(server)))
            rounds["alone"].append(asyncio.run(_turn(server, 0)))
            rounds["beside"].append(asyncio.run(_turn(server, MANY_CALLS)))
    baseline = Side(f"baseline, {FEW_CALLS} calls", rounds["baseline"]) if setup.checkout else None
    many_calls = Side(f"{MANY_CALLS} calls", rounds["many"], {"max_calls": limit})
    yield Comparison(f"A silent call, with a measured limit of {limit}", many_calls, baseline)
    yield Comparison("A call from a noisy room", Side(f"{MANY_CALLS} calls", rounds["noisy"]), baseline)
    yield Comparison("A silent call, among few", Side(f"{FEW_CALLS} calls", rounds["few"]), baseline)
    yield Comparison("A silent call over WebRTC", Side("WebRTC", rounds["webrtc"]), many_calls)
    yield Comparison(
        "A real turn", Side(f"beside {MANY_CALLS} calls", rounds["beside"]), Side("alone", rounds["alone"])
    )
