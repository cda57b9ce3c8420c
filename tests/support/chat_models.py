"""Tiny chat models with random weights, and the torch engine on one of them."""

import torch
import transformers

from ray_omni import Sampling
from ray_omni.engines.base import EngineSpec, Generation
from ray_omni.engines.prompt import Prompt
from ray_omni.engines.settings import ThinkerSettings
from ray_omni.engines.torch.text_engine import TorchEngine
from ray_omni.loading.checkpoint import Checkpoint
from ray_omni.models.causal_lm.text_model import load_chat_model
from ray_omni.parts.replica import Replica
from ray_omni.pipeline.protocol.graph import PoolId
from tests.support.rig import CPU

SIZES = {
    "vocab_size": 200,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.3,
}
GROUPED = {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
CONTEXT = 256
SHORT_ROPE_TOKENS = 37


def long_rope(model_type):
    """The options of a model with LongRoPE."""
    rope = {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "short_factor": [1.0, 1.1, 1.2, 1.3],
        "long_factor": [2.0, 4.0, 8.0, 16.0],
        "original_max_position_embeddings": SHORT_ROPE_TOKENS,
    }
    options = GROUPED | {"max_position_embeddings": CONTEXT, "rope_parameters": rope}
    if model_type == "phimoe":
        return options | EXPERTS | {"rope_parameters": rope | {"short_mscale": 1.1, "long_mscale": 1.6}}
    return options | ({"original_max_position_embeddings": SHORT_ROPE_TOKENS} if model_type == "phi3" else {})


def write_chat_model(folder, model_type, options, stored=torch.float32):
    """Gives transformers' own model of it, in float32."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES | options)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.3)
    model.to(stored).save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


@torch.inference_mode()
def engine_for(folder, quantization=None, dtype=torch.float32, context=CONTEXT, **settings):
    thinker = ThinkerSettings(**{"max_batch_tokens": 11, "kv_cache_tokens": 256} | settings)
    replica = Replica(PoolId("thinker"), thinker, CPU, dtype)
    text_model = load_chat_model(Checkpoint(str(folder)), context, replica, quantization)
    return TorchEngine(text_model, EngineSpec("-", dtype, CPU, thinker, thinker, None), replica.graphs())


def tiny_engine(folder, model_type, options, quantization=None, stored=torch.float32):
    return write_chat_model(folder, model_type, options, stored), engine_for(folder, quantization)


@torch.inference_mode()
def write(engine, prompts, count=12):
    answers = {str(number): [] for number in range(len(prompts))}
    for key, prompt in zip(answers, prompts, strict=True):
        engine.add(Generation(key, Prompt(prompt), Sampling(temperature=0)))
    while writing := [key for key, tokens in answers.items() if len(tokens) < count]:
        for output in engine.step(writing):
            assert output.error is None
            answers[output.key] += [] if output.token is None else [output.token]
    for key in answers:
        engine.remove(key)
    return list(answers.values())
