"""Config keys, placement and the files in deployments/."""

import importlib.util

import pytest
import yaml
from ray.serve.schema import ServeDeploySchema

from ray_omni.cli.options import serve_args
from ray_omni.cluster.placement import check_fit, share_gpus
from ray_omni.config import parse_config
from ray_omni.models import open_family
from ray_omni.pipeline.errors import ConfigError
from tests.support.cluster import ROOT
from tests.support.hearing import CPU_DEFAULT


def family(model, **args):
    return open_family(parse_config({"model": str(model)} | args))


def placements(family):
    return {pool.id.config_key: pool.settings for pool in family.pools.values()}


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"stages": {"talkr": {"gpus": 1}}}, "stages.talkr: this model has no such stage. It has thinker, talker, voc"),
        ({"stage": {}}, "stage: unknown key"),
        ({"stages": ["thinker"]}, "stages: "),
        ({"stages.thinker": 2}, "stages.thinker: "),
        ({"stages.thinker.prefill.engine": "vllm"}, "stages.thinker.prefill.engine: this model has no"),
        ({"stages.vocoder.prefill": {}}, "stages.vocoder.prefill: this model has no"),
        ({"stages.talker.gpus": -1}, "stages.talker.gpus"),
        ({"stages.talker.gpus": 1.5}, "stages.talker.gpus"),
        ({"stages.talker.replicas": {"min": 3, "max": 2}}, "stages.talker.replicas"),
        ({"stages.talker.replicas": 0}, "stages.talker.replicas"),
        ({"dtype": "int4"}, "dtype"),
        ({"model": ""}, "model"),
        ({"stages.talker.gpus": 2}, "stages.talker.gpus: more than one"),
        ({"stages.thinker": {"engine": "torch", "gpus": 2}}, "stages.thinker.gpus: more than one"),
        ({"stages.listener.model": "x"}, "stages.listener: this model has no"),
        ({"stages.talker.voices": ["x"]}, "stages.talker.voices: this model has no"),
        ({"stages.thinker.vllm_args": {"seed": 1}}, "stages.thinker.vllm_args"),
        ({"stages.thinker": {"quantization": "int8", "gpus": 1}}, "stages.thinker.quantization"),
        ({"model": "/no/such/folder"}, "model: /no/such/folder is neither"),
    ],
)
def test_a_bad_key_is_named(qwen3, args, message):
    with pytest.raises(ConfigError, match=message):
        family(**{"model": qwen3} | args).check()


@pytest.mark.parametrize(
    ("model", "key", "value"),
    [
        ("qwen3", "stages.vocoder.kv_cache_tokens", 1024),
        ("qwen3", "stages.vocoder.blocks_back", 2),
        ("qwen25", "stages.talker.first_audio", False),
        ("qwen25", "stages.vocoder.memory_fraction", 0.5),
        (CPU_DEFAULT, "stages.listener.max_batch_tokens", 64),
        (CPU_DEFAULT, "stages.listener.cuda_graphs", False),
        (CPU_DEFAULT, "stages.talker.prefix_caching", False),
        (CPU_DEFAULT, "stages.talker.prefill", {}),
        (CPU_DEFAULT, "stages.vocoder.cuda_graphs", True),
        ("openai/whisper-base", "stages.listener.model", "openai/whisper-tiny"),
        ("en_US-john-medium", "dtype", "float32"),
    ],
)
def test_a_key_that_the_model_does_not_use_is_refused_whatever_its_value(request, model, key, value):
    with pytest.raises(ConfigError, match=f"^{key}: this model has no such setting"):
        family(request.getfixturevalue(model) if model.startswith("qwen") else model, **{key: value})


def test_asking_for_vllm_without_it_says_how_to_install(qwen3, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ConfigError, match="pip install"):
        family(qwen3, stages={"thinker": {"engine": "vllm"}}).check()


def test_a_command_line_gives_strings_and_dotted_keys(qwen3):
    args = {"stages.talker.replicas": "2", "stages": {"talker": {"gpus": "0.5"}, "vocoder": None}}
    talker = family(qwen3, **args).pools["talker"].settings
    assert (talker.replicas.max, talker.gpus) == (2, 0.5)


@pytest.mark.parametrize(
    ("gpus", "stages", "expected"),
    [
        (0, {}, [0, 0, 0]),
        (1, {}, [0.8, 0.15, 0.05]),
        (2, {}, [1, 0.75, 0.25]),
        (8, {}, [1, 1, 1]),
        (3, {"thinker": {"prefill": {}}}, [1, 1, 0.75, 0.25]),
        (3, {"thinker": {"gpus": 2}, "talker": {"replicas": 2}}, [2, 0.428, 0.142]),
        (1, {"thinker": {"gpus": 1}}, [1, 0, 0]),
        (1, {"thinker": {"quantization": "int8"}}, [0, 0.75, 0.25]),
    ],
)
def test_defaults_fit_the_cluster(qwen3, gpus, stages, expected):
    given = family(qwen3, stages=stages)
    pools = placements(open_family(given.settings.with_pool_key("gpus", share_gpus(given.pools.values(), gpus))))
    assert [pool.gpus for pool in pools.values()] == expected
    check_fit(pools, [{"CPU": 4, "GPU": gpus}])


@pytest.mark.parametrize(
    ("stages", "key"),
    [
        ({"thinker": {"gpus": 2}}, "stages.thinker.gpus"),
        ({"talker": {"gpus": 0.6, "replicas": 3}}, "stages.talker.gpus"),
        ({"thinker": {"prefill": {"accelerator_type": "H100"}}}, "stages.thinker.prefill.accelerator_type"),
        ({"vocoder": {"resources": {"audio": 1}}}, "stages.vocoder.resources"),
        ({"vocoder": {"cpus": 5}}, "stages.vocoder.cpus"),
        ({"talker": {"replicas": 3, "max_replicas_per_node": 1}}, "talker.max_replicas_per_node.* replica 3 of 3"),
    ],
)
def test_a_placement_that_cannot_fit_names_its_key(qwen3, stages, key):
    with pytest.raises(ConfigError, match=key):
        check_fit(placements(family(qwen3, stages=stages)), [{"CPU": 4, "GPU": 1}] * 2)


@pytest.mark.parametrize(
    ("name", "gpus"),
    [
        ("cpu", 0),
        ("qwen3_omni", 2),
        ("qwen2_5_omni_7b", 2),
        ("qwen2_5_omni_3b", 1),
        ("qwen3_tts", 1),
        ("voice_agent", 1),
    ],
)
def test_deployment_files_are_valid_and_fit_the_hardware_that_they_name(stand_in, name, gpus):
    path = ROOT / "deployments" / f"{name}.yaml"
    assert ServeDeploySchema.model_validate(yaml.safe_load(path.read_text())).http_options.host == "127.0.0.1"
    check_fit(placements(stand_in(serve_args([str(path)]))), [{"CPU": 2, "GPU": gpus}])
