"""Loads a Hugging Face chat model for the torch engine."""

import torch
from transformers import AutoModelForCausalLM

from ray_omni.engines.torch.any_decoder import AnyDecoder
from ray_omni.engines.torch.attention import Group, PagedAttention
from ray_omni.engines.torch.blocks import BLOCK_SIZE
from ray_omni.engines.torch.decoder import FusedDecoder
from ray_omni.engines.torch.linear import projection
from ray_omni.engines.torch.text_engine import TextModel
from ray_omni.models.family import Site
from ray_omni.pipeline.errors import ConfigError

#: The model types whose layers are exactly what `FusedDecoder` computes.
_LLAMA_SHAPED = {"llama", "qwen2", "qwen3", "qwen3_moe"}


def load_chat_model(name: str, context: int, site: Site, quantization: str | None) -> TextModel:
    model, report = AutoModelForCausalLM.from_pretrained(name, dtype=site.dtype, output_loading_info=True)
    if report["missing_keys"]:
        raise ConfigError(f"model: {name} has no tensor {min(report['missing_keys'])}")
    model = model.to(site.device).eval()
    config, embed = model.config, model.get_input_embeddings()
    head = projection(model.get_output_embeddings(), quantization=quantization)
    if config.model_type in _LLAMA_SHAPED and config.hidden_act == "silu":
        return TextModel(FusedDecoder(model.model, quantization=quantization), context, embed, head)
    if quantization:
        raise ConfigError(f"stages.thinker.quantization: not available for {config.model_type} models")
    tokens = torch.arange(5, 5 + BLOCK_SIZE, device=site.device)
    expected = model(tokens[None], use_cache=False).logits[0, -1].float()
    try:
        text_model = TextModel(AnyDecoder(model.base_model), context, embed, head)
        _check(text_model, tokens, expected)
    except Exception as error:
        raise ConfigError(
            f"model: the torch engine cannot run {config.model_type} models ({error}). Try stages.thinker.engine: vllm"
        ) from error
    return text_model


def _check(model: TextModel, tokens: torch.Tensor, expected: torch.Tensor) -> None:
    """A prompt in two steps must give transformers' logits. It does not if the model has state besides keys."""
    layers, heads, dim = model.decoder.kv_shape
    x = model.embed(tokens)
    cache = x.new_zeros(layers, 1, BLOCK_SIZE, 2 * heads, dim).unbind()
    for indices in torch.arange(len(tokens), device=x.device).split(len(tokens) - 1):
        attention = PagedAttention(cache, [Group(indices.new_zeros(1, 1), indices[None])])
        hidden, _ = model.decoder(x[indices], indices.expand(3, -1), attention)
    tolerance = 1e-3 if x.dtype == torch.float32 else 0.1
    if not (model.head(hidden)[0].float() - expected).norm() <= tolerance * expected.norm():
        raise NotImplementedError("its output differs from that of transformers")
