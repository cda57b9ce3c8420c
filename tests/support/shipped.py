"""The configs that the project ships, each with the nodes that it says it needs."""

import re

import yaml

from ray_omni.cli.options import serve_args
from ray_omni.engines.footprint import GIB
from ray_omni.placement.nodes import Node
from tests.ops.helm import CHART, ROOT, Release

DEPLOYMENT_FILES = sorted((ROOT / "deployments").glob("*.yaml"))
PRESETS = sorted((CHART / "values").glob("*.yaml"))
#: What torch reports, in GiB, for a group's type or for the size in a file's first comment.
_GPU_TYPES = {"NVIDIA-H100-80GB-HBM3": 79.1, "NVIDIA-L4": 22.0, "24 GB": 22.0, "16 GB": 14.7}


def node(name, *sizes, free=None, **resources):
    cards = {str(n): int(size * GIB) for n, size in enumerate(sizes)}
    return Node(name, {"CPU": 4, "GPU": len(sizes) if free is None else free, **resources}, cards)


def args_and_nodes(path):
    if path in DEPLOYMENT_FILES:
        named = re.search(f"ray-omni plan deployments/{path.name} --gpu-memory (.+)", path.read_text())
        return serve_args([str(path)]), [node("a", *(map(float, named[1].split(",")) if named else ()))]
    release, groups, nodes = Release(path.stem), yaml.safe_load(path.read_text()).get("groups", {}), []
    for name, kind in release.node_types().items():
        cards = kind["resources"]["GPU"]
        kind_named = groups.get(name.replace("-", "_"), {}).get("gpuType")
        size = _GPU_TYPES[kind_named or re.search(r"\d+ GB", path.read_text())[0]] if cards else 0
        nodes += [node(name, *[size] * cards, **kind["resources"]) for _ in range(kind["min_workers"])]
    return release.args, nodes
