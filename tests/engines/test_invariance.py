"""On a CPU, a request's logits have the same bits however it came to be computed."""

import random
from collections import defaultdict

import pytest

from ray_omni.engines.torch.sampler import Sampler
from tests.support.equality import assert_same
from tests.support.rig import Rig
from tests.support.samples import endless, seeded


@pytest.fixture
def logits(monkeypatch):
    """Every version of the logits that were sampled from, by seed and position."""
    seen, call = defaultdict(list), Sampler.__call__

    def record(self, rows, samplings, histories, positions):
        for row, sampling, position in zip(rows, samplings, positions, strict=True):
            seen[sampling.seed, position].append(row.numpy().tobytes())
        return call(self, rows, samplings, histories, positions)

    monkeypatch.setattr(Sampler, "__call__", record)
    return seen


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2))])
@pytest.mark.slow
async def test_batch_mates_chunks_prefixes_preemptions_and_crashes_change_no_bit(qwen, logits, seed):
    choose, prompts = random.Random(seed), ["audio", "text", "text", *(f"{n} " + "why? " * 5 * n for n in range(4))]
    requests = [
        endless(prompt, choose.randint(20, 40), choose.randint(20, 36), lambda *args, n=n: seeded(*args, seed=n))
        for n, prompt in enumerate(prompts)
    ]
    rig = Rig(qwen, stages={pool: {"prefix_caching": False} for pool in ("thinker", "talker")})
    alone = [await rig.one(request) for request in requests]

    def cramped(split):
        chunks = {"max_batch_tokens": choose.choice([7, 13, 50])}
        return chunks | {"kv_cache_tokens": 208, "prefill": chunks if split else None}

    def receive(stream, count):
        return rig.until(lambda: rig.channel.counters[stream] > count)

    rig = Rig(qwen, stages={"thinker": cramped(seed == 1), "talker": cramped(seed == 2)})
    calls = list(map(rig.begin, requests))
    for pool, stream in ("thinker", "received_answer"), ("talker", "received_codes"):
        scheduler, before = rig.runner(pool).scheduler, rig.channel.counters[stream]
        await receive(stream, before + 35)
        # Whether the cramped cache preempts any by itself depends on the order of arrival.
        await rig.until(lambda scheduler=scheduler: any(seq.computed for seq in scheduler.seqs.values()))
        scheduler.preempt(max(scheduler.seqs.values(), key=lambda seq: seq.computed))
        await receive(stream, before + 70)
        rig.crash(pool)
    await rig.until(lambda: all(call.done() for call in calls))
    for call, expected in zip(calls, alone, strict=True):
        assert_same(call.result(), expected)
    assert rig.failovers["thinker"] and rig.failovers["talker"]
    assert not [key for key, versions in logits.items() if len(set(versions)) > 1], "these logits differ"
    assert not [key for key, versions in logits.items() if len(versions) == 1], "these were computed only once"
