"""Split stages, several replicas and several nodes. Each class deploys once."""

import asyncio
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import httpx
import openai
import pytest
import ray

from ray_omni import AudioDelta, Message
from ray_omni.app import build
from ray_omni.cluster import transport
from ray_omni.pipeline.errors import ConfigError
from tests.support import hanging
from tests.support.cluster import stored_objects, wait_until
from tests.support.equality import assert_equal, assert_matches_reference
from tests.support.rig import Rig
from tests.support.samples import endless, greedy, seeded
from tests.support.wire import ask, chat_body

pytestmark = pytest.mark.slow


def in_process(folder, *requests):
    async def run():
        return await Rig(folder).run(*requests)

    return asyncio.run(run())


def assert_as_in_process(folder, requests, replies):
    for request, reply, expected in zip(requests, replies, in_process(folder, *requests), strict=True):
        assert_equal(folder, request, reply, expected)


def kill_while_it_holds_a_request(service, pool, request):
    """A prefill is over in a moment, so it is made to hang as it sends."""
    (victim,) = service.replicas(pool)
    before = service.failovers()
    hanging.trigger(victim["pid"]).touch()
    with ThreadPoolExecutor(1) as threads:
        reply = threads.submit(ask, service.url, request)
        wait_until(lambda: not hanging.trigger(victim["pid"]).exists())
        service.kill(victim["pid"])
        reply = reply.result()
    assert service.failovers() == before + 1
    return reply


HANGING = {"connector": "tests.support.hanging:HangingConnector"}


class TestThinkerSplitAcrossTwoNodes:
    @pytest.fixture(scope="class")
    @classmethod
    def two_nodes(cls, cluster):
        cluster.undeploy()
        cluster.add_worker()
        yield
        cluster.undeploy()
        cluster.remove_worker()

    @pytest.fixture
    def service(self, two_nodes, deploy, qwen25):
        thinker = {"engine": "torch", "gpus": 1, "prefill": {"gpus": 0, "resources": {"near": 1}}}
        stages = {"thinker": thinker, "talker": {"gpus": 1, "accelerator_type": "T4"}, "vocoder": {"gpus": 0.5}}
        return deploy(qwen25, stages=stages, ingress={"resources": {"near": 1}}, **HANGING)

    def test_each_stage_sees_only_its_own_gpu(self, service):
        prefill, *others = (stage["replicas"][0] for stage in service.status()["stages"].values())
        assert sorted(replica["visible_devices"] for replica in others) == ["0", "1", "2"]
        assert prefill["gpu_ids"] == [] and prefill["node"] not in {replica["node"] for replica in others}

    @pytest.mark.parametrize("prompt", ["text", "audio", "image", "turns"])
    def test_qwen25_matches_transformers(self, service, qwen25, prompt):
        request, before = endless(prompt, 8, 40), service.total("thinker", "computed_tokens")
        assert_matches_reference(qwen25, request, ask(service.url, request))
        assert service.total("thinker", "computed_tokens") - before == 1 + 8

    def test_tensors_cross_nodes_through_the_store_and_are_freed(self, service, qwen25):
        before, request = stored_objects(), greedy("video_with_sound")
        assert_as_in_process(qwen25, [request], [service.client.generate(request)])
        with closing(service.client.stream(endless("video_with_sound"))) as aborted:
            assert any(isinstance(event, AudioDelta) for event in aborted)
        status = service.status()
        assert status["stages"]["thinker_prefill"]["replicas"][0]["link"]["stored_bytes"] > 100_000
        received = {name for name in status["ingress"]["link"] if name.startswith("received_")}
        assert received == {"received_answer", "received_codes", "received_audio"}
        wait_until(lambda: service.is_idle() and stored_objects() <= before, 30)

    def test_a_killed_prefill_pool(self, service, qwen25):
        reply = kill_while_it_holds_a_request(service, "thinker_prefill", greedy("turns"))
        assert_as_in_process(qwen25, [greedy("turns")], [reply])

    def test_a_killed_vocoder(self, service, qwen25):
        requests, before = [endless("audio", 30, 700, seeded)], service.failovers()
        pid = service.replicas("vocoder")[0]["pid"]
        assert_as_in_process(qwen25, requests, service.ask_through(lambda: service.kill(pid), requests))
        assert service.failovers() == before + 1

    def test_a_placement_that_cannot_fit_says_so(self, service, qwen25):
        with pytest.raises(ConfigError, match=r"stages\.talker\.gpus"):
            build({"model": str(qwen25), "stages.talker": {"gpus": 1, "replicas": 4}})


