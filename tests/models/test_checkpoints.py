"""Loading: each stage its own tensors, either generation of config keys, and clear errors."""

import json
import shutil
from collections import defaultdict

import pytest
import torch
from safetensors.torch import load_file, save_file

from ray_omni.common.errors import ConfigError
from ray_omni.config import parse_config
from ray_omni.loading.checkpoint import Checkpoint
from ray_omni.models.registry import open_family
from tests.support.equality import assert_equal
from tests.support.full_size import full_size_folder, stored_shapes
from tests.support.rig import CPU, Rig, edited_copy, family_of
from tests.support.samples import greedy

NAME = "talker.model.layers.1.self_attn.k_proj.weight"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: tensors.pop(NAME, None), f"no tensor {NAME}"),
        (
            lambda tensors: NAME in tensors and tensors.update({NAME: tensors[NAME][:1].clone()}),
            f"tensor {NAME} is \\[1,",
        ),
    ],
)
def test_a_missing_or_misshapen_tensor_is_named(qwen3, tmp_path, edit, message):
    family = family_of(edited_copy(qwen3, tmp_path, edit))
    family.build_stage("thinker", CPU)
    with pytest.raises(ConfigError, match=message):
        family.build_stage("talker", CPU)


def test_a_stage_opens_only_the_shards_that_hold_its_tensors(qwen3, tmp_path):
    shutil.copytree(qwen3, tmp_path, dirs_exist_ok=True)
    shards = json.loads((qwen3 / "model.safetensors.index.json").read_text())["weight_map"]
    others = set(shards.values()) - {shard for name, shard in shards.items() if name.startswith("code2wav.")}
    for shard in others:
        (tmp_path / shard).unlink()
    assert others and family_of(tmp_path).build_stage("vocoder", CPU)


def _older_keys(config):
    for value in list(config.values()):
        if isinstance(value, dict):
            _older_keys(value)
    if rope := config.pop("rope_parameters", None):
        config["rope_theta"] = rope.pop("rope_theta")
        config["rope_scaling"] = rope | {"type": "default"} if "mrope_section" in rope else None
    if dit := config.get("dit_config"):
        dit.update(dim=dit.pop("hidden_size"), depth=dit.pop("num_hidden_layers"), heads=dit.pop("num_attention_heads"))


async def test_the_published_layout_loads(qwen, tmp_path):
    """Older config keys, the template in chat_template.json, and a stored buffer, here all in one file."""
    shutil.copytree(qwen, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("model*", "*.jinja"))
    tensors = {name: tensor for shard in qwen.glob("*.safetensors") for name, tensor in load_file(shard).items()}
    save_file(
        tensors | {"token2wav.code2wav_dit_model.rotary_embed.inv_freq": torch.ones(8)}, tmp_path / "model.safetensors"
    )
    config = json.loads((qwen / "config.json").read_text())
    _older_keys(config)
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "chat_template.json").write_text(
        json.dumps({"chat_template": (qwen / "chat_template.jinja").read_text()})
    )
    assert_equal(qwen, greedy("turns"), await Rig(tmp_path).one(greedy("turns")), await Rig(qwen).one(greedy("turns")))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "tiny"),
    [("Qwen3-Omni-30B-A3B-Instruct", "qwen3"), ("Qwen2.5-Omni-3B", "qwen25"), ("Qwen2.5-Omni-7B", "qwen25")],
)
def test_at_full_size_every_tensor_is_claimed_by_the_stages_that_need_it(request, tmp_path, monkeypatch, name, tiny):
    folder = full_size_folder(name, request.getfixturevalue(tiny), tmp_path)
    stored, claims = stored_shapes(folder), defaultdict(set)
    if tiny == "qwen3":
        assert (len(stored), sum(shape.numel() for shape in stored.values())) == (28_010, 35_259_818_545)

    def claim(self, tensor_name, into):
        assert into.shape == stored[tensor_name], tensor_name
        claims[tensor_name].add(stage)

    monkeypatch.setattr(Checkpoint, "read", claim)
    monkeypatch.setattr(Checkpoint, "_shards", dict.fromkeys(stored))
    small = {"kv_cache_tokens": 64}
    family = open_family(parse_config({"model": str(folder), "stages": {"thinker": small, "talker": small}}))
    for stage in family.pools:
        family.build_stage(stage, torch.device("meta"))
    owners = {"thinker": "thinker", "talker": "talker", "code2wav": "vocoder", "token2wav": "vocoder"}
    expected = {tensor_name: {owners[tensor_name.partition(".")[0]]} for tensor_name in stored}
    expected["thinker.model.embed_tokens.weight"].add("talker")
    assert claims == expected


@pytest.mark.parametrize(("tensor", "kind"), [("audio_tower.ln_post", "audio"), ("visual.patch_embed.proj", "image")])
def test_a_broken_encoder_stops_the_start(qwen3, tmp_path, tensor, kind):
    def spoil(tensors):
        tensors.get(f"thinker.{tensor}.weight", torch.ones(1)).fill_(torch.nan)

    with pytest.raises(ConfigError, match=f"its {kind} encoder gives values that are not finite"):
        Rig(edited_copy(qwen3, tmp_path, spoil))
