import gc
import json
import os
import sys
from contextlib import closing
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest

from ray_omni.environment import stay_local

stay_local()
# A reference pickled inside a message would never be freed. This makes Ray refuse to pickle one.
os.environ["RAY_allow_out_of_band_object_ref_serialization"] = "0"  # noqa: SIM112
# By default Ray's workers yield to every other process, and the tests that run beside them would starve them.
os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112
# At its default of 0.1, an idle cluster's controller takes a twentieth of a core.
os.environ["RAY_SERVE_CONTROL_LOOP_INTERVAL_S"] = "0.25"
# Nothing here reads Ray's task events, or its statistics of each process, and gathering them takes as much again.
os.environ["RAY_task_events_report_interval_ms"] = "0"  # noqa: SIM112
os.environ["REPORTER_UPDATE_INTERVAL_MS"] = "120000"
# Every process that the tests start runs this folder's sitecustomize.py. The engine gives vLLM our `sys.path`.
_STARTUP = str(Path(__file__).parent / "support/startup")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_STARTUP, os.environ.get("PYTHONPATH")]))
sys.path.append(_STARTUP)

pytest_plugins = ["tests.support.groups"]
_near_ties_by_worker = []


def pytest_configure():
    """With no GPU, Triton's kernels run in its interpreter. That is settled at import, for this process alone."""
    import torch

    if find_spec("triton") and not torch.cuda.is_available():
        with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
            import_module("ray_omni.kernels.cuda")
        import_module("tests.support.triton_interpreter").speed_up()


@pytest.fixture(scope="session", autouse=True)
def _tuned_like_a_replica():
    import torch

    from ray_omni.engines.torch import heap

    # Tiny tensors gain nothing from more, and stages that spin for the same cores lose much.
    torch.set_num_threads(1)
    heap.after_loading()


@pytest.fixture(scope="module", autouse=True)
def _short_collections():
    """What is alive between two modules is mostly imported code, which later collections need not walk again."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def qwen3(tmp_path_factory):
    from tests.support.checkpoints import write_qwen3

    return write_qwen3(tmp_path_factory.mktemp("qwen3"))


@pytest.fixture(scope="session")
def qwen25(tmp_path_factory):
    from tests.support.checkpoints import write_qwen25

    return write_qwen25(tmp_path_factory.mktemp("qwen25"))


@pytest.fixture(scope="session")
def qwen3_tts(tmp_path_factory):
    """`qwen3_tts(kind)` is a tiny checkpoint of that `tts_model_type`."""
    from tests.support.qwen3_tts import write_qwen3_tts

    return cache(lambda kind: write_qwen3_tts(tmp_path_factory.mktemp(kind), kind))


@pytest.fixture(scope="session", params=["qwen3", pytest.param("qwen25", marks=pytest.mark.slow)])
def qwen(request):
    """Each tiny checkpoint in turn. Qwen2.5-Omni's vocoder is slow even when tiny."""
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def toy_models(tmp_path_factory):
    """Adds the toys to the registry, and gives a model folder for each by its `model_type`."""
    from ray_omni.models.registry import MODELS, Entry

    lines = {
        "toy": Entry("toy families", "tests.support.toy:Toy"),
        "ticker": Entry("tickers", "tests.support.ticker.listener:Ticker"),
        "buzzer": Entry("buzzers", "tests.support.buzzer.voice:Buzzer"),
    }
    folders = {model_type: tmp_path_factory.mktemp(model_type) for model_type in lines}
    for model_type, folder in folders.items():
        (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    with mock.patch.dict(MODELS, lines):
        yield {model_type: str(folder) for model_type, folder in folders.items()}


@pytest.fixture(scope="session")
def toy(toy_models):
    return toy_models["toy"]


@pytest.fixture(scope="session")
def stand_in(qwen3, qwen25, qwen3_tts):
    """The family for some `args`, with a small checkpoint in place of each published Qwen model."""
    from tests.support.hearing import CPU_DEFAULT
    from tests.support.rig import family_of

    def small(model):
        if "Qwen3-TTS" in model:
            return str(qwen3_tts("base" if model.endswith("Base") else "custom_voice"))
        known = {"Qwen3-Omni": qwen3, "Qwen2.5-Omni": qwen25, "Qwen3": CPU_DEFAULT}
        return next((str(folder) for name, folder in known.items() if name in model), model)

    def swapped(block):
        inner = {key: swapped(value) for key, value in block.items() if isinstance(value, dict)}
        return block | inner | ({"model": small(block["model"])} if block.get("model") else {})

    return lambda args: family_of(**swapped(args))


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """The family for some `args`, with a folder that has only config files in place of each large model."""
    from ray_omni.config import parse_config
    from ray_omni.models.registry import open_family
    from tests.support.full_size import configs_only

    root = tmp_path_factory.mktemp("published")

    def swapped(block):
        inner = {key: swapped(value) for key, value in block.items() if isinstance(value, dict)}
        return block | inner | ({"model": str(configs_only(block["model"], root))} if block.get("model") else {})

    return lambda args: open_family(parse_config(swapped(args)))


@pytest.fixture(scope="session")
def cluster():
    from tests.support.cluster import SharedCluster
    from tests.support.groups import shared_by

    return shared_by["cluster"].enter_context(closing(SharedCluster()))


@pytest.fixture(scope="session")
def deploy(cluster):
    """`deploy(model, **args)` runs the application on the shared cluster, in place of any other."""
    return cluster.deploy


@pytest.fixture(scope="session")
def launcher(tmp_path_factory):
    from tests.support.groups import shared_by
    from tests.support.launcher import Launcher

    return shared_by["launcher"].enter_context(closing(Launcher(tmp_path_factory.mktemp("serve"))))


def _own_near_ties():
    equality = sys.modules.get("tests.support.equality")
    return len(equality.near_ties) if equality else 0


def pytest_sessionfinish(session):
    if hasattr(session.config, "workeroutput"):
        session.config.workeroutput["near_ties"] = _own_near_ties()


def pytest_testnodedown(node, error):
    if not error:
        _near_ties_by_worker.append(node.workeroutput["near_ties"])


def pytest_terminal_summary(terminalreporter):
    count = _own_near_ties() + sum(_near_ties_by_worker)
    terminalreporter.write_line(f"Outputs that differed after a near-tie: {count}")
