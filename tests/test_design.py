"""Rules about the source itself. The import layers are in pyproject.toml."""

import ast
import re
import sys
import tomllib
from collections import Counter
from importlib.metadata import packages_distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
SOURCES = {path.relative_to(ROOT / "ray_omni").as_posix(): path.read_text() for path in ROOT.glob("ray_omni/**/*.py")}
TREES = list(map(ast.parse, SOURCES.values()))


def test_the_pipeline_and_the_cluster_name_no_stage():
    """But for the three public fields of a `Request`."""
    naming = [
        (path, line.split(":")[0].strip())
        for path, source in sorted(SOURCES.items())
        for line in source.splitlines()
        if path.startswith(("pipeline/", "cluster/")) and re.search("listener|thinker|talker|vocoder", line, re.I)
    ]
    assert naming == [("pipeline/protocol/request.py", field) for field in ("thinker", "talker", "vocoder")]


def test_no_two_types_share_a_name():
    statements = [statement for tree in TREES for statement in tree.body]
    names = [node.name for node in statements if isinstance(node, ast.ClassDef)]
    aliases = [ast.unparse(node.targets[0]) for node in statements if isinstance(node, ast.Assign)]
    names += [name for name in aliases if re.fullmatch(r"_?[A-Z][a-z]\w+", name)]
    assert len(names) > 150 and not [name for name, count in Counter(n.lstrip("_") for n in names).items() if count > 1]


def test_nothing_is_keyed_by_a_hash_that_differs_between_processes():
    """The tests' replicas are forks of one process, so they would agree on it."""
    calls = [node.func for tree in TREES for node in ast.walk(tree) if isinstance(node, ast.Call)]
    assert "hash" not in {call.id for call in calls if isinstance(call, ast.Name)}


def test_every_library_that_is_imported_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    declared = {
        canonicalize_name(Requirement(n).name) for n in project["dependencies"] + extras["voice"] + extras["vllm"]
    }
    nodes = [node for tree in TREES for node in ast.walk(tree)]
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    # torch installs the Triton that it was built for, where there is one.
    libraries = {module.partition(".")[0] for module in modules} - sys.stdlib_module_names - {"ray_omni", "triton"}
    owners = packages_distributions()
    assert not [name for name in libraries if not declared & set(map(canonicalize_name, owners.get(name, [name])))]
