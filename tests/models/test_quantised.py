"""Quantised checkpoints are read right or refused by name, and other broken models are refused before they load."""

import json
import shutil
from contextlib import nullcontext
from importlib.util import find_spec

import pytest
import torch
from safetensors.torch import load_file, save_file

from ray_omni.app import build
from ray_omni.cluster import survey
from ray_omni.common.errors import ConfigError
from ray_omni.loading.checkpoint import Checkpoint
from ray_omni.loading.quantised import scheme_of
from tests.support.rig import CPU, family_of

NAME = "talker.model.layers.0.self_attn.q_proj."
FP8 = torch.float8_e4m3fn


@pytest.fixture(autouse=True)
def _no_cluster(monkeypatch):
    """Or `build` would join that of a test in another process."""
    monkeypatch.setattr(survey, "joined_cluster", lambda: nullcontext(False))


def rewritten(source, folder, described, change):
    """A copy in which `change` gives the tensors that replace the one weight."""
    shutil.copytree(source, folder)
    index, config = (
        json.loads((folder / name).read_text()) for name in ("model.safetensors.index.json", "config.json")
    )
    shard = index["weight_map"].pop(NAME + "weight")
    tensors = load_file(folder / shard)
    made = {NAME + leaf: tensor for leaf, tensor in change(tensors.pop(NAME + "weight")).items()}
    save_file(tensors | made, folder / "new")
    (folder / "new").replace(folder / shard)
    index["weight_map"] |= dict.fromkeys(made, shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": described}))
    return folder


def scaled(rows, columns, dtype=FP8, leaf="weight_scale", shape=None):
    def change(weight):
        # Scales that differ widely, so that a misplaced one shows.
        counts = -(-len(weight) // rows), -(-weight.shape[1] // columns)
        scales = weight.abs().max() / 127 * (1 + torch.arange(counts[0] * counts[1]).view(counts) % 3)
        stored = weight / torch.kron(scales, torch.ones(rows, columns))[: len(weight), : weight.shape[1]]
        return {"weight": (stored if dtype == FP8 else stored.round()).to(dtype), leaf: scales.view(shape or counts)}

    return change


@pytest.mark.parametrize(
    ("described", "change"),
    [
        ({"quant_method": "fp8"}, scaled(64, 32, shape=[1])),
        ({"quant_method": "fp8", "weight_block_size": [48, 24]}, scaled(48, 24, leaf="weight_scale_inv")),
        ({"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": {"num_bits": 8}}}}, scaled(1, 32)),
        ({"quant_method": "compressed-tensors"}, scaled(1, 16, torch.int8)),
    ],
)
def test_eight_bit_weights_are_read_with_their_scales(qwen3, tmp_path, described, change):
    folder = rewritten(qwen3, tmp_path / "model", described, change)
    original, found = torch.empty(64, 32), torch.empty(64, 32)
    Checkpoint(str(qwen3)).read(NAME + "weight", original)
    Checkpoint(str(folder)).read(NAME + "weight", found)
    assert 0 < (found - original).norm() < 0.04 * original.norm()
    family_of(folder).check_files()


@pytest.mark.parametrize("leaf", ["qweight", "weight_packed", "weight_zero_point"])
def test_a_packed_talker_is_refused_by_name(qwen3, tmp_path, leaf):
    folder = rewritten(qwen3, tmp_path / "model", {"quant_method": "awq"}, lambda weight: {leaf: weight.int()})
    for attempt in lambda: build({"model": str(folder)}), lambda: family_of(folder).build_stage("talker", CPU):
        with pytest.raises(ConfigError, match=f"{NAME}{leaf} is quantised"):
            attempt()


def test_eight_bit_weights_with_no_scales_are_refused(qwen3, tmp_path):
    folder = rewritten(qwen3, tmp_path / "model", None, lambda weight: {"weight": weight.to(FP8)})
    with pytest.raises(ConfigError, match="float8_e4m3fn, with no scales"):
        family_of(folder).build_stage("talker", CPU)


@pytest.mark.parametrize(
    ("described", "bits"),
    [
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, 4.16),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, 8.16),
        ({"quant_method": "fp8"}, 8.16),
        (
            {
                "quant_method": "compressed-tensors",
                "config_groups": {"a": {"weights": {"num_bits": 4, "group_size": 32}}},
            },
            4.63,
        ),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, 4.16),
    ],
)
def test_the_size_of_each_scheme(described, bits):
    assert scheme_of({"quantization_config": described}).bits == pytest.approx(bits, abs=0.01)


@pytest.fixture
def chat_model(tmp_path):
    from transformers import AutoTokenizer, LlamaConfig

    from tests.support.hearing import CPU_DEFAULT

    def write(has_template=True, has_weights=True, **keys):
        LlamaConfig(architectures=["LlamaForCausalLM"], **keys).save_pretrained(tmp_path)
        AutoTokenizer.from_pretrained(CPU_DEFAULT).save_pretrained(tmp_path)
        if not has_template:
            (tmp_path / "chat_template.jinja").unlink()
        if has_weights:
            (tmp_path / "model.safetensors").touch()
        return str(tmp_path)

    return write


@pytest.mark.skipif(not find_spec("vllm"), reason="vLLM is for Linux alone")
def test_a_quantised_thinker_goes_to_vllm_at_its_own_size(chat_model):
    whole = family_of(chat_model(), stages={"thinker": {"gpus": 1}}).footprint("thinker").weights
    folder = chat_model(quantization_config={"quant_method": "awq", "bits": 4, "group_size": 128})
    family = family_of(folder, stages={"thinker": {"gpus": 1}})
    family.check_files()
    # Llama 2 7B's own AWQ checkpoint has 3.89 GB.
    assert (whole, family.footprint("thinker").weights) == (2 * 6_738_415_616, pytest.approx(3.89e9, rel=0.01))
    with pytest.raises(ConfigError, match="quantised with awq, which needs a thinker on vLLM"):
        family_of(folder, stages={"thinker": {"gpus": 1, "engine": "torch"}}).check_files()


@pytest.mark.parametrize(
    ("options", "args", "message"),
    [
        ({"has_template": False}, {}, "has no chat template"),
        ({"has_weights": False}, {}, "has no weights"),
        ({}, {"stages.listener.model": "HuggingFaceTB/SmolLM2-135M-Instruct"}, "listener.model: .* not a listener"),
    ],
)
@pytest.mark.slow
def test_a_model_that_no_replica_could_load_is_refused_as_the_application_is_built(chat_model, options, args, message):
    with pytest.raises(ConfigError, match=message):
        build({"model": chat_model(**options), **args})