class TestTalkerSplit:
    @pytest.fixture
    def service(self, deploy, qwen3):
        flow = {"max_requests": 4, "step_timeout_s": 9, "drain_timeout_s": 2}
        return deploy(qwen3, stages={"talker": {"prefill": {}, "first_audio": True}}, flow=flow, **HANGING)

    def test_it_gives_the_same_and_decodes_one_prompt_token(self, service, qwen3):
        request = endless("turns", 8, 20)
        assert_as_in_process(qwen3, [request], [ask(service.url, request)])
        assert (service.total("talker", "computed_tokens"), service.total("talker", "first_audio")) == (20, 1)

    def test_at_ten_times_the_limit_each_request_is_right_or_refused(self, service, qwen3):
        request = endless("text", 20, 40)

        def attempt(_):
            try:
                return ask(service.url, request)
            except openai.RateLimitError as refusal:
                assert refusal.response.headers["Retry-After"]

        with ThreadPoolExecutor(40) as threads:
            replies = list(filter(None, threads.map(attempt, range(40))))
        assert 4 <= len(replies) < 40
        assert_as_in_process(qwen3, [request] * len(replies), replies)

    def test_a_killed_prefill_pool(self, service, qwen3):
        reply = kill_while_it_holds_a_request(service, "talker_prefill", greedy("turns"))
        assert_as_in_process(qwen3, [greedy("turns")], [reply])

    @pytest.mark.parametrize(
        "hang",
        [lambda pid: hanging.trigger(pid).touch(), lambda pid: os.kill(pid, signal.SIGSTOP)],
        ids=["step", "process"],
    )
    def test_a_stage_that_hangs_is_replaced(self, service, qwen3, hang):
        requests, pid = [endless("text", 20, 2500)], service.replicas("vocoder")[0]["pid"]
        assert_as_in_process(qwen3, requests, service.ask_through(lambda: hang(pid), requests))
        assert pid not in [replica["pid"] for replica in service.replicas("vocoder")]

    def test_a_stream_that_outlasts_the_drain_ends_with_an_error_event(self, service, cluster):
        with pytest.raises(openai.APIError, match="shutting down"):
            service.ask_through(cluster.undeploy, [endless(tokens=20, frames=30_000)])


def replicas_on_worker(service, cluster):
    replicas = [replica for stage in service.status()["stages"].values() for replica in stage["replicas"]]
    return [replica for replica in replicas if replica["node"] == cluster.worker.node_id]


def ask_through_loss_of_worker(service, cluster, lose, requests):
    """Two ingresses may by chance send every lease to the head. Then nothing is lost, and they are asked again."""
    lost = []

    def lose_if_busy():
        if any(replica["leases"] for replica in replicas_on_worker(service, cluster)):
            lost.append(lose())

    for _ in range(8):
        replies = service.ask_through(lose_if_busy, requests)
        if lost:
            return replies
    pytest.fail("No lease went to the worker.")


class TestTwoOfEverything:
    @pytest.fixture(scope="class")
    @classmethod
    def service(cls, cluster, qwen3):
        cluster.undeploy()
        cluster.add_worker(num_cpus=2)
        stages = {stage: {"replicas": 2, "max_replicas_per_node": 1} for stage in ("thinker", "talker", "vocoder")}
        yield cluster.deploy(qwen3, stages=stages, ingress={"replicas": 2, "resources": {"near": 1}})
        cluster.undeploy()
        if cluster.worker:
            cluster.remove_worker()

    def test_every_replica_gives_the_same(self, service, qwen3):
        requests = [greedy(prompt, 20, 30) for prompt in ("text", "audio", "image", "turns")] * 4
        with ThreadPoolExecutor(16) as threads:
            assert_as_in_process(qwen3, requests, list(threads.map(lambda r: ask(service.url, r), requests)))
        assert all(
            replica.get("steps") for stage in service.status()["stages"].values() for replica in stage["replicas"]
        )

    def test_a_conversation_returns_to_its_prefix(self, service):
        """At once, and through either ingress."""
        before = service.total("thinker", "cached_tokens")
        for n in range(12):
            opening = Message("user", f"{n:x} " + "and so on " * 20)
            service.client.generate(greedy([opening], 1, 0))
            service.client.generate(greedy([opening, Message("assistant", "Yes."), Message("user", "More?")], 1, 0))
        assert service.total("thinker", "cached_tokens") - before == 12 * 208

    def test_a_silent_nodes_streams_move_and_it_serves_again_once_it_answers(self, service, cluster, qwen3):
        on_worker = partial(replicas_on_worker, service, cluster)
        assert len(on_worker()) == 3
        processes, requests = cluster.worker_processes(), [endless("text", 20, 900)] * 2
        assert {replica["pid"] for replica in on_worker()} < {process.pid for process in processes}

        def freeze():
            for process in processes:
                process.suspend()

        try:
            replies = ask_through_loss_of_worker(service, cluster, freeze, requests)
            with ThreadPoolExecutor(6) as threads:
                assert all(reply.audio for reply in threads.map(ask, [service.url] * 6, [greedy()] * 6))
            assert all(node["Alive"] for node in ray.nodes() if node["NodeID"] == cluster.worker.node_id)
        finally:
            for process in processes:
                process.resume()
        assert_as_in_process(qwen3, requests, replies)
        wait_until(lambda: len(on_worker()) == 3 and service.is_idle(), 30)
        before = sum(replica["steps"] for replica in on_worker())
        wait_until(lambda: ask(service.url, greedy()) and sum(r["steps"] for r in on_worker()) > before, 60)

    def test_a_dead_ingress_frees_its_requests(self, service):
        with httpx.stream(
            "POST", f"{service.url}/v1/chat/completions", json=chat_body(endless()) | {"stream": True}, timeout=60
        ):
            service.busy_pid("vocoder")
            for name in transport.addresses("omni", "ingress"):
                ray.kill(ray.get_actor(name, "serve"))
        thinkers = transport.addresses("omni", "thinker") + transport.addresses("omni", "talker")

        async def leases():
            return sum([(await transport.ask_report(name, 30))["leases"] for name in thinkers])

        wait_until(lambda: asyncio.run(leases()) == 0, 30)
        wait_until(lambda: service.is_healthy() and service.is_idle())

    def test_losing_a_node_changes_nothing(self, service, cluster, qwen3):
        requests = [endless(prompt, 1800, 1400, make) for prompt in ("text", "turns") for make in (greedy, seeded)]
        replies = ask_through_loss_of_worker(service, cluster, cluster.remove_worker, requests)
        assert_as_in_process(qwen3, requests, replies)
