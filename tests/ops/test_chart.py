"""What the chart renders, read by Serve's schema, Ray's autoscaler and the application's own checks."""

import json
import re

import pytest
import ray
import yaml
from ray.serve.schema import ServeDeploySchema

from ray_omni.config import parse_config
from ray_omni.placement.nodes import Demand, Node
from ray_omni.placement.search import place
from ray_omni.proxy import PROXY_ENVIRONMENT
from tests.ops.helm import CHART, EVERYTHING, PRESETS, ROOT, Refused, Release, run, tool

pytestmark = pytest.mark.extended

QWEN = ["thinker", "talker", "vocoder"]


@pytest.fixture
def placements(stand_in):
    def of(release):
        pools = {name: pool.settings for name, pool in stand_in(release.args).pools.items()}
        return {"ingress": parse_config(release.args).ingress} | pools

    return of


def assert_fits(release, pools):
    """At the bottom of every range, and at the top."""
    for end in ("min", "max"):
        offers = [kind["resources"] for kind in release.node_types().values() for _ in range(kind[f"{end}_workers"])]
        nodes = [Node("", own, dict.fromkeys(map(str, range(own["GPU"])), 1)) for own in offers]
        counts = {name: p.replicas.model_copy(update={"min": getattr(p.replicas, end)}) for name, p in pools.items()}
        scaled = {name: p.model_copy(update={"replicas": counts[name]}) for name, p in pools.items()}
        place([Demand(name, name, p, getattr(p, "gpus", 0)) for name, p in scaled.items()], nodes)


@pytest.mark.parametrize("preset", PRESETS)
def test_lint(preset):
    run(tool("helm"), "lint", "--strict", CHART, "-f", CHART / "values" / f"{preset}.yaml")


@pytest.mark.parametrize(
    ("preset", "groups", "gpus"),
    [
        ("cpu", 5, [0, 0]),
        ("one-gpu", 2, [1, 1]),
        ("gpu-per-stage", 4, [3, 8]),
        ("prefill-decode", 6, [5, 13]),
        ("qwen3-tts", 2, [1, 1]),
        ("voice-agent", 2, [1, 1]),
        ("parakeet-kokoro", 2, [1, 1]),
    ],
)
def test_every_replica_has_one_group_to_land_on(placements, preset, groups, gpus):
    release = Release(preset)
    ServeDeploySchema.model_validate(release.serve_config)
    pools = placements(release)
    types = release.node_types()
    assert len(types) == groups
    assert_fits(release, pools)
    for name, pool in pools.items():
        (group,) = [group for group, kind in types.items() if pool.resources.keys() <= kind["resources"].keys()]
        assert name == "ingress" or (pool.gpus is not None and 1 <= pool.threads <= types[group]["resources"]["CPU"])
    limits = {name: release.container(name)["resources"]["limits"].get("nvidia.com/gpu", 0) for name in types}
    assert limits == {name: kind["resources"]["GPU"] for name, kind in types.items()}
    assert [sum(limits[name] * types[name][end] for name in types) for end in ("min_workers", "max_workers")] == gpus


@pytest.mark.parametrize("path", sorted((ROOT / "deployments").glob("*.yaml")), ids=lambda path: path.stem)
def test_the_args_of_a_serve_file_pass_through(placements, path):
    args = yaml.safe_load(path.read_text())["applications"][0]["args"]
    stages = ["talker", "vocoder"] if "tts" in path.name else QWEN if "qwen" in path.name else ["listener", *QWEN]
    release = Release(None, args=args, stages=stages)
    assert_fits(release, placements(release))

    def holds(whole, part):
        return all(holds(whole[key], part[key]) for key in part) if isinstance(part, dict) else whole == part

    assert holds(release.args, args)


@pytest.mark.parametrize(
    ("model", "stages"),
    [
        ("openai/whisper-base", ["listener"]),
        ("en_US-john-medium", ["talker", "vocoder"]),
        ("Qwen/Qwen3-TTS-12Hz-0.6B-Base", ["encoder", "talker", "vocoder"]),
    ],
)
def test_a_model_with_other_stages_gets_only_their_groups(placements, model, stages):
    release = Release(None, args={"model": model}, stages=stages)
    assert set(release.groups) == set(placements(release)) == {"ingress", *stages}
    assert_fits(release, placements(release))


