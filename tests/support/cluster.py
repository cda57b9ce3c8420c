"""A real Ray cluster on this machine, to which a test may add nodes, and applications on it."""

import os
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import httpx
import psutil
import ray
from ray import serve
from ray._private.internal_api import memory_summary
from ray._private.state import actors
from ray.cluster_utils import Cluster
from ray.serve.context import _get_global_client

from ray_omni.app import build
from ray_omni.client import Client
from ray_omni.cluster.devices import PRETEND_VARIABLE
from ray_omni.cluster.launcher import APP_NAME, start_cluster
from ray_omni.proxy import PROXY_ENVIRONMENT
from tests.support.forks import forking
from tests.support.hanging import hanging
from tests.support.ports import free_port
from tests.support.startup import fork_server
from tests.support.wire import ask

ROOT = Path(__file__).parents[2]
#: The GPUs exist in name only, which is enough to test placement.
HEAD = {"num_cpus": 2, "num_gpus": 0, "resources": {"near": 100}}
WORKER = {"num_cpus": 2, "num_gpus": 3, "resources": {"far": 100, "accelerator_type:T4": 1}}


def wait_until(condition, seconds=240):
    """The limit only ends a test that has failed. It measures nothing."""
    deadline, pause = time.monotonic() + seconds, 0.02
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        # Asking costs CPU that a starting replica needs.
        time.sleep(pause := min(1.3 * pause, 1))
    return result


def stored_objects():
    """The ids of the large objects that anyone still holds, but Serve's controller: it keeps one for each start."""
    controller = ray.get(_get_global_client()._controller.get_pid.remote())
    table = memory_summary(stats_only=False, line_wrap=False)
    rows = [line.split("|") for line in table.splitlines() if re.search(r"\d{6,}\.0 B", line) and " | " in line]
    return {row[-1].strip() for row in rows if int(row[1]) != controller}


class Service:
    def __init__(self, url):
        self.url = url
        self.client = Client(APP_NAME)
        self.handle = serve.get_app_handle(APP_NAME)
        self.http = httpx.Client(base_url=url, timeout=180)

    def status(self):
        return self.http.get("/v1/status").json()

    def replicas(self, pool):
        return self.status()["stages"][pool]["replicas"]

    def total(self, pool, counter):
        return sum(replica.get(counter, 0) for replica in self.replicas(pool))

    def busy_pid(self, pool):
        return wait_until(lambda: [replica["pid"] for replica in self.replicas(pool) if replica["leases"]])[0]

    def kill(self, pid):
        os.kill(pid, signal.SIGKILL)

    def failovers(self):
        return sum(self.status()["ingress"]["failovers"].values())

    @contextmanager
    def caught_midway(self, pid, call, stream, items):
        """Start `call`, and hang the replica before it sends more than `items` of a stream. It gives the call's future.

        The replica goes on when the block ends. The deployment needs the hanging connector.
        """
        with ThreadPoolExecutor(1) as thread, hanging(pid, stream, items) as has_hung:
            future = thread.submit(call)
            wait_until(lambda: has_hung() or future.done())
            assert not future.done(), f"The call ended before the replica hung, with {future.result()!r}."
            yield future

    @contextmanager
    def sounding(self, pid, request, stream="audio", items=24_000):
        """As `caught_midway`, for a request over HTTP. The block starts once its client has heard some sound."""
        heard = threading.Event()
        call = partial(ask, self.url, request, on_chunk=lambda chunk: chunk.modality == "audio" and heard.set())
        with self.caught_midway(pid, call, stream, items) as future:
            assert heard.wait(120)
            yield future

    def call_through_a_kill(self, pool, call, stream, items=0):
        """Kill the pool's one replica before it sends more than `items` of a stream, and return the call's result."""
        (victim,) = self.replicas(pool)
        failovers = self.failovers()
        with self.caught_midway(victim["pid"], call, stream, items) as future:
            self.kill(victim["pid"])
        assert self.failovers() == failovers + 1
        return future.result()

    def is_idle(self):
        status = self.status()
        replicas = [replica for stage in status["stages"].values() for replica in stage["replicas"]]
        held = [replica[key] for replica in replicas for key in ("leases", "in_flight", "kv_blocks_used")]
        return not status["ingress"]["in_flight"] and not any(held)

    def is_healthy(self):
        deployments = serve.status().applications[APP_NAME].deployments.values()
        settled = all(set(d.replica_states) == {"RUNNING"} and d.status == "HEALTHY" for d in deployments)
        return settled and self.http.get("/health").status_code == 200


class SharedCluster:
    def __init__(self):
        # Workers import test connectors and the like from here.
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        self._forks = ExitStack()
        self._environment = dict(PROXY_ENVIRONMENT)
        for kind in fork_server.RAY, fork_server.VLLM:
            self._environment |= self._forks.enter_context(forking(kind))
        # By default Ray takes half a minute to give a node up.
        patience = {"health_check_period_ms": 1000, "health_check_initial_delay_ms": 0}
        self.port, self.metrics_port = free_port(), free_port()
        head = HEAD | {"_system_config": patience, "include_dashboard": False, "metrics_export_port": self.metrics_port}
        with mock.patch.dict(os.environ, self._environment):
            self.nodes = Cluster(initialize_head=True, head_node_args=head | {"object_store_memory": 1 << 29})
        start_cluster(address=self.nodes.address, proxy_port=self.port)
        self._args = self._service = self.worker = None

    def add_worker(self, cards=None, **options):
        options = options or WORKER
        sizes = ",".join(map(str, cards or [15] * options.get("num_gpus", 0)))
        with mock.patch.dict(os.environ, {PRETEND_VARIABLE: sizes}, **self._environment):
            self.worker = self.nodes.add_node(**options, object_store_memory=1 << 28)
        return self.worker

    def worker_processes(self):
        (started,) = self.worker.all_processes["raylet"]
        raylet = psutil.Process(started.process.pid)
        alive = actors(actor_state_name="ALIVE").values()
        forks = [psutil.Process(actor["Pid"]) for actor in alive if actor["Address"]["NodeID"] == self.worker.node_id]
        return [raylet, *raylet.children(recursive=True), *forks]

    def remove_worker(self):
        self.remove_workers(self.worker)

    def remove_workers(self, *nodes):
        """Kill these nodes, and wait the seconds that Ray takes to give them up."""
        ids = {node.node_id for node in nodes}
        for node in nodes:
            self.nodes.remove_node(node, allow_graceful=False)
        wait_until(lambda: not any(known["Alive"] for known in ray.nodes() if known["NodeID"] in ids))
        if self.worker in nodes:
            self.worker = None

    def deploy(self, model, **args) -> Service:
        """Keeps the running application if it is the same, since starting one takes many seconds."""
        args = {"model": str(model), **args}
        if args != self._args:
            self.undeploy()
            serve.run(build(args), name=APP_NAME)
            self._args, self._service = args, Service(f"http://127.0.0.1:{self.port}")
        wait_until(self._service.is_healthy)
        return self._service

    def undeploy(self):
        self._args = None
        serve.delete(APP_NAME)

    def close(self):
        serve.shutdown()
        ray.shutdown()
        self.nodes.shutdown()
        self._forks.close()
