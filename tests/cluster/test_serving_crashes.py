"""SIGKILL, with one replica of each stage. It shares the application of test_serving.py."""

from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.cluster import wait_until
from tests.support.equality import assert_equal
from tests.support.samples import endless, greedy, seeded
from tests.support.wire import ask

pytestmark = pytest.mark.slow

#: The thinker may not run more than 512 tokens ahead, so every stage works for seconds after sound first comes.
LONG = [endless("turns", 1800, 1400), endless("image", 1800, 1400, seeded)]


@pytest.fixture
def service(deploy, qwen3):
    return deploy(qwen3)


@pytest.fixture(scope="module")
def undisturbed(deploy, qwen3):
    return [ask(deploy(qwen3).url, request) for request in LONG]


@pytest.mark.parametrize("pool", ["thinker", "talker", "vocoder"])
def test_a_killed_stage_comes_back_and_no_client_notices(service, qwen3, undisturbed, pool):
    (replica,), before = service.replicas(pool), service.failovers()
    replies = service.ask_through(lambda: service.kill(replica["pid"]), LONG)
    assert service.failovers() == before + len(LONG) and service.replicas(pool)[0]["pid"] != replica["pid"]
    for request, reply, expected in zip(LONG, replies, undisturbed, strict=True):
        assert_equal(qwen3, request, reply, expected)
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
    replies = service.ask_through(cluster.undeploy, LONG)
    for request, reply, expected in zip(LONG, replies, undisturbed, strict=True):
        assert_equal(qwen3, request, reply, expected)
    wait_until(lambda: not any(map(psutil.pid_exists, pids)), 30)
