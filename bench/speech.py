"""A tiny Qwen3-TTS through the speech route, against its makers' package."""

import asyncio
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import aiohttp

from bench import baselines, servers
from bench.comparison import Comparison, Setup, Side, medians
from ray_omni import load
from ray_omni.loading.checkpoint import Checkpoint
from ray_omni.models.qwen3_tts.reference import package_job, run_package
from tests.support.qwen3_tts import reading, write_qwen3_tts

_FRAMES = 100
_FRAME_SAMPLES = 1920
_RATE = 24_000
_SECONDS = _FRAMES * _FRAME_SAMPLES / _RATE
_MANY = 16
#: By how many read at once. One reading is over so soon that a few of them would mostly measure the machine's noise.
_TIMES_THE_ROUNDS = {1: 5, _MANY: 1}


def _package_seconds(model: Path, calls: Sequence[list[str]], threads: Sequence[int], frames: int) -> list[float]:
    """For each call, whose texts are one batch, after a call that warms the package up."""
    job = package_job(Checkpoint(str(model)), reading("Hello", frames, voice="ada"))
    jobs = [
        job | {"arguments": job["arguments"] | {"text": texts}, "threads": count}
        for texts, count in zip(calls, threads, strict=True)
    ]
    results = run_package([job, *jobs])[1:]
    assert all(len(sound) == frames * _FRAME_SAMPLES for result in results for sound in result["sounds"])
    return [result["seconds"] for result in results]


def _by_package(model: Path, calls: Sequence[list[str]]) -> list[float]:
    """On whichever number of threads suits it."""
    counts = [1, os.cpu_count() or 1] * 2
    trials = _package_seconds(model, [calls[0]] * len(counts), counts, _FRAMES // 5)
    return _package_seconds(model, calls, [counts[trials.index(min(trials))]] * len(calls), _FRAMES)


async def _speak_at_once(url: str, texts: list[str]) -> load.Run:
    body = {"voice": "ada", "response_format": "pcm", "temperature": 0, "max_new_tokens": _FRAMES, "ignore_eos": True}

    async def speak(session: aiohttp.ClientSession, text: str) -> load.Trace:
        trace = load.Trace(tokens=_FRAMES)
        size = 0
        async with session.post(f"{url}/v1/audio/speech", json=body | {"input": text}, raise_for_status=True) as reply:
            async for data in reply.content.iter_any():
                trace.end = time.perf_counter() - started
                size = size + len(data)
                trace.audio.append((trace.end, len(data) / 2 / _RATE))
        assert size == 2 * _FRAMES * _FRAME_SAMPLES, "a speech has another length"
        return trace

    async with load.open_session() as session:
        started = time.perf_counter()
        return load.Run(await asyncio.gather(*(speak(session, text) for text in texts)), time.perf_counter() - started)


def qwen3_tts(setup: Setup) -> Iterator[Comparison]:
    """A token here is a frame."""
    model = write_qwen3_tts(setup.folder / "qwen3_tts", "custom_voice")
    asked = {
        count: [setup.questions(r, count, count) for r in range(times * setup.rounds)]
        for count, times in _TIMES_THE_ROUNDS.items()
    }
    # Before Ray starts, so that the baseline has the machine to itself.
    texts = [text for rounds in asked.values() for some in rounds for text in some]
    alone = dict(zip(texts, _by_package(model, [[text] for text in texts]), strict=True))
    batched = [
        baselines.as_run([(s, _SECONDS)] + [(0, _SECONDS)] * (_MANY - 1), _FRAMES)
        for s in _by_package(model, asked[_MANY])
    ]
    with servers.ray_omni(model) as server:
        for count, rounds in asked.items():
            asyncio.run(_speak_at_once(server.url, setup.questions(len(rounds), count, count)))
            ours = Side("ray_omni", [medians(asyncio.run(_speak_at_once(server.url, some))) for some in rounds])
            in_turn = [baselines.as_run([(alone[text], _SECONDS) for text in some], _FRAMES) for some in rounds]
            yield Comparison(f"Tiny Qwen3-TTS, {count} at once", ours, Side("qwen-tts", list(map(medians, in_turn))))
    title = f"Tiny Qwen3-TTS, {_MANY} at once, against one batch"
    yield Comparison(title, ours, Side("qwen-tts, batched", list(map(medians, batched))))
