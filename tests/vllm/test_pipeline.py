"""Whole replies with the thinker on vLLM, split or not, against the same pipeline on the torch engine."""

import asyncio
import json
from dataclasses import replace

import pytest

from ray_omni import Message, Request, Sampling
from ray_omni.engines.vllm import engine as vllm_engine
from ray_omni.local import open_pipeline
from ray_omni.pipeline.settings import Settings
from tests.support.answers import SCHEMAS
from tests.support.equality import assert_equal
from tests.support.samples import greedy
from tests.support.vllm_cpu_engines import messages, thinker

pytestmark = [pytest.mark.slow, pytest.mark.extended]

REQUESTS = [
    greedy("text", frames=0),
    greedy("turns"),
    greedy(messages("video", seed=200), tokens=4, frames=6),
    greedy(messages("video with sound", seed=201), tokens=4, frames=6),
]


async def replies(settings, requests=REQUESTS):
    async with open_pipeline(settings) as pipeline:
        return await asyncio.gather(*map(pipeline.generate, requests))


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


@pytest.mark.parametrize("split", [False, True], ids=["whole", "split"])
async def test_a_reply_counts_its_cached_tokens(models, split, monkeypatch):
    model = models["qwen25"]  # Its second engine, which decodes in a split, has no prefix cache.
    for engine in (model.vllm, model.other):
        monkeypatch.setattr(engine, "close", lambda: None)
    monkeypatch.setattr(vllm_engine, "VllmEngine", lambda spec: model.other if spec.pool.gpus == 1 else model.vllm)
    block = thinker(gpus=1, prefill={"gpus": 0.5}) if split else thinker(gpus=0.5)
    request = greedy(messages("text", seed=202 + split), tokens=2, frames=0)
    async with open_pipeline(Settings(model=model.path, stages={"thinker": block})) as pipeline:
        first = await pipeline.generate(request)
        before = model.vllm.stats()["computed_tokens"]
        again = await pipeline.generate(request)
    decode_steps = 0 if split else 1
    prompt_computed = model.vllm.stats()["computed_tokens"] - before - decode_steps
    assert first.cached_tokens < again.cached_tokens == again.prompt_tokens - prompt_computed


async def test_the_same_constrained_answers_and_log_probabilities(model, monkeypatch):
    """Beside a free request, and with prompts in chunks."""
    monkeypatch.setattr(model.vllm, "close", lambda: None)
    monkeypatch.setattr(vllm_engine, "VllmEngine", lambda spec: model.vllm)
    sampling = Sampling(temperature=1, top_k=20, max_tokens=12)
    free = Request([Message("user", "Rain?")], seed=0, thinker=sampling, logprobs=1)
    requests = [free, replace(free, schema=SCHEMAS[8], logprobs=3), replace(free, schema=SCHEMAS[3], logprobs=None)]
    got = await replies(Settings(model=model.path, stages={"thinker": thinker(gpus=1)}), requests)
    for reply, expected in zip(got, await replies(model.path, requests), strict=True):
        assert reply.token_ids == expected.token_ids
        scores = [
            {(n, e.token_id): e.logprob for n, own in enumerate(r.logprobs) for e in (own, *own.top)}
            for r in (reply, expected)
        ]
        assert scores[0] == pytest.approx(scores[1], abs=1e-4)
    assert 900 <= json.loads(got[1].text) <= 999 and len(got[1].logprobs[1].top) == 3
