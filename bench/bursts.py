"""Scenarios with large or many inputs: what they cost, and what they do to everyone else."""

import asyncio
import json
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

import aiohttp
import numpy as np
import PIL.Image
import psutil

from bench import servers
from bench.comparison import Comparison, Setup, Side
from bench.servers import Server
from ray_omni import load
from tests.api.harness import audio_part, url_part
from tests.media.files import audio_file, image_file, video_file
from tests.support.checkpoints import write_qwen3
from tests.support.samples import clip, picture


def _body(*parts: Any, tokens: int = 2) -> bytes:
    """Encoded beforehand, so that the load generator's own work is not measured."""
    message = {"role": "user", "content": list(parts)}
    return json.dumps({"messages": [message], "max_tokens": tokens, "ignore_eos": True}).encode()


def _clip(seconds: float, seed: int) -> dict:
    return audio_part(audio_file(clip(seconds, seed).samples, 16_000, "flac"))


def _photo(seed: int) -> dict:
    """Twelve megapixels, as from a phone."""
    return url_part(
        "image", image_file(PIL.Image.fromarray(picture(seed, 150, 200).pixels).resize((4000, 3000)), "JPEG")
    )


def _video(seconds: int, seed: int) -> dict:
    scene = np.array(PIL.Image.fromarray(picture(seed, 9, 16).pixels).resize((640, 360)))
    return url_part("video", video_file([np.roll(scene, n, 1) for n in range(5 * seconds)], np.arange(5 * seconds) / 5))


async def _post(session: aiohttp.ClientSession, url: str, body: bytes) -> tuple[int, float]:
    started = time.perf_counter()
    async with session.post(f"{url}/v1/chat/completions", data=body) as response:
        await response.read()
    return response.status, time.perf_counter() - started


async def _beside_a_stream(url: str, bodies: Sequence[bytes]) -> dict[str, float]:
    async with load.open_session() as session:
        trace = load.Trace()
        health = []
        live = asyncio.ensure_future(load.trace_reply(session, url, load.chat_body("Hi", 20, True, 30_000), trace))
        while not trace.audio:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        started = time.perf_counter()
        burst = asyncio.gather(*(_post(session, url, body) for body in bodies))
        while not burst.done():
            asked = time.perf_counter()
            async with session.get(f"{url}/health", raise_for_status=True):
                health.append(time.perf_counter() - asked)
            await asyncio.sleep(0.2)
        assert not live.done(), "the stream ended before the burst"
        live.cancel()
    assert {status for status, _ in burst.result()} <= {200, 429}, burst.result()
    refusals = [seconds for status, seconds in burst.result() if status == 429]
    return {
        "job_s": time.perf_counter() - started,
        "worst_health_s": max(health),
        "worst_gap_s": max(after[0] - before[0] for before, after in pairwise(trace.audio)),
    } | ({"median_429_s": statistics.median(refusals)} if refusals else {})


def bursts(setup: Setup) -> Iterator[Comparison]:
    """Each burst comes beside a stream that is being spoken."""
    makers: dict[str, tuple[int, Callable[[int], bytes]]] = {
        "30 one-minute clips": (30, lambda n: _body(_clip(60, n))),
        "40 photos": (40, lambda n: _body(_photo(n))),
        "300 requests": (300, lambda n: _body(load.question(n), tokens=200)),
    }
    with servers.ray_omni(write_qwen3(setup.folder / "qwen3"), "stages.talker.kv_cache_tokens=32768") as server:
        for name, (count, make) in makers.items():
            loads = ([make(count * round_ + n) for n in range(count)] for round_ in range(setup.rounds))
            rounds = [asyncio.run(_beside_a_stream(server.url, bodies)) for bodies in loads]
            yield Comparison(f"Tiny Qwen3-Omni, {name} at once", Side("ray_omni", rounds), None)


def _cost(server: Server, body: bytes) -> dict[str, float]:
    """A request's time, and the most that it adds to the ingress with its decoders, and to the thinker."""
    (ingress,) = (child for child in server.process.children(True) if ":ingress" in "".join(child.cmdline()))
    thinker = psutil.Process(server.replicas("thinker")[0]["pid"])

    def memory() -> np.ndarray:
        own = 0
        for process in ingress, *ingress.children():
            with suppress(psutil.Error):
                own += process.memory_info().rss
        return np.array([own, thinker.memory_info().rss]) / 1e9

    async def send() -> tuple[int, float]:
        async with load.open_session() as session:
            return await _post(session, server.url, body)

    results: list[tuple[int, float]] = []
    before = peak = memory()
    thread = threading.Thread(target=lambda: results.append(asyncio.run(send())))
    thread.start()
    while thread.is_alive():
        thread.join(0.02)
        peak = np.maximum(peak, memory())
    assert results[0][0] == 200, results
    ingress_gb, thinker_gb = (peak - before).tolist()
    return {"job_s": results[0][1], "ingress_gb": ingress_gb, "thinker_gb": thinker_gb}


def growth(setup: Setup) -> Iterator[Comparison]:
    """A usual input, and one ten times as long. Memory that a process keeps counts once, so each runs once."""
    makers: dict[str, tuple[int, Callable[[int], Any]]] = {
        "tokens of text": (2000, lambda size: f"{size}" + "x" * size),
        "s of sound": (60, lambda size: _clip(size, size)),
        "s of video at 360p": (10, lambda size: _video(size, size)),
    }
    for name, (size, make) in makers.items():
        with servers.ray_omni(write_qwen3(setup.folder / "qwen3")) as server:
            _, usual, large = (_cost(server, _body(make(own))) for own in (1, size, 10 * size))
        yield Comparison(f"Tiny Qwen3-Omni, {name}", Side(f"{10 * size}", [large]), Side(f"{size}", [usual]))
