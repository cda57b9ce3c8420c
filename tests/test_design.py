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


def lines_that_match(pattern, *folders):
    return [
        (path, line.strip())
        for path, source in sorted(SOURCES.items())
        for line in source.splitlines()
        if path.startswith(folders) and re.search(pattern, line, re.I)
    ]


def imported_modules(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_the_pipeline_the_cluster_and_the_planner_name_no_stage():
    """But for the three public fields of a `Request`."""
    found = lines_that_match("listener|thinker|talker|vocoder", "pipeline/", "cluster/", "placement/")
    fields = [(path, line.partition(":")[0]) for path, line in found]
    assert fields == [("pipeline/protocol/request.py", field) for field in ("thinker", "talker", "vocoder")]


def test_the_general_layers_name_no_model():
    folders = (
        "pipeline/",
        "parts/",
        "cluster/",
        "placement/",
        "verify/",
        "cli/launch.py",
        "cli/in_process.py",
        "cli/announce.py",
        "api/speech_request.py",
    )
    assert not lines_that_match("qwen|whisper(?!-1)|piper|smollm", *folders)


def test_one_file_has_every_use_of_rays_private_api():
    users = {
        path
        for path, tree in zip(SOURCES, TREES, strict=True)
        if any(re.match(r"ray\.(.+\.)?_", module) for module in imported_modules(tree))
    }
    assert users == {"cluster/ray_internals.py"}


def test_no_import_is_hidden_from_the_check_of_the_layers():
    assert not lines_that_match(r"import_module\(f?.(ray_omni|\.)|TYPE_CHECKING", "")


def test_the_tests_do_not_use_the_benchmarks():
    """The benchmarks use the tests' checkpoints and rigs, and have their own tests in bench/tests."""
    for path in ROOT.glob("tests/**/*.py"):
        assert not re.search(r'"bench\.|(import|from) bench\b', path.read_text()), path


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
        canonicalize_name(Requirement(n).name)
        for n in project["dependencies"] + extras["voice"] + extras["vllm"] + extras["webrtc"]
    }
    modules = [module for tree in TREES for module in imported_modules(tree)]
    # torch installs the Triton that it was built for, where there is one.
    libraries = {module.partition(".")[0] for module in modules} - sys.stdlib_module_names - {"ray_omni", "triton"}
    owners = packages_distributions()
    assert not [name for name in libraries if not declared & set(map(canonicalize_name, owners.get(name, [name])))]
