"""Loads a Hugging Face chat model for the torch engine."""

from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModel, AutoModelForCausalLM

from ray_omni.common.errors import ConfigError
from ray_omni.engines.footprint import Footprint
from ray_omni.engines.torch.any_decoder import AnyDecoder
from ray_omni.engines.torch.any_head import AnyHead
from ray_omni.engines.torch.batch import counted, paged_batch
from ray_omni.engines.torch.blocks import blocks_for
from ray_omni.engines.torch.decoder import FusedDecoder, cache_shape
from ray_omni.engines.torch.linear import embeddings_and_head
from ray_omni.engines.torch.long_rope import long_rope_threshold
from ray_omni.engines.torch.text_model import TextModel
from ray_omni.engines.torch.transfer import upload
from ray_omni.kernels import Kernels
from ray_omni.loading.checkpoint import Checkpoint
from ray_omni.loading.quantised import Scheme
from ray_omni.models.causal_lm.rounded import load_rounded
from ray_omni.parts.replica import Replica
from ray_omni.parts.sizing import decoder_footprint

#: The model types whose layers are exactly what `FusedDecoder` computes.
_LLAMA_SHAPED = {"llama", "qwen2", "qwen3", "qwen3_moe"}
#: The length of the sequence that is compared with transformers at start. It spans three blocks of the KV cache.
_CHECKED_TOKENS = 40


def chat_footprint(checkpoint: Checkpoint, replica: Replica, scheme: Scheme | None) -> Footprint:
    config = checkpoint.pretrained(AutoConfig)
    # vLLM also takes models that have an encoder, and so are no `AutoModelForCausalLM`.
    kind = AutoModelForCausalLM if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING else AutoModel
    with torch.device("meta"), checkpoint.refusing_custom_code():
        model = kind.from_config(config, trust_remote_code=False)
    weights = scheme.weight_bytes(model, replica.dtype) if scheme else model.num_parameters() * replica.dtype.itemsize
    return decoder_footprint(config.get_text_config(), replica, weights // replica.shards)


def load_chat_model(checkpoint: Checkpoint, context: int, replica: Replica, quantization: str | None) -> TextModel:
    config = checkpoint.pretrained(AutoConfig)
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise _refusal(config, "they are not plain causal language models")
    fuses = _can_fuse(config)
    if quantization and not fuses:
        raise ConfigError(f"stages.thinker.quantization: not available for {config.model_type} models")
    dtype = replica.weight_dtype(checkpoint, "") if fuses else replica.dtype
    if quantization:
        model = load_rounded(checkpoint, config, quantization, partial(_load_floats, checkpoint, dtype))
    else:
        model = _load_floats(checkpoint, dtype)
    if fuses:
        return _with_fused_layers(model, context, replica.kernels, quantization)
    try:
        return _with_own_modules(model.to(replica.device).eval(), context, replica.kernels)
    except Exception as error:
        raise _refusal(config, str(error).partition("\n")[0]) from error


def _load_floats(checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    model, report = checkpoint.pretrained_model(AutoModelForCausalLM, dtype=dtype, output_loading_info=True)
    if report["missing_keys"]:
        raise ConfigError(f"model: {checkpoint.name} has no tensor {min(report['missing_keys'])}")
    return model


def _refusal(config: Any, reason: str) -> ConfigError:
    return ConfigError(
        f"model: the torch engine cannot run {config.model_type} models ({reason}). Try stages.thinker.engine: vllm"
    )


def _can_fuse(config: Any) -> bool:
    if config.model_type not in _LLAMA_SHAPED:
        return False
    # The fused layers have one rotation for all lengths. That suits dynamic RoPE, which changes only past the context.
    has_one_rotation = long_rope_threshold(config) is None
    return config.hidden_act == "silu" and has_one_rotation and getattr(config, "is_causal", True)


def _with_fused_layers(model: Any, context: int, kernels: Kernels, quantization: str | None) -> TextModel:
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    embeddings, head = embeddings_and_head(kernels, *ends, quantization)
    return TextModel(FusedDecoder(kernels, model.model, quantization=quantization), context, embeddings, head)


def _with_own_modules(model: Any, context: int, kernels: Kernels) -> TextModel:
    tokens = torch.arange(5, 5 + min(_CHECKED_TOKENS, context), device=kernels.device)
    expected = model(tokens[None], use_cache=False).logits[0].float()
    layers_output = model.base_model(input_ids=tokens[None, :1], use_cache=False)

    # Some models scale their embeddings as they look them up.
    embed = model.get_input_embeddings()
    is_plain = torch.equal(embed(tokens), embed.weight[tokens])
    table = embed.weight if is_plain else embed(torch.arange(embed.num_embeddings, device=kernels.device))
    decoder = AnyDecoder(kernels, model.base_model, embed(tokens)[0], context)
    text_model = TextModel(decoder, context, table, AnyHead(model, layers_output, kernels.dtype))
    _compare(_logits_in_steps(text_model, tokens), expected, model.dtype)
    return text_model


def _logits_in_steps(model: TextModel, tokens: torch.Tensor) -> torch.Tensor:
    """Compute a sequence as the engine does: a chunk of a prompt, a second chunk, and then one token."""
    decoder = model.decoder
    kernels = decoder.kernels
    blocks = range(blocks_for(len(tokens)))
    cache = kernels.empty(*cache_shape(decoder, len(blocks))).unbind()
    is_long = len(tokens) > (decoder.long_rope_threshold or model.context)
    logits = []
    for start, end in pairwise([0, len(tokens) // 4, len(tokens) - 1, len(tokens)]):
        positions = upload(decoder.encode_positions(counted(range(start, end)), is_long), kernels.device, np.float32)
        batch = paged_batch([(blocks, start, end)], kernels.device)
        hidden, _ = decoder(kernels.embed(model.embeddings, tokens[start:end]), positions, cache, batch)
        logits.append(model.logits(hidden).float())
    return torch.cat(logits)


def _compare(logits: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype) -> None:
    errors = (logits - expected).norm(dim=1) / expected.norm(dim=1)
    # In half precision, rounding can send a token to another expert, so there the median position is judged.
    agrees = errors.max() <= 1e-3 if dtype == torch.float32 else errors.median() <= 0.1
    if not agrees:
        raise NotImplementedError("its output differs from that of transformers")
