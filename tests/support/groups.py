"""Tests that share something costly form a group. Under xdist, one process runs a group's tests one after another."""

from collections import defaultdict
from contextlib import ExitStack

import pytest

#: These start first, so that no process is left working alone at the end.
_LONGEST = (
    "cluster",
    "launcher",
    "vllm",
    "tests.test_gpu_commands",
    "tests.test_gpu_check",
    "models.test_parity",
)
#: What each group's fixtures have started. It is closed after the group's last test, since idle servers take CPU too.
shared_by = defaultdict(ExitStack)


def _group(item):
    if "cluster" in item.fixturenames or item.get_closest_marker("ray"):
        return "cluster"
    if "launcher" in item.fixturenames:
        return "launcher"
    return "vllm" if item.path.parent.name == "vllm" else f"{item.path.parent.name}.{item.path.stem}"


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.xdist_group(_group(item)))
    result = yield
    ranks = {name: rank for rank, name in enumerate(_LONGEST)}
    # test_launcher.py ends by stopping the server that its group shares.
    items.sort(key=lambda item: (ranks.get(_group(item), len(ranks)), item.path.name == "test_launcher.py"))
    return result


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item, nextitem):
    try:
        return (yield)
    finally:
        if nextitem is None or _group(nextitem) != _group(item):
            shared_by[_group(item)].close()


def pytest_sessionfinish():
    """An interrupted run ends in the middle of a group."""
    for started in shared_by.values():
        started.close()