def test_a_group_follows_its_pool_and_its_own_values(placements):
    thinker = {"gpus": 2, "accelerator_type": "H100", "resources": {"fast": 0.5}, "threads": 3, "prefill": {}}
    groups = {"thinker": {"gpuType": "big", "pods": {"min": 3}}, **EVERYTHING["groups"]}
    stages = {"thinker": thinker, "talker": {"replicas": 2}, "vocoder": {"replicas": {"max": 5}}}
    release = Release(None, args={"model": "Qwen3", "stages": stages}, groups=groups, groupDefaults={"cpus": 4})
    pools = placements(release)
    assert_fits(release, pools)
    assert {name: (group["minReplicas"], group["maxReplicas"]) for name, group in release.groups.items()} == {
        "ingress": (1, 2),
        "thinker-prefill": (1, 2),
        "thinker": (3, 3),
        "talker": (2, 3),
        "vocoder": (1, 6),
    }
    assert (pools["thinker"].threads, pools["talker"].threads, pools["talker"].gpus) == (3, 4, 0)
    specs = [release.pods[name]["spec"] for name in QWEN]
    assert [spec["nodeSelector"] for spec in specs] == [{"nvidia.com/gpu.product": "big"}, {"zone": "a"}, {}]
    assert [[rule["key"] for rule in spec["tolerations"]] for spec in specs] == [["nvidia.com/gpu"], ["spot"], []]


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"args": {"model": ""}}, "args/model"),
        ({"args": {"stages.talker.gpus": 1}}, "stages.talker.gpus"),
        ({"args": {"stages": {"talker": {"gpus": 0.5}}}}, "groups.thinker"),
        ({"args": {"stages": {"talker": {"cpus": 7}}}}, "groups.thinker.cpus"),
        ({"args": {"stages": {"talker": {"replicas": 2}}}, "groups": {"thinker": {"pods": {"max": 1}}}}, "pods.max"),
        ({"groups": {"speaker": {}}}, "speaker"),
        ({"groups": {"thinker": {"memroy": "1Gi"}}}, "memroy"),
        ({"groups": {"thinker": {"memory": "24 GB"}}}, "memory"),
        ({"groups": {"thinker_prefill": {"cpus": 1}}}, "groups.thinker_prefill"),
        ({"groups": {"vocoder": {"joins": "talker"}}}, "groups.vocoder.joins"),
        ({"groups": {"vocoder": {"cpus": 3}}}, "vocoder"),
        ({"ingress": {"enabled": True, "host": "omni.example.com"}}, "secrets.apiKey"),
        ({"service": {"type": "LoadBalancer"}}, "secrets.apiKey"),
        ({"upgrade": {"strategy": "Rolling"}}, "strategy"),
    ],
)
def test_a_mistake_is_refused_by_name(values, named):
    with pytest.raises(Refused, match=re.escape(named)):
        Release("one-gpu", **values)


@pytest.mark.parametrize(
    ("values", "allowed"),
    [
        ({}, True),
        ({"allowAnonymous": True, "service": {"type": "LoadBalancer"}}, True),
        ({"allowAnonymous": True, "secrets": {"apiKey": {"name": "api"}}}, False),
        ({"args": {"allow_anonymous": False}}, False),
    ],
)
def test_a_release_with_no_key_serves_other_pods(values, allowed):
    assert parse_config(Release("cpu", **values).args).allow_anonymous == allowed


def test_every_pods_proxy_gets_the_middleware():
    release = Release("cpu")
    for name in release.pods:
        variables = {variable["name"]: variable.get("value") for variable in release.container(name)["env"]}
        assert PROXY_ENVIRONMENT.items() <= variables.items()


