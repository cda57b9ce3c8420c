import os
import sys

import pytest

from ray_omni.environment import stay_local

stay_local()
# A reference pickled inside a message would never be freed. This makes Ray refuse to pickle one.
os.environ["RAY_allow_out_of_band_object_ref_serialization"] = "0"  # noqa: SIM112


@pytest.fixture(scope="session", autouse=True)
def _one_thread():
    """Tiny tensors gain nothing from more, and stages that spin for the same cores lose much."""
    import torch

    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def qwen3(tmp_path_factory):
    from tests.support.checkpoints import write_qwen3

    return write_qwen3(tmp_path_factory.mktemp("qwen3"))


@pytest.fixture(scope="session")
def qwen25(tmp_path_factory):
    from tests.support.checkpoints import write_qwen25

    return write_qwen25(tmp_path_factory.mktemp("qwen25"))


@pytest.fixture(scope="session", params=["qwen3", "qwen25"])
def qwen(request):
    """Each tiny checkpoint in turn."""
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def cluster():
    from tests.support.cluster import SharedCluster

    shared = SharedCluster()
    yield shared
    shared.close()


@pytest.fixture(scope="session")
def deploy(cluster):
    """`deploy(model, **args)` runs the application on the shared cluster, in place of any other."""
    return cluster.deploy


def pytest_terminal_summary(terminalreporter):
    if equality := sys.modules.get("tests.support.equality"):
        terminalreporter.write_line(f"Outputs that differed after a near-tie: {len(equality.near_ties)}")
