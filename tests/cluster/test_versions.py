"""Which deployments a change of `args` restarts, and whether they roll. test_worker_groups.py does it on Ray."""

import shutil

import pytest

from ray_omni.cluster.rollout import has_room, rolls
from ray_omni.cluster.versions import version_of
from ray_omni.pipeline.settings import Placement
from tests.support.hearing import CPU_DEFAULT
from tests.support.rig import family_of

QWEN = {"ingress", "thinker", "talker", "vocoder"}


def versions(model, **args):
    family = family_of(model, **args)
    return {name: version_of(family, name) for name in ["ingress", *(p.stage.name for p in family.pools.values())]}


def restarted(old, new):
    return {name for name in old if old[name] != new[name]}


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, set()),
        ({"stages.thinker.max_batch_tokens": 64}, {"thinker"}),
        ({"stages.thinker.quantization": "int8"}, {"thinker"}),
        ({"stages.talker.first_audio": True}, {"talker"}),
        ({"stages.talker.prefill.max_requests": 3}, {"talker"}),
        ({"stages.talker.prefill.replicas": 3, "stages.talker.prefill.rolling": False}, set()),
        ({"stages.talker.prefill": None}, {"talker", "ingress"}),
        ({"stages.vocoder.replicas": 2}, {"ingress"}),
        ({"ingress.replicas": 2}, set()),
        ({"limits.max_items": 2, "otlp_traces_endpoint": "http://127.0.0.1:9"}, {"ingress"}),
        ({"dtype": "bfloat16"}, QWEN),
        ({"flow.tokens_ahead": 9}, QWEN),
    ],
)
def test_a_key_restarts_those_that_read_it(qwen3, change, expected):
    args = {"stages.talker.prefill.replicas": 2}
    changed = change if "stages.talker.prefill" in change else args | change
    assert restarted(versions(qwen3, **args), versions(qwen3, **changed)) == expected


def test_a_part_of_a_cascade_restarts_without_the_rest():
    def of(listener="openai/whisper-base", **args):
        return versions(CPU_DEFAULT, revisions={listener: "main"}, **{"stages.listener.model": listener}, **args)

    assert restarted(of(), of("openai/whisper-tiny")) == {"ingress", "listener"}
    assert restarted(of(), of(**{"stages.talker.voices": ["en_US-john-medium"]})) == {"ingress", "talker", "vocoder"}


def test_a_key_of_a_new_family_and_new_weights_restart_all(toy, tmp_path):
    folder = shutil.copytree(toy, tmp_path / "toy")
    old = versions(folder)
    assert restarted(old, versions(folder, **{"stages.weaver.step_s": 1})) == set(old)
    (folder / "model.safetensors").write_bytes(b"new")
    assert restarted(old, versions(folder)) == set(old)


@pytest.mark.parametrize(
    ("asks", "nodes", "expected"),
    [
        ({}, [{}], True),
        ({"num_gpus": 1}, [{"GPU": 0.5}, {"GPU": 0.5}], False),
        ({"num_gpus": 1, "num_cpus": 2}, [{"GPU": 1, "CPU": 1}, {"CPU": 8}], False),
        ({"num_gpus": 1, "num_cpus": 2}, [{}, {"GPU": 1, "CPU": 2}], True),
        ({"num_gpus": 0.5}, [{"GPU": 1}], False),
        ({"num_gpus": 1, "accelerator_type": "H100"}, [{"GPU": 1, "accelerator_type:L4": 1}], False),
        ({"num_gpus": 1, "accelerator_type": "L4"}, [{"GPU": 1, "accelerator_type:L4": 0.999}], True),
        ({"num_gpus": 1, "label_selector": {"zone": "a"}}, [{"GPU": 1}], False),
        ({"resources": {"fast": 1}}, [{"CPU": 8}], False),
    ],
)
def test_there_is_room_only_if_one_node_has_all_that_a_replica_asks(asks, nodes, expected):
    assert has_room({"num_cpus": 0, "resources": {}} | asks, nodes) == expected


def test_the_config_has_the_last_word_on_rolling():
    nothing, too_much = ({"num_cpus": count, "resources": {}} for count in (0, 10_000))
    assert rolls(Placement(), nothing) and rolls(Placement(rolling=True), too_much)
    assert not any(rolls(p, nothing) for p in (Placement(rolling=False), Placement(max_replicas_per_node=1)))
    assert not rolls(Placement(), too_much)
