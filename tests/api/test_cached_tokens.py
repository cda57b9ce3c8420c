"""Each request's count of the prompt tokens that came from the prefix cache."""

import pytest

from ray_omni.config import parse_config
from ray_omni.kernels.operands import BLOCK_SIZE
from ray_omni.local import open_pipeline
from tests.api.harness import events, serving
from tests.support.rig import Rig
from tests.support.samples import endless

QUESTION = "Tell me about the sea, the sky, the hills and all that lives there."
SPLITS = pytest.mark.parametrize("prefill", [None, {}], ids=["whole", "split"])


@SPLITS
async def test_the_count_is_what_the_thinker_did_not_compute(qwen3, prefill):
    rig = Rig(qwen3, stages={"thinker": {"prefill": prefill}})
    pools = [pool for pool in rig.pools if pool.startswith("thinker")]
    counts = []
    for question in (QUESTION, QUESTION[:40] + " and no more.", QUESTION):
        before = sum(rig.stage(pool).stats()["computed_tokens"] for pool in pools)
        reply = await rig.one(endless(question, 1, 0))
        computed = sum(rig.stage(pool).stats()["computed_tokens"] for pool in pools) - before
        assert reply.cached_tokens == reply.prompt_tokens - computed
        counts.append(reply.cached_tokens)
    assert 0 == counts[0] < counts[1] < counts[2]


@SPLITS
@pytest.mark.parametrize("has_begun", [False, True])
async def test_after_a_failover_it_is_that_of_the_attempt_that_began_the_answer(qwen3, prefill, has_begun):
    rig = Rig(qwen3, stages={"thinker": {"prefill": prefill}})
    request = endless(QUESTION, 60, 0)
    await rig.one(request)
    hit = (await rig.one(request)).cached_tokens
    received = rig.channel.counters["received_answer"]
    call = rig.begin(request)
    if has_begun:
        await rig.until(lambda: rig.channel.counters["received_answer"] > received)
    else:
        rig.held = {"thinker"}
        await rig.until(lambda: rig.workers["thinker"].report()["leases"])
        rig.held = set()
    rig.crash("thinker")
    await rig.until(call.done)
    assert hit and call.result().timings["attempts"] == 2
    # The new replica's cache is empty, but a prefill pool still has its own.
    assert call.result().cached_tokens == (hit if has_begun or prefill is not None else 0)


async def test_its_own_blocks_do_not_count_after_a_preemption(qwen3):
    rig = Rig(qwen3, stages={"thinker": {"max_batch_tokens": BLOCK_SIZE}})
    scheduler = rig.runner("thinker").scheduler
    call = rig.begin(endless(QUESTION, 2, 0))
    await rig.until(lambda: scheduler.computed_tokens >= 2 * BLOCK_SIZE)
    scheduler.preempt(*scheduler.seqs.values())
    await rig.until(call.done)
    assert scheduler.cached_tokens and call.result().cached_tokens == 0


async def test_every_route_reports_it(qwen3):
    async with open_pipeline(parse_config({"model": str(qwen3)})) as service, serving(service) as api:
        asked = {"modalities": ["text"], "max_tokens": 1}
        first = (await api.chat(QUESTION, **asked)).json()["usage"]
        whole = (await api.chat(QUESTION, **asked)).json()["usage"]
        streamed = events(await api.chat(QUESTION, **asked, stream=True, stream_options={"include_usage": True}))
        response = await api.sdk.responses.create(model=api.model, input=QUESTION, max_output_tokens=1)
        async with api.realtime(output_modalities=["text"], max_output_tokens=1) as call:
            await call.type(QUESTION)
            realtime = (await call.answer()).usage.input_token_details
    expected = (first["prompt_tokens"] - 1) // BLOCK_SIZE * BLOCK_SIZE
    assert first["prompt_tokens_details"]["cached_tokens"] == 0 < expected
    assert whole["prompt_tokens_details"] == {"cached_tokens": expected}
    assert streamed[-1]["usage"] == whole
    assert response.usage.input_tokens_details.cached_tokens == expected
    assert realtime.cached_tokens == realtime.cached_tokens_details.text_tokens == expected
