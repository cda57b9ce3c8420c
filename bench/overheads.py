"""Scenarios that set the project against itself: what Ray and HTTP cost, and what more work costs."""

import asyncio
import os
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import Any

import ray
import torch

from bench import baselines, servers
from bench.comparison import Comparison, Setup, Side, under_load
from ray_omni import load
from ray_omni.cluster.replica_channel import open_channel
from ray_omni.local import open_pipeline
from ray_omni.pipeline.protocol.messages import Chunk
from ray_omni.pipeline.settings import Settings
from ray_omni.stages.streams import PROMPT_HIDDEN_STATES
from tests.support.checkpoints import write_qwen3
from tests.support.samples import endless

_TRANSFERS_PER_ROUND = 200


def _in_process(model: str, rounds: Sequence[Sequence[str]]) -> list[float]:
    """The seconds of each round after the first, with whichever number of threads suits it."""

    async def timed(threads: int) -> list[float]:
        torch.set_num_threads(threads)
        seconds = []
        async with open_pipeline(model) as pipeline:
            for questions in rounds:
                started = time.perf_counter()
                await asyncio.gather(*(pipeline.generate(endless(question, 32, 100)) for question in questions))
                seconds.append(time.perf_counter() - started)
        return seconds[1:]

    return min((asyncio.run(timed(threads)) for threads in {1, os.cpu_count() or 1}), key=statistics.median)


def overhead(setup: Setup) -> Iterator[Comparison]:
    model = write_qwen3(setup.folder / "qwen3")
    count = 16
    rounds = [setup.questions(round_, count, count) for round_ in (setup.rounds, *range(setup.rounds))]
    theirs = [{"job_s": seconds} for seconds in baselines.in_own_process(_in_process, str(model), rounds)]
    with servers.ray_omni(model) as server:
        ours = under_load("Ray and HTTP", server, setup, count, lambda q: load.chat_body(q, 32, True, 100))
    yield Comparison(
        f"Serving overhead, {count} at once",
        Side(ours.name, [{"job_s": measures["job_s"]} for measures in ours.rounds]),
        Side("in process", theirs),
    )


class _Endpoint:
    """Stands where a stage's replica would. Two processes on one machine share the monotonic clock."""

    async def __init__(self) -> None:  # type: ignore[misc]
        torch.set_num_threads(1)
        self._arrivals: asyncio.Queue[float] = asyncio.Queue()
        self._rows = torch.randn(512, 2048).bfloat16()
        self._channel = open_channel(Settings(model="none").connector)
        loop = asyncio.get_running_loop()
        self._channel.deliver = lambda messages: loop.call_soon_threadsafe(self._arrivals.put_nowait, time.monotonic())

    def send(self, address: str) -> float:
        started = time.monotonic()
        self._channel.send(address, [Chunk("request.1", PROMPT_HIDDEN_STATES, 0, self._rows)])
        return started

    def send_bare(self, receiver: Any) -> float:
        # As a NumPy view, which Ray moves faster than a tensor.
        started = time.monotonic()
        receiver.take_bare.remote([ray.put(self._rows.view(torch.uint8).numpy())])
        return started

    async def take_bare(self, references: list[ray.ObjectRef]) -> None:
        await references[0]
        self._arrivals.put_nowait(time.monotonic())

    async def arrival(self) -> float:
        return await self._arrivals.get()


def _transfers(rounds: int) -> list[list[dict[str, float]]]:
    ray.init(address="local", include_dashboard=False, namespace="serve", logging_level="ERROR")
    try:
        sender, receiver = (ray.remote(_Endpoint).options(name=name).remote() for name in ("sender", "receiver"))

        def seconds(method: Any, target: object) -> float:
            arrived, started = ray.get([receiver.arrival.remote(), method.remote(target)])
            return arrived - started

        def one_round() -> list[dict[str, float]]:
            pairs = [
                (seconds(sender.send, "receiver"), seconds(sender.send_bare, receiver))
                for _ in range(_TRANSFERS_PER_ROUND)
            ]
            return [{"transfer_s": statistics.median(side)} for side in zip(*pairs, strict=True)]

        return [list(side) for side in zip(*[one_round() for _ in range(rounds + 1)][1:], strict=True)]
    finally:
        ray.shutdown()


def transfer(setup: Setup) -> Iterator[Comparison]:
    ours, bare = baselines.in_own_process(_transfers, setup.rounds)
    yield Comparison("A 2 MB hidden state, stage to stage", Side("connector", ours), Side("put, call and get", bare))


def scale(setup: Setup) -> Iterator[Comparison]:
    """All at once, into KV caches too small to hold them all."""
    budgets = [f"stages.{pool}.kv_cache_tokens=8192" for pool in ("thinker", "talker")]
    with servers.ray_omni(write_qwen3(setup.folder / "qwen3"), "flow.max_requests=160", *budgets) as server:

        def side(count: int, frames: int) -> Side:
            name = f"{count} x {frames} frames"
            made = under_load(name, server, setup, count, lambda q: load.chat_body(f"{frames} {q}", 32, True, frames))
            return Side(name, [{"per_frame_s": r["job_s"] / (count * frames)} for r in made.rounds], made.details)

        small = side(16, 100)
        yield Comparison("Tiny Qwen3-Omni, ten times the requests", side(160, 100), small)
        yield Comparison("Tiny Qwen3-Omni, ten times the frames", side(16, 1000), small)
