"""The thinker on vLLM inside a Serve replica: split from its prefill, and through a crash."""

import asyncio

import psutil
import pytest

from ray_omni import AudioDelta
from ray_omni.local import open_pipeline
from ray_omni.pipeline.protocol.events import collect
from tests.support.cluster import wait_until
from tests.support.equality import assert_equal
from tests.support.samples import greedy
from tests.support.vllm_cpu_engines import running, thinker

pytestmark = [pytest.mark.slow, pytest.mark.extended]


async def on_torch(model, request):
    async with open_pipeline(str(model)) as pipeline:
        return await pipeline.generate(request)


@pytest.fixture
def service(cluster, qwen25):
    prefill = {"gpus": 0, "threads": 1, "kv_cache_tokens": 512}
    yield cluster.deploy(qwen25, stages={"thinker": thinker(gpus=0, prefill=prefill)})
    cluster.undeploy()


def test_a_split_thinker_computes_one_prompt_token_to_decode_and_survives_a_kill(service, qwen25):
    short, long = greedy("turns"), greedy("turns", tokens=120, frames=150, ignore_eos=True)
    reply = service.client.generate(short)
    assert_equal(qwen25, short, reply, asyncio.run(on_torch(qwen25, short)))
    wait_until(service.is_idle)
    assert service.total("thinker_prefill", "computed_tokens") == reply.prompt_tokens
    # One for the prompt, and one for each answer token's hidden state.
    assert 0 < service.total("thinker", "computed_tokens") <= 1 + reply.completion_tokens

    pid = service.replicas("thinker")[0]["pid"]
    (vllm,) = [child for child in psutil.Process(pid).children() if "engines.vllm" in " ".join(child.cmdline())]

    async def interrupted():
        killed = False
        async for event in service.client.stream_async(long):
            if isinstance(event, AudioDelta) and not killed:
                service.kill(pid)
                killed = True
            yield event

    reply = asyncio.run(collect(interrupted()))

    assert_equal(qwen25, long, reply, asyncio.run(on_torch(qwen25, long)))
    wait_until(lambda: not running(vllm))
    wait_until(service.is_healthy)
    assert service.replicas("thinker")[0]["pid"] != pid
    assert service.total("thinker", "computed_tokens"), "it had finished before the kill"
