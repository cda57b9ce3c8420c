"""The chart's Serve config on a real Ray cluster that has a node for each worker group."""

import httpx
import pytest
from ray import serve
from ray.serve.context import _get_global_client
from ray.serve.schema import ServeDeploySchema

from ray_omni.cluster.launcher import APP_NAME
from tests.ops.helm import Release
from tests.support.cluster import Service, wait_until
from tests.support.equality import assert_equal, assert_matches_reference
from tests.support.hanging import HANGING
from tests.support.ports import free_port
from tests.support.samples import endless, greedy
from tests.support.wire import ask

pytestmark = [pytest.mark.slow, pytest.mark.extended]

INGRESS_PORT = free_port()


def is_running():
    application = serve.status().applications[APP_NAME]
    assert application.status != "DEPLOY_FAILED", application.message
    return application.status == "RUNNING"


def running_replicas():
    deployments = _get_global_client().get_serve_details()["applications"][APP_NAME]["deployments"]
    return {
        name: [(replica["pid"], replica["node_id"]) for replica in own["replicas"] if replica["state"] == "RUNNING"]
        for name, own in deployments.items()
    }


def on_loopback(release):
    """The release's Serve config, with an ingress that listens only on this machine and stops at once."""
    config = ServeDeploySchema.model_validate(release.serve_config)
    config.applications[0].args["ingress"] |= {"host": "127.0.0.1", "port": INGRESS_PORT, "lame_duck_s": 0}
    return config


def roll_the_vocoder(release):
    """As `helm upgrade` does, with a change to its args alone."""
    before = running_replicas()
    _get_global_client().deploy_apps(on_loopback(release))

    def has_rolled():
        now = running_replicas()
        # Serve lists no deployment while it builds the application.
        assert all(now.values()), "a stage had no replica"
        return now and before["vocoder"][0] not in now["vocoder"] and is_running()

    wait_until(has_rolled)
    assert {name for name, replicas in running_replicas().items() if replicas != before[name]} == {"vocoder"}


def test_the_split_lands_on_its_groups_answers_rolls_and_outlives_a_node(cluster, qwen3, monkeypatch):
    # The GPUs exist in name only, and the reference is in float32.
    args = {"model": str(qwen3), "dtype": "float32", "stages": {"thinker": {"engine": "torch"}}, **HANGING}
    groups = {pool: {"cpus": 1} for pool in ("ingress", "thinker_prefill", "thinker", "talker_prefill", "talker")}
    groups["vocoder"] = {"pods": {"max": 9}}
    values = {"groups": groups, "groupDefaults": {"cpus": 1}, "podMonitor": {"enabled": True}}
    release = Release("prefill-decode", args=args, **values)
    container = release.container("talker")
    for variable in container["env"]:
        if variable["name"].startswith("RAY_"):
            monkeypatch.setenv(variable["name"], variable["value"])
    cluster.undeploy()
    nodes = {}
    ports = {
        name: {"dashboard_agent_listen_port": free_port(), "metrics_export_port": free_port()}
        for name in release.groups
    }

    def add_pod(group, **options):
        offers = {key: amount for key, amount in release.node_types()[group]["resources"].items() if key != "memory"}
        return cluster.add_worker(num_cpus=offers.pop("CPU"), num_gpus=offers.pop("GPU"), resources=offers, **options)

    try:
        for name in release.groups:
            nodes[name] = add_pod(name, **ports[name])
        # What Serve's REST API does with KubeRay's request. The proxy is already listening, and stays on loopback.
        controller = _get_global_client()
        controller.deploy_apps(on_loopback(release))
        wait_until(is_running, 400)

        deployments = controller.get_serve_details()["applications"][APP_NAME]["deployments"]
        assert {name: [replica["node_id"] for replica in own["replicas"]] for name, own in deployments.items()} == {
            name.replace("-", "_"): [node.node_id] for name, node in nodes.items()
        }
        service, request = Service(f"http://127.0.0.1:{INGRESS_PORT}"), greedy("image")
        assert_matches_reference(qwen3, request, ask(service.url, request))
        assert all(service.total(pool, "steps") for pool in deployments if pool != "ingress")

        # Neither the probes nor Prometheus carry a token.
        agent_port, metrics_port = ports["talker"].values()
        wait_until(
            lambda: 'stage="talker"' in httpx.get(f"http://127.0.0.1:{metrics_port}/metrics").raise_for_status().text
        )
        for probe, port in [("liveness", agent_port), ("readiness", cluster.port)]:
            httpx.get(f"http://127.0.0.1:{port}{container[probe + 'Probe']['httpGet']['path']}").raise_for_status()
        for probe in "startupProbe", "readinessProbe":
            service.http.get(release.container("ingress")[probe]["httpGet"]["path"]).raise_for_status()

        nodes["spare"] = add_pod("vocoder")
        args["stages"]["vocoder"] = {"max_requests": 7}
        roll_the_vocoder(Release("prefill-decode", args=args, **values))
        assert running_replicas()["vocoder"][0][1] == nodes["spare"].node_id

        # The node that it left stands in for the pod that would replace the lost one.
        request = endless("turns", 40, 60)
        with service.sounding(running_replicas()["vocoder"][0][0], request) as reply:
            cluster.remove_workers(nodes.pop("spare"))
        assert service.failovers() == 1
        assert_equal(qwen3, request, reply.result(), ask(service.url, request))
    finally:
        cluster.undeploy()
        cluster.remove_workers(*nodes.values())