def test_the_options_reach_the_objects_that_need_them():
    release = Release("gpu-per-stage", **EVERYTHING)
    objects, service = release.objects, release.objects["Service"]
    assert release.cluster["authOptions"] == {"mode": "token", "secretName": "ray"}
    assert release.cluster["gcsFaultToleranceOptions"] == EVERYTHING["faultTolerance"]
    assert [port["port"] for port in service["spec"]["ports"]] == [release.serve_config["http_options"]["port"]]
    (route,) = objects["Ingress"]["spec"]["rules"][0]["http"]["paths"]
    assert route["backend"]["service"]["name"] == service["metadata"]["name"]
    assert (service["spec"]["type"], service["metadata"]["annotations"]) == ("LoadBalancer", {"a": "b"})
    assert release.spec["serveService"]["spec"]["type"] == "ClusterIP"
    rules = [rule for policy in release.all("NetworkPolicy") for rule in policy["ingress"]]
    assert [rule["ports"] for rule in rules if "from" not in rule] == [[{"port": 8000}], [{"port": "serve"}]]
    assert json.loads(objects["ConfigMap"]["data"]["ray-omni.json"])["panels"]
    monitor = objects["PodMonitor"]["spec"]
    for name, pod in release.pods.items():
        container = release.container(name)
        assert {"name": "RAY_SERVE_MAX_PER_REPLICA_RETRY_COUNT", "value": "1000000"} in container["env"]
        secrets = {variable["name"] for variable in container["env"] if "valueFrom" in variable}
        assert secrets == ({"HF_TOKEN", "RAY_OMNI_API_KEY"} if name == "ingress" else {"HF_TOKEN"})
        assert monitor["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
        assert monitor["podMetricsEndpoints"][0]["port"] in [port["name"] for port in container["ports"]]
        memory, models = pod["spec"]["volumes"]
        assert models["persistentVolumeClaim"]["claimName"] == objects["PersistentVolumeClaim"]["metadata"]["name"]
        store = release.groups.get(name, release.cluster["headGroupSpec"])["rayStartParams"]["object-store-memory"]
        assert float(memory["emptyDir"]["sizeLimit"].removesuffix("Gi")) * 2**30 > int(store)


@pytest.mark.parametrize(("strategy", "new_cluster"), [("NewCluster", True), ("None", False)])
def test_new_args_change_the_cluster_only_if_it_can_be_replaced(strategy, new_cluster):
    old, new = (Release("cpu", args={"model": model}, upgrade={"strategy": strategy}) for model in "ab")
    assert (old.cluster != new.cluster) == new_cluster


def test_a_stages_own_args_apply_in_place():
    old, new = (Release("cpu", args={"stages": {"thinker": {"max_batch_tokens": count}}}) for count in (64, 128))
    assert old.cluster == new.cluster and old.args != new.args


@pytest.mark.parametrize(
    ("preset", "values", "rolling"),
    [
        ("cpu", {"args": {"stages": {"talker": {"rolling": False}}}}, {"ingress", "listener", "thinker", "vocoder"}),
        ("gpu-per-stage", {"groups": {"vocoder": {"pods": {"max": 9}}}}, {"ingress", "vocoder"}),
        ("one-gpu", {"groups": {"thinker": {"pods": {"max": 2}}}}, {"ingress"}),
    ],
)
def test_a_pool_rolls_if_its_group_has_room_for_a_spare_pod(placements, preset, values, rolling):
    pools = placements(Release(preset, **values))
    assert {name: pool.rolling for name, pool in pools.items()} == {name: name in rolling for name in pools}


@pytest.mark.parametrize(("groups", "entry"), [({}, "ingress"), ({"ingress": {"joins": "talker"}}, "talker")])
def test_clients_reach_only_the_pods_that_hold_the_ingress(groups, entry):
    release = Release("cpu", groups=groups)
    service = release.objects["Service"]
    assert service["metadata"]["name"] == "omni-serve-svc" != release.spec["serveService"]["metadata"]["name"]
    assert release.selected(service["spec"]["selector"]) == {entry}
    policies = [(release.selected(p["podSelector"]["matchLabels"]), p["ingress"]) for p in release.all("NetworkPolicy")]
    assert [pods for pods, rules in policies if any("from" not in rule for rule in rules)] == [{entry}]
    assert set(release.pods) in [pods for pods, _ in policies]
    paths = {name: release.container(name)["startupProbe"]["httpGet"]["path"] for name in release.pods}
    assert [name for name, path in paths.items() if path == "/health"] == [entry]
    container, ingress = release.container(entry), parse_config(release.args).ingress
    (target,) = (port for port in container["ports"] if port["name"] == service["spec"]["ports"][0]["targetPort"])
    probes = {container[probe]["httpGet"]["port"] for probe in ("startupProbe", "readinessProbe")}
    assert probes == {target["containerPort"]} == {ingress.port} and ingress.host == "0.0.0.0"


@pytest.mark.parametrize(
    ("budgets", "kept"),
    [
        ({}, {"head": 1, "ingress": 1, "listener": 1, "thinker": 1, "talker": 3, "vocoder": 1}),
        ({"protectLastPod": False}, {"talker": 3}),
        ({"enabled": False}, {}),
    ],
)
def test_each_group_has_a_disruption_budget_of_its_own(budgets, kept):
    release = Release("cpu", args={"stages": {"talker": {"replicas": 4}}}, disruptionBudgets=budgets)
    found = [
        (*release.selected(b["selector"]["matchLabels"]), b["minAvailable"]) for b in release.all("PodDisruptionBudget")
    ]
    assert sorted(found) == sorted(kept.items())


@pytest.mark.parametrize("flow", [{}, {"drain_timeout_s": 0}, {"drain_timeout_s": 900.5}])
def test_a_pod_outlasts_rays_drain_which_outlasts_the_configs(flow):
    release = Release("cpu", args={"flow": flow})
    config = parse_config(release.args)
    drain = config.ingress.lame_duck_s + config.flow.drain_timeout_s
    for name, pod in release.pods.items():
        variables = {variable["name"]: variable.get("value") for variable in release.container(name)["env"]}
        rays = int(variables["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"])
        assert drain + 5 < rays < pod["spec"]["terminationGracePeriodSeconds"]


def test_the_image_has_the_charts_ray():
    (in_image,) = re.findall(r"^ARG RAY_VERSION=(.+)$", (CHART / "Dockerfile").read_text(), re.MULTILINE)
    assert in_image == Release("cpu").cluster["rayVersion"] == ray.__version__


def test_a_part_that_is_left_out_gets_no_group(placements):
    stages = {"listener": {"model": None}}
    release = Release(None, args={"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "stages": stages})
    assert set(release.groups) == set(placements(release)) == {"ingress", *QWEN}


def test_a_remote_thinker_gets_no_group_and_only_the_ingress_gets_its_key(placements):
    args = {"model": "large-model", "stages": {"thinker": {"base_url": "http://127.0.0.1:9/v1"}, "listener": {}}}
    release = Release(None, args=args, secrets={"thinkerKey": {"name": "llm"}})
    assert set(release.groups) == set(placements(release)) == {"ingress", "listener", "talker", "vocoder"}
    variables = {pod: [variable["name"] for variable in release.container(pod)["env"]] for pod in release.pods}
    assert [pod for pod in variables if "RAY_OMNI_THINKER_API_KEY" in variables[pod]] == ["ingress"]
