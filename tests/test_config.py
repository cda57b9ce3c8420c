"""Config keys."""

import importlib.util

import pytest

from ray_omni.common.errors import ConfigError
from ray_omni.config import parse_config
from ray_omni.models.registry import open_family
from tests.support.hearing import CPU_DEFAULT


def family(model, **args):
    return open_family(parse_config({"model": str(model)} | args))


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
        (CPU_DEFAULT, "stages.listener.prefix_caching", False),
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
