"""SIGKILL, with one replica of each stage. It shares the application of test_serving.py."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from ray_omni.cluster import transport
from ray_omni.cluster.launcher import APP_NAME
from ray_omni.cluster.ray_internals import replica_names
from tests.support.cluster import wait_until
from tests.support.equality import assert_equal
from tests.support.hanging import HANGING
from tests.support.samples import endless, greedy, seeded
from tests.support.wire import ask

pytestmark = pytest.mark.slow

REQUEST = endless("turns", 40, 60, seeded)


@pytest.fixture
def service(deploy, qwen3):
    return deploy(qwen3, **HANGING)


@pytest.fixture(scope="module")
def undisturbed(deploy, qwen3):
    return ask(deploy(qwen3, **HANGING).url, REQUEST)


@pytest.mark.parametrize(
    ("pool", "stream", "items"), [("thinker", "words", 20), ("talker", "codes", 30), ("vocoder", "audio", 24_000)]
)
def test_a_killed_stage_comes_back_and_no_client_notices(service, qwen3, undisturbed, pool, stream, items):
    (replica,), before = service.replicas(pool), service.failovers()
    with service.sounding(replica["pid"], REQUEST, stream, items) as reply:
        service.kill(replica["pid"])
    assert service.failovers() == before + 1 and service.replicas(pool)[0]["pid"] != replica["pid"]
    assert_equal(qwen3, REQUEST, reply.result(), undisturbed)
    wait_until(service.is_idle, 30)


def test_text_works_while_the_talker_is_down(service):
    service.kill(service.replicas("talker")[0]["pid"])
    with ThreadPoolExecutor(1) as pool:
        speech = pool.submit(ask, service.url, greedy())
        assert ask(service.url, greedy(frames=0)).token_ids
        health = service.http.get("/health")
        assert health.status_code == 503 and "talker" in health.text and "thinker" not in health.text
        assert speech.result().audio


def test_a_redeploy_drains_and_leaves_no_process(service, cluster, qwen3, undisturbed):
    pids = [replica["pid"] for stage in service.status()["stages"].values() for replica in stage["replicas"]]
    (vocoder,) = replica_names(APP_NAME, "vocoder")
    with ThreadPoolExecutor(1) as thread, service.sounding(pids[-1], REQUEST) as reply:
        thread.submit(cluster.undeploy)
        wait_until(lambda: asyncio.run(transport.is_stopping(vocoder)))
    assert_equal(qwen3, REQUEST, reply.result(), undisturbed)
    wait_until(lambda: not any(map(psutil.pid_exists, pids)), 30)
