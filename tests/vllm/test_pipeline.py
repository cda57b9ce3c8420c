"""Whole replies with the thinker on vLLM, split or not, against the same pipeline on the torch engine."""

import asyncio

import pytest

from ray_omni.engines.vllm import engine as vllm_engine
from ray_omni.local import open_pipeline
from ray_omni.pipeline.settings import Settings
from tests.support.equality import assert_equal
from tests.support.samples import greedy
from tests.support.vllm_cpu_engines import messages, thinker

pytestmark = pytest.mark.slow

REQUESTS = [
    greedy("text", frames=0),
    greedy("turns"),
    greedy(messages("video", seed=200), tokens=4, frames=6),
    greedy(messages("video with sound", seed=201), tokens=4, frames=6),
]


async def replies(settings):
    async with open_pipeline(settings) as pipeline:
        return await asyncio.gather(*map(pipeline.generate, REQUESTS))


@pytest.mark.parametrize("split", [False, True], ids=["whole", "split"])
async def test_the_same_tokens_codes_and_audio(model, split, monkeypatch):
    prefill, decode = model.vllm, model.other
    for engine in (prefill, decode):
        monkeypatch.setattr(engine, "close", lambda: None)  # they are shared
    monkeypatch.setattr(vllm_engine, "VllmEngine", lambda spec: decode if spec.pool.gpus == 1 else prefill)
    block = thinker(gpus=1, prefill={"gpus": 0.5}) if split else thinker(gpus=1)
    before = decode.stats()["computed_tokens"]

    got = await replies(Settings(model=model.path, stages={"thinker": block}))

    computed = decode.stats()["computed_tokens"] - before
    for request, reply, expected in zip(REQUESTS, got, await replies(model.path), strict=True):
        assert_equal(model.path, request, reply, expected)
    # A step for each token. A talker that reads the answer's rows needs one more.
    steps = sum(reply.completion_tokens + 1 for reply in got)
    assert 0 < computed <= steps if split else computed > steps
    assert prefill.stats()["kv_blocks_used"] == decode.stats()["kv_blocks_used"] == 0
