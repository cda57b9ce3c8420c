"""Scenarios that set the project against itself: what Ray and HTTP cost, and what more work costs."""

import asyncio
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import ray
import torch

from bench import baselines, one_process, servers
from bench.comparison import Comparison, Setup, Side, under_load
from ray_omni import load
from ray_omni.cluster.replica_channel import open_channel
from ray_omni.pipeline.protocol.messages import Chunk
from ray_omni.pipeline.settings import Settings
from ray_omni.stages.streams import PROMPT_HIDDEN_STATES
from tests.support.checkpoints import write_qwen3

_TRANSFERS_PER_ROUND = 200


def _in_one_process(model: Path, setup: Setup, count: int, checkout: Path) -> Side:
    rounds = [setup.questions(round_, count, count) for round_ in (setup.rounds, *range(setup.rounds))]
    done = subprocess.run(
        [sys.executable, "-P", one_process.__file__],
        input=json.dumps([str(model), rounds]).encode(),
        env=os.environ | {"PYTHONPATH": str(checkout.resolve())},
        stdout=subprocess.PIPE,
        check=True,
    )
    return Side("one process, no HTTP", json.loads(done.stdout))


def _served(name: str, server: servers.Server, setup: Setup, count: int) -> Side:
    body = partial(load.chat_body, tokens=one_process.TOKENS, speak=True, frames=one_process.FRAMES)
    side = under_load(name, server, setup, count, body, ours=False)
    return Side(name, [{key: own[key] for key in ("job_s", "first_audio_s")} for own in side.rounds])


def _added_to_first_audio(name: str, served: Side, alone: Side) -> Side:
    usual = statistics.median(own["first_audio_s"] for own in alone.rounds)
    return Side(name, [{"added_s": own["first_audio_s"] - usual} for own in served.rounds])


def overhead(setup: Setup) -> Iterator[Comparison]:
    """With `--checkout`, it also compares what Ray and HTTP add to first audio here and there."""
    model = write_qwen3(setup.folder / "qwen3")
    setups = {1: replace(setup, rounds=10 * setup.rounds), 16: replace(setup, rounds=3 * setup.rounds)}
    with servers.from_checkout(model) as server:
        on_ray = {count: _served("Ray and HTTP", server, own, count) for count, own in setups.items()}
    alone = {count: _in_one_process(model, own, count, servers.THIS_CHECKOUT) for count, own in setups.items()}
    with servers.from_checkout(model, "--in-process") as server:
        for count, own in setups.items():
            title = f"Serving overhead, {count} at once"
            yield Comparison(title, on_ray[count], alone[count])
            yield Comparison(f"{title}, both over HTTP", on_ray[count], _served("--in-process", server, own, count))
    if setup.checkout:
        with servers.from_checkout(model, checkout=setup.checkout) as server:
            theirs = _served("", server, setups[1], 1)
        yield Comparison(
            "What Ray and HTTP add to first audio",
            _added_to_first_audio("ray_omni", on_ray[1], alone[1]),
            _added_to_first_audio("the checkout", theirs, _in_one_process(model, setups[1], 1, setup.checkout)),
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
