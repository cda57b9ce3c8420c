"""A model is served as what it is, or refused in one line."""

import json
import pkgutil
import subprocess
import sys

import pytest

from ray_omni import BadRequest, Request
from ray_omni.common.errors import ConfigError
from ray_omni.models.registry import MODELS
from ray_omni.parts.family import Family
from ray_omni.parts.part import ModelPart
from tests.support.hearing import CPU_DEFAULT
from tests.support.ports import free_port
from tests.support.rig import family_of

SERVED = "These are served: Qwen3-Omni, Qwen2.5-Omni, Qwen3-TTS, Whisper, Parakeet TDT, SmolVLM, Kokoro, Piper voices"


@pytest.mark.parametrize("model_type", sorted(MODELS))
def test_every_entry_names_a_part_or_a_family(model_type):
    assert issubclass(pkgutil.resolve_name(MODELS[model_type].path), ModelPart | Family)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("facebook/wav2vec2-base-960h", "is a wav2vec2 model"),
        ("openai-community/gpt2", "has no chat template"),
    ],
)
def test_any_other_model_is_refused_with_the_kinds_that_are_served(model, cause):
    with pytest.raises(ConfigError) as refusal:
        family_of(model)
    message = str(refusal.value)
    assert message.startswith(f"model: {model} ") and cause in message and SERVED in message and "\n" not in message


def test_a_name_that_the_hub_lacks_may_be_misspelt():
    with pytest.raises(ConfigError, match=r"^model: .*openai/wisper-base.*Check its spelling.*$"):
        family_of("openai/wisper-base")


@pytest.mark.parametrize(
    ("config", "cause"), [(None, "has no config.json"), ({}, "has no model_type"), ({"auto_map": {}}, "custom code")]
)
def test_a_folder_is_refused_under_the_key_that_names_it(tmp_path, config, cause):
    if config is not None:
        (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ConfigError, match=rf"^stages\.listener\.model: {tmp_path} .*{cause}"):
        family_of(CPU_DEFAULT, stages={"listener": {"model": str(tmp_path)}})


def test_another_vision_language_model_is_refused_unless_it_runs_on_vllm(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llava"}')
    with pytest.raises(ConfigError, match="is a vision-language model"):
        family_of(tmp_path)


@pytest.mark.slow
def test_the_command_refuses_before_it_imports_ray():
    arguments = ["serve", "facebook/wav2vec2-base-960h", "--port", str(free_port())]
    program = f"import sys; sys.modules['ray'] = None; from ray_omni.cli import main; main({arguments})"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    _reading, refusal = (done.stdout + done.stderr).splitlines()
    assert done.returncode == 1 and SERVED in refusal


@pytest.mark.parametrize(
    ("left_out", "pools", "abilities"),
    [
        (["listener"], ["thinker", "talker", "vocoder"], {"chat", "speech"}),
        (["talker"], ["listener", "thinker"], {"chat", "transcription"}),
        (["listener", "talker"], ["thinker"], {"chat"}),
    ],
)
def test_a_thinker_serves_without_the_parts_that_are_null(left_out, pools, abilities):
    family = family_of(CPU_DEFAULT, stages={stage: {"model": None} for stage in left_out})
    frontend = family.frontend()
    assert (list(family.pools), frontend.info.abilities) == (pools, abilities)
    if "talker" in left_out:
        with pytest.raises(BadRequest, match="cannot"):
            frontend.plan(Request(say="Hello", speak=True))


@pytest.mark.parametrize("block", [None, {}])
def test_an_empty_block_for_a_stage_that_does_not_exist_is_refused(qwen3, block):
    with pytest.raises(ConfigError, match=r"stages\.listener"):
        family_of(qwen3, stages={"listener": block})
