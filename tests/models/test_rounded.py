"""A chat model with `quantization`: int4's calibration, and the file that later starts read."""

import os
from unittest import mock

import pytest
import torch

from ray_omni.kernels.rounding import restore_weights, round_inputs
from ray_omni.loading.checkpoint import Checkpoint
from ray_omni.models.causal_lm import calibration, rounded, text_model
from tests.support.chat_models import GROUPED, engine_for, write, write_chat_model
from tests.support.checkpoints import MEDIA_TOKENS, build_tokenizer

WIDE = GROUPED | {"hidden_size": 64, "intermediate_size": 96, "vocab_size": 400}
SHAPES = {
    "llama": WIDE | {"tie_word_embeddings": True, "attention_bias": True},
    "qwen3_moe": WIDE | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
}
PROMPTS = [list(range(3, 40)), [7, 8, 9]]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(rounded, "cache_path", tmp_path.joinpath)
    return tmp_path / "weights"


def write_model(folder, model_type="llama", stored=torch.bfloat16):
    build_tokenizer(MEDIA_TOKENS)[0].save_pretrained(folder)
    return write_chat_model(folder, model_type, SHAPES[model_type], stored)


def start(folder, quantization):
    """The answers, and whether the float weights were loaded for them."""
    with mock.patch.object(text_model, "_load_floats", wraps=text_model._load_floats) as load_floats:
        return write(engine_for(folder, quantization), PROMPTS), load_floats.called


@pytest.mark.parametrize("quantization", ["int8", "int4"])
@pytest.mark.parametrize("model_type", SHAPES)
def test_a_later_start_reads_no_float_weights_and_answers_the_same(tmp_path, cache, model_type, quantization):
    write_model(tmp_path / "model", model_type)
    answers, loaded_floats = start(tmp_path / "model", quantization)
    assert loaded_floats and start(tmp_path / "model", quantization) == (answers, False)


@torch.inference_mode()
def test_int4_computes_what_transformers_does_with_the_same_rounding(tmp_path, cache):
    model = write_model(tmp_path / "model", stored=torch.float32)
    engine = engine_for(tmp_path / "model", "int4")
    stored = rounded.load_rounded(Checkpoint(str(tmp_path / "model")), model.config, "int4", None)
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear):
            own = "int8" if name == "lm_head" else "int4"
            layer.weight = torch.nn.Parameter(restore_weights(stored.get_submodule(name).weight))
            layer.register_forward_pre_hook(lambda _, given, own=own: round_inputs(given[0], own))
    assert stored.model.layers[0].mlp.up_proj.weight.nbytes == 96 * 64 * 4.5 / 8
    for prompt, answer in zip(PROMPTS, write(engine, PROMPTS, 4), strict=True):
        expected = model.generate(torch.tensor([prompt]), max_new_tokens=4, do_sample=False, eos_token_id=None)
        assert answer == expected[0, len(prompt) :].tolist()


@torch.inference_mode()
def test_calibration_finds_the_large_input(tmp_path):
    model = write_model(tmp_path)
    layer = model.model.layers[1]
    layer.post_attention_layernorm.weight[13] = 30
    assert calibration.measure_importance(model, Checkpoint(str(tmp_path)))[layer.mlp.up_proj].argmax() == 13


def test_new_weights_in_the_same_folder_are_quantised_again(tmp_path, cache):
    model = write_model(tmp_path / "model")
    before, _ = start(tmp_path / "model", "int8")
    model.model.layers[0].mlp.down_proj.weight.data.neg_()
    model.bfloat16().save_pretrained(tmp_path / "model")
    after, loaded_floats = start(tmp_path / "model", "int8")
    assert loaded_floats and after != before and len(list(cache.iterdir())) == 1


@pytest.mark.parametrize("kept", [0, 0.5, 0.999])
def test_a_file_that_was_cut_short_is_made_again(tmp_path, cache, kept):
    write_model(tmp_path / "model")
    answers, _ = start(tmp_path / "model", "int8")
    (file,) = cache.iterdir()
    os.truncate(file, int(kept * file.stat().st_size))
    assert [start(tmp_path / "model", "int8") for _ in range(2)] == [(answers, True), (answers, False)]


def test_the_file_is_on_the_disk_before_it_takes_its_name(tmp_path, cache, monkeypatch):
    """Otherwise a power cut could leave zeros in it, which would be read as weights."""
    write_model(tmp_path / "model")
    synced = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor)))
    start(tmp_path / "model", "int8")
    (file,) = cache.iterdir()
    assert (file.stat().st_ino, file.stat().st_size) in [(status.st_ino, status.st_size) for status in synced]


def test_it_starts_with_nowhere_to_write(tmp_path, cache):
    write_model(tmp_path / "model")
    cache.touch()
    first = start(tmp_path / "model", "int8")
    assert first[1] and start(tmp_path / "model", "int8") == first
