"""The thinker on vLLM inside a Serve replica: one case for each layout, and a crash."""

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

pytestmark = pytest.mark.slow


async def on_torch(model, request):
    async with open_pipeline(str(model)) as pipeline:
        return await pipeline.generate(request)


@pytest.fixture
def deploy_thinker(cluster):
    yield lambda model, **keys: cluster.deploy(model, stages={"thinker": thinker(**keys)})
    cluster.undeploy()


def test_a_reply_is_the_same_even_if_the_thinker_is_killed(deploy_thinker, qwen3):
    service = deploy_thinker(qwen3, gpus=0)
    short, long = greedy("turns"), greedy("turns", tokens=120, frames=150, ignore_eos=True)
    assert_equal(qwen3, short, service.client.generate(short), asyncio.run(on_torch(qwen3, short)))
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

    assert_equal(qwen3, long, reply, asyncio.run(on_torch(qwen3, long)))
    wait_until(lambda: not running(vllm))
    wait_until(service.is_healthy)
    assert service.replicas("thinker")[0]["pid"] != pid
    assert service.total("thinker", "computed_tokens") > reply.prompt_tokens, "it had finished before the kill"


def test_a_split_thinker_computes_one_prompt_token_to_decode(deploy_thinker, qwen25):
    service = deploy_thinker(qwen25, gpus=0, prefill={"gpus": 0, "threads": 1, "kv_cache_tokens": 512})
    request = greedy("turns")
    reply = service.client.generate(request)
    assert_equal(qwen25, request, reply, asyncio.run(on_torch(qwen25, request)))
    wait_until(service.is_idle)
    assert service.total("thinker_prefill", "computed_tokens") == reply.prompt_tokens
    # One for the prompt, and one for each answer token's row.
    assert 0 < service.total("thinker", "computed_tokens") <= 1 + reply.completion_tokens
