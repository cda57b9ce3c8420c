"""Split stages, several replicas and several nodes. Each class deploys once."""

import asyncio
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial

import httpx
import openai
import pytest
import ray

from ray_omni import AudioDelta, Message, Started
from ray_omni.app import build
from ray_omni.cluster import transport
from ray_omni.cluster.ray_internals import replica_names
from ray_omni.common.errors import ConfigError
from tests.support.cluster import stored_objects, wait_until
from tests.support.equality import assert_equal, assert_matches_reference
from tests.support.hanging import HANGING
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


@pytest.mark.extended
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
        reply = service.call_through_a_kill("thinker_prefill", partial(ask, service.url, greedy("turns")), "thinker_kv")
        assert_as_in_process(qwen25, [greedy("turns")], [reply])

    def test_a_killed_vocoder(self, service, qwen25):
        request, before = endless("audio", 30, 150, seeded), service.failovers()
        pid = service.replicas("vocoder")[0]["pid"]
        with service.sounding(pid, request) as reply:
            service.kill(pid)
        assert_as_in_process(qwen25, [request], [reply.result()])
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
        reply = service.call_through_a_kill("talker_prefill", partial(ask, service.url, greedy("turns")), "talker_kv")
        assert_as_in_process(qwen3, [greedy("turns")], [reply])

    @pytest.mark.parametrize("what", ["step", "process"])
    def test_a_stage_that_hangs_is_replaced(self, service, qwen3, what):
        request, pid = endless("text", 20, 60), service.replicas("vocoder")[0]["pid"]
        with service.sounding(pid, request) as reply:
            if what == "process":
                os.kill(pid, signal.SIGSTOP)
            assert_as_in_process(qwen3, [request], [reply.result()])
        assert pid not in [replica["pid"] for replica in service.replicas("vocoder")]

    def test_a_stream_that_outlasts_the_drain_ends_with_an_error_event(self, service, cluster):
        with service.sounding(service.replicas("vocoder")[0]["pid"], endless("text", 20, 60)) as reply:
            cluster.undeploy()
        with pytest.raises(openai.APIError, match="shutting down"):
            reply.result()


def replicas_on_worker(service, cluster):
    replicas = [replica for stage in service.status()["stages"].values() for replica in stage["replicas"]]
    return [replica for replica in replicas if replica["node"] == cluster.worker.node_id]


@contextmanager
def sounding_on_worker(service, cluster, request):
    """Catch a request midway on the worker's vocoder. A vocoder takes one request, so the head's is kept busy first."""

    def vocoder():
        return next(own for own in service.replicas("vocoder") if own["node"] == cluster.worker.node_id)

    def hold_a_vocoder():
        stream = service.client.stream(endless())
        assert isinstance(next(stream), Started)
        return stream

    wait_until(service.is_idle)
    on_head = hold_a_vocoder()
    if vocoder()["leases"]:
        on_worker, on_head = on_head, hold_a_vocoder()
        on_worker.close()
        wait_until(lambda: not vocoder()["leases"])
    with service.sounding(vocoder()["pid"], request) as reply:
        on_head.close()
        yield reply


@pytest.mark.extended
class TestTwoOfEverything:
    @pytest.fixture(scope="class")
    @classmethod
    def service(cls, cluster, qwen3):
        cluster.undeploy()
        cluster.add_worker(num_cpus=2)
        stages = {stage: {"replicas": 2, "max_replicas_per_node": 1} for stage in ("thinker", "talker", "vocoder")}
        stages["vocoder"]["max_requests"] = 1
        yield cluster.deploy(qwen3, stages=stages, ingress={"replicas": 2, "resources": {"near": 1}}, **HANGING)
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
        processes, request = cluster.worker_processes(), endless("text", 20, 60)
        assert {replica["pid"] for replica in on_worker()} < {process.pid for process in processes}

        try:
            with sounding_on_worker(service, cluster, request) as reply:
                for process in processes:
                    process.suspend()
            with ThreadPoolExecutor(6) as threads:
                assert all(reply.audio for reply in threads.map(ask, [service.url] * 6, [greedy()] * 6))
            assert all(node["Alive"] for node in ray.nodes() if node["NodeID"] == cluster.worker.node_id)
        finally:
            for process in processes:
                process.resume()
        assert_as_in_process(qwen3, [request], [reply.result()])
        wait_until(lambda: len(on_worker()) == 3 and service.is_idle(), 30)
        before = sum(replica["steps"] for replica in on_worker())
        wait_until(lambda: ask(service.url, greedy()) and sum(r["steps"] for r in on_worker()) > before, 60)

    def test_a_dead_ingress_frees_its_requests(self, service):
        with httpx.stream(
            "POST", f"{service.url}/v1/chat/completions", json=chat_body(endless()) | {"stream": True}, timeout=60
        ):
            service.busy_pid("vocoder")
            for name in replica_names("omni", "ingress"):
                ray.kill(ray.get_actor(name, "serve"))
        thinkers = replica_names("omni", "thinker") + replica_names("omni", "talker")

        async def leases():
            return sum([(await transport.ask_report(name, 30))["leases"] for name in thinkers])

        wait_until(lambda: asyncio.run(leases()) == 0, 30)
        wait_until(lambda: service.is_healthy() and service.is_idle())

    def test_losing_a_node_changes_nothing(self, service, cluster, qwen3):
        request = endless("turns", 40, 60, seeded)
        with sounding_on_worker(service, cluster, request) as reply:
            cluster.remove_worker()
        assert_as_in_process(qwen3, [request], [reply.result()])
