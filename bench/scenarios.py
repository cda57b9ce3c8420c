"""Each scenario yields comparisons: the project and its baseline, on the same requests."""

import asyncio
import os
import signal
import statistics
import time
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

from bench import baselines, servers
from bench.comparison import Comparison, Setup, Side, medians, under_load
from bench.servers import Server
from ray_omni import load
from ray_omni.cli.options import DEFAULT_MODEL
from tests.support.checkpoints import write_qwen3, write_qwen25


def _against_transformers(
    setup: Setup, title: str, model: object, make: Any, tokens: int, frames: int | None, counts: Sequence[int]
) -> Iterator[Comparison]:
    # Before Ray starts, so that the baseline has the machine to itself.
    asked = [q for count in counts for r in range(setup.rounds) for q in setup.questions(r, count, count)]
    timings, memory = baselines.measure(make, model, tokens, frames, asked)
    taken = dict(zip(asked, timings, strict=True))
    with servers.ray_omni(model) as server:
        for count in counts:
            runs = [
                baselines.as_run([taken[q] for q in setup.questions(r, count, count)], tokens)
                for r in range(setup.rounds)
            ]
            ours = under_load("ray_omni", server, setup, count, lambda q: load.chat_body(q, tokens, True, frames))
            yield Comparison(
                f"{title}, {count} at once",
                ours,
                Side("transformers", list(map(medians, runs)), {"peak_memory_mb": memory}),
            )


def qwen3(setup: Setup) -> Iterator[Comparison]:
    return _against_transformers(
        setup, "Tiny Qwen3-Omni", write_qwen3(setup.folder / "qwen3"), baselines.qwen, 32, 100, (1, 16)
    )


def qwen25(setup: Setup) -> Iterator[Comparison]:
    return _against_transformers(
        setup, "Tiny Qwen2.5-Omni", write_qwen25(setup.folder / "qwen25"), baselines.qwen, 32, 100, (16,)
    )


def cpu(setup: Setup) -> Iterator[Comparison]:
    return _against_transformers(setup, "CPU default", DEFAULT_MODEL, baselines.cascade, 64, None, (1, 4, 8))


def first_audio(setup: Setup) -> Iterator[Comparison]:
    model = write_qwen3(setup.folder / "qwen3")
    sides = {}
    counts = (1, 16)
    many = Setup(setup.folder, 5 * setup.rounds)
    for switch in ("false", "true"):
        with servers.ray_omni(model, f"stages.talker.first_audio={switch}") as server:
            for count in counts:
                sides[switch, count] = under_load(
                    f"first_audio: {switch}", server, many, count, lambda q: load.chat_body(q, 32, True, 25)
                )
    for count in counts:
        yield Comparison(f"First-audio short cut, {count} at once", sides["true", count], sides["false", count])


def split(setup: Setup) -> Iterator[Comparison]:
    """Gaps between the tokens of four running streams while three long prompts arrive."""

    async def one_round(url: str, round_: int) -> dict[str, float]:
        async with load.open_session() as session:
            traces = [load.Trace() for _ in range(4)]
            bodies = [load.chat_body(q, 150, False) | {"return_token_ids": True} for q in setup.questions(round_, 4)]
            streams = asyncio.gather(
                *(load.trace_reply(session, url, b, t) for b, t in zip(bodies, traces, strict=True))
            )
            while not all(trace.text for trace in traces) and not streams.done():  # noqa: ASYNC110
                await asyncio.sleep(0.05)
            for question in setup.questions(round_, 3, 1):
                await load.trace_reply(session, url, load.chat_body(f"{question} " * 45, 1, False))
            await streams
        gaps = [after - before for trace in traces for before, after in pairwise(trace.text)]
        return {
            "median_gap_s": statistics.median(gaps),
            "p99_gap_s": statistics.quantiles(gaps, n=100)[98],
            "worst_gap_s": max(gaps),
        }

    sides = []
    for name, settings in [("split", ["stages.thinker.prefill={}"]), ("one pool", [])]:
        with servers.ray_omni(DEFAULT_MODEL, *settings) as server:
            sides.append(Side(name, [asyncio.run(one_round(server.url, r)) for r in range(setup.rounds + 1)][1:]))
    yield Comparison("CPU default, token gaps under long prompts", *sides)


def failover(setup: Setup) -> Iterator[Comparison]:
    """The longest wait for sound in a stream whose stage is killed or frozen, with a spare replica at hand."""
    pools = ("thinker", "talker", "vocoder")

    async def pause(server: Server, pool: str, disaster: signal.Signals) -> float:
        while any(len(server.replicas(name)) < 2 for name in pools):  # noqa: ASYNC110
            await asyncio.sleep(1)
        await asyncio.sleep(2)
        async with load.open_session() as session:
            trace = load.Trace()
            body = load.chat_body(load.question(int(time.time())), 3000, True, 2600)
            stream = asyncio.ensure_future(load.trace_reply(session, server.url, body, trace))
            while sum(seconds for _, seconds in trace.audio) < 8 and not stream.done():  # noqa: ASYNC110
                await asyncio.sleep(0.005)
            (victim,) = (replica for replica in await asyncio.to_thread(server.replicas, pool) if replica["leases"])
            os.kill(victim["pid"], disaster)
            try:
                await stream
            finally:
                if disaster == signal.SIGSTOP:
                    os.kill(victim["pid"], signal.SIGCONT)
        return max(after[0] - before[0] for before, after in pairwise(trace.audio))

    with servers.ray_omni(
        write_qwen3(setup.folder / "qwen3"), *(f"stages.{pool}.replicas=2" for pool in pools)
    ) as server:
        for number, disaster in enumerate([signal.SIGKILL, signal.SIGSTOP], 1):
            rounds = [
                {f"{pool}_pause_s": asyncio.run(pause(server, pool, disaster)) for pool in pools}
                for _ in range(setup.rounds)
            ]
            failovers = server.status()["ingress"]["failovers"]
            assert failovers == dict.fromkeys(pools, number * setup.rounds), f"some missed their stream: {failovers}"
            yield Comparison(f"Tiny Qwen3-Omni, pause after {disaster.name}", Side("ray_omni", rounds), None)
