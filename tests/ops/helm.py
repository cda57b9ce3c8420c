"""The chart, rendered by the real helm."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
CHART = ROOT / "k8s"
PRESETS = ["cpu", "one-gpu", "gpu-per-stage", "prefill-decode", "qwen3-tts", "voice-agent", "parakeet-kokoro"]
#: Every option that is off by default.
EVERYTHING = {
    "groups": {"talker": {"nodeSelector": {"zone": "a"}, "tolerations": [{"key": "spot", "operator": "Exists"}]}},
    "image": {"pullSecrets": [{"name": "registry"}]},
    "modelCache": {"storageClass": "shared"},
    "secrets": {"hubToken": {"name": "hub"}, "apiKey": {"name": "api"}, "rayToken": {"name": "ray"}},
    "env": [{"name": "HF_HUB_OFFLINE", "value": "1"}],
    "service": {"type": "LoadBalancer", "annotations": {"a": "b"}},
    "ingress": {"enabled": True, "host": "omni.example.com", "className": "nginx", "tlsSecretName": "tls"},
    "podMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
    "dashboard": {"enabled": True},
    "faultTolerance": {
        "redisAddress": "redis:6379",
        "redisPassword": {"valueFrom": {"secretKeyRef": {"name": "redis", "key": "password"}}},
    },
    "upgrade": {"strategy": "NewClusterWithIncrementalUpgrade", "incremental": {"gatewayClassName": "istio"}},
}


class Refused(Exception):
    pass


def need(found, what):
    if not found:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {what}")
    return found


def tool(name):
    return need(shutil.which(name), f"{name} on PATH")


def run(*command, stdin=""):
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=120)
    if done.returncode:
        raise Refused(done.stderr + done.stdout)
    return done.stdout


class Release:
    def __init__(self, preset, **values):
        files = ["-f", CHART / "values" / f"{preset}.yaml"] if preset else []
        text = run(tool("helm"), "template", "omni", CHART, *files, "-f", "-", stdin=json.dumps(values))
        self.items = list(filter(None, yaml.safe_load_all(text)))
        #: The last of each kind.
        self.objects = {item["kind"]: item for item in self.items}
        self.spec = self.objects["RayService"]["spec"]
        self.serve_config = yaml.safe_load(self.spec["serveConfigV2"])
        self.args = self.serve_config["applications"][0]["args"]
        self.cluster = self.spec["rayClusterConfig"]
        self.groups = {group["groupName"]: group for group in self.cluster["workerGroupSpecs"]}
        everyone = {"head": self.cluster["headGroupSpec"], **self.groups}
        self.pods = {name: group["template"] for name, group in everyone.items()}

    def all(self, kind):
        return [item["spec"] for item in self.items if item["kind"] == kind]

    def selected(self, labels):
        return {name for name, pod in self.pods.items() if labels.items() <= pod["metadata"]["labels"].items()}

    def container(self, group):
        return self.pods[group]["spec"]["containers"][0]

    def node_types(self):
        """The worker groups as Ray's own autoscaler reads them."""
        from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr

        cluster = {"metadata": {"name": "omni", "namespace": "default"}, "spec": self.cluster}
        types = _derive_autoscaling_config_from_ray_cr(cluster)["available_node_types"]
        return {name: types[name] for name in self.groups}
