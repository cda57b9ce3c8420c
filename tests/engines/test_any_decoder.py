"""Chat models that run through their transformers modules: each is exact, or is refused at start."""

import pytest
import torch
from transformers.models.mistral import modeling_mistral

from ray_omni import Sampling
from ray_omni.common.errors import ConfigError
from ray_omni.engines.base import Generation
from ray_omni.engines.prompt import Prompt
from tests.support.chat_models import EXPERTS, GROUPED, engine_for, write_chat_model

#: Longer than the sequence that is compared with transformers at start, so only the probe can find it.
WINDOW = 45
PROMPT = list(range(3, 90))
QWEN_EXPERTS = {"num_experts": 4, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}
SOFT_CAPS = {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 4.0, "query_pre_attn_scalar": 8}
MODELS = {
    "phimoe": GROUPED | EXPERTS | {"sliding_window": WINDOW},
    "qwen2_moe": GROUPED | QWEN_EXPERTS | {"use_sliding_window": True, "sliding_window": WINDOW},
    "gemma2": GROUPED | SOFT_CAPS | {"sliding_window": WINDOW},
    "gpt_oss": GROUPED | EXPERTS | {"sliding_window": WINDOW},  # It has attention sinks.
    "granite": GROUPED | {"logits_scaling": 1.05, "embedding_multiplier": 3.0, "attention_multiplier": 0.2},
    "diffllama": GROUPED,  # It calls the attention function twice in each layer.
}


@torch.inference_mode()
def scored_answer(engine, count=6):
    """The engine's greedy tokens, and for each its log-probabilities of the whole vocabulary."""
    engine.add(Generation("a", Prompt(PROMPT), Sampling(temperature=0), logprobs=engine.model.head.outputs))
    outputs = []
    while len(outputs) < count:
        outputs += [output for output in engine.step(["a"]) if output.token is not None or output.error]
    scores = [[value for _, value in sorted(output.logprobs[1:])] for output in outputs]
    return [output.token for output in outputs], torch.tensor(scores)


@torch.inference_mode()
def scores_along(model, tokens):
    return model(torch.tensor([PROMPT + tokens[:-1]])).logits[0, -len(tokens) :].log_softmax(-1)


@pytest.mark.parametrize("model_type", MODELS)
def test_scores_far_past_the_window_are_those_of_transformers(tmp_path, model_type):
    model = write_chat_model(tmp_path, model_type, MODELS[model_type])
    tokens, scores = scored_answer(engine_for(tmp_path))
    torch.testing.assert_close(scores, scores_along(model, tokens), rtol=0, atol=1e-4)


@pytest.mark.parametrize("cap", ["attn_logit_softcapping", "final_logit_softcapping"])
def test_each_soft_cap_is_kept_in_bfloat16(tmp_path, cap):
    model = write_chat_model(tmp_path / "capped", "gemma2", MODELS["gemma2"], torch.bfloat16)
    uncapped = write_chat_model(tmp_path / "uncapped", "gemma2", MODELS["gemma2"] | {cap: None}, torch.bfloat16)
    tokens, scores = scored_answer(engine_for(tmp_path / "capped", dtype=torch.bfloat16))
    assert 4 * scores.dist(scores_along(model, tokens)) < scores.dist(scores_along(uncapped, tokens))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("model_type", "options", "reason"),
    [
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "recurrent or convolutional"),
        ("llama4_text", {"attention_chunk_size": WINDOW, "intermediate_size_mlp": 48}, "chunked"),
        # Past `floor_scale` it scales each query by its index in the batch, and not by its position.
        ("llama4_text", {"floor_scale": WINDOW, "intermediate_size_mlp": 48}, "apart from its head"),
        ("llama", {"is_causal": False}, "is_causal|two-way"),
        ("doge", {}, "mask of its own"),
    ],
)
def test_what_the_engine_cannot_compute_is_refused_with_its_reason(tmp_path, model_type, options, reason, dtype):
    write_chat_model(tmp_path, model_type, GROUPED | options)
    with pytest.raises(ConfigError, match=f"cannot run {model_type} models .*({reason})"):
        engine_for(tmp_path, dtype=dtype)


def test_an_argument_of_attention_that_is_new_to_us_is_refused(tmp_path, monkeypatch):
    write_chat_model(tmp_path, "mistral", GROUPED)
    forward = modeling_mistral.MistralAttention.forward
    monkeypatch.setattr(modeling_mistral.MistralAttention, "forward", lambda *a, **k: forward(*a, **k, decay=0.99))
    with pytest.raises(ConfigError, match="its attention takes decay"):
        engine_for(tmp_path)
