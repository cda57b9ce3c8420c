"""The chart's Serve config on a real Ray cluster that has a node for each worker group."""

import httpx
import pytest
from ray import serve
from ray.serve.context import _get_global_client
from ray.serve.schema import ServeDeploySchema

from ray_omni.launcher import APP_NAME
from tests.ops.helm import Release
from tests.support.cluster import Service, free_port, wait_until
from tests.support.equality import assert_matches_reference
from tests.support.samples import greedy
from tests.support.wire import ask

pytestmark = pytest.mark.slow


def is_running():
    application = serve.status().applications[APP_NAME]
    assert application.status != "DEPLOY_FAILED", application.message
    return application.status == "RUNNING"


def test_the_split_lands_on_its_groups_and_answers(cluster, qwen3, monkeypatch):
    # The GPUs exist in name only, and the reference is in float32.
    args = {"model": str(qwen3), "dtype": "float32", "stages": {"thinker": {"engine": "torch"}}}
    groups = {pool: {"cpus": 1} for pool in ("ingress", "thinker_prefill", "thinker", "talker_prefill", "talker")}
    release = Release(
        "prefill-decode", args=args, groups=groups, groupDefaults={"cpus": 1}, podMonitor={"enabled": True}
    )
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
    try:
        for name, kind in release.node_types().items():
            offers = {key: amount for key, amount in kind["resources"].items() if key != "memory"}
            counts = {"num_cpus": offers.pop("CPU"), "num_gpus": offers.pop("GPU")}
            nodes[name] = cluster.add_worker(**counts, resources=offers, **ports[name])
        # What Serve's REST API does with KubeRay's request. The proxy is already listening, and stays on loopback.
        controller = _get_global_client()
        controller.deploy_apps(ServeDeploySchema.model_validate(release.serve_config))
        wait_until(is_running, 400)

        deployments = controller.get_serve_details()["applications"][APP_NAME]["deployments"]
        assert {name: [replica["node_id"] for replica in own["replicas"]] for name, own in deployments.items()} == {
            name.replace("-", "_"): [node.node_id] for name, node in nodes.items()
        }
        service, request = Service(f"http://127.0.0.1:{cluster.port}"), greedy("image")
        assert_matches_reference(qwen3, request, ask(service.url, request))
        assert all(service.total(pool, "steps") for pool in deployments if pool != "ingress")

        # Neither the probes nor Prometheus carry a token.
        agent_port, metrics_port = ports["talker"].values()
        wait_until(
            lambda: 'stage="talker"' in httpx.get(f"http://127.0.0.1:{metrics_port}/metrics").raise_for_status().text
        )
        for probe, port in [("liveness", agent_port), ("readiness", cluster.port)]:
            httpx.get(f"http://127.0.0.1:{port}{container[probe + 'Probe']['httpGet']['path']}").raise_for_status()
    finally:
        cluster.undeploy()
        for node in nodes.values():
            cluster.remove_worker(node)
