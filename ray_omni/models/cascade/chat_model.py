"""Loads a Hugging Face chat model for the torch engine."""

import numpy as np
import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModel, AutoModelForCausalLM

from ray_omni.engines.footprint import Footprint
from ray_omni.engines.torch.any_decoder import AnyDecoder
from ray_omni.engines.torch.batch import counted, paged_batch
from ray_omni.engines.torch.blocks import BLOCK_SIZE
from ray_omni.engines.torch.decoder import Decoder, FusedDecoder, cache_shape
from ray_omni.engines.torch.linear import projection
from ray_omni.engines.torch.text_engine import TextModel
from ray_omni.engines.torch.transfer import upload
from ray_omni.models.checkpoint import Checkpoint
from ray_omni.models.quantised import Scheme
from ray_omni.models.replica import Replica
from ray_omni.models.sizing import decoder_footprint
from ray_omni.pipeline.errors import ConfigError

#: The model types whose layers are exactly what `FusedDecoder` computes.
_LLAMA_SHAPED = {"llama", "qwen2", "qwen3", "qwen3_moe"}


def chat_footprint(checkpoint: Checkpoint, replica: Replica, scheme: Scheme | None) -> Footprint:
    config = checkpoint.pretrained(AutoConfig)
    # vLLM also takes models that have an encoder, and so are no `AutoModelForCausalLM`.
    kind = AutoModelForCausalLM if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING else AutoModel
    with torch.device("meta"):
        model = kind.from_config(config)
    weights = scheme.weight_bytes(model, replica.dtype) if scheme else model.num_parameters() * replica.dtype.itemsize
    return decoder_footprint(config.get_text_config(), replica, weights // replica.shards)


def load_chat_model(checkpoint: Checkpoint, context: int, replica: Replica, quantization: str | None) -> TextModel:
    config, kernels = checkpoint.pretrained(AutoConfig), replica.kernels
    # LongRoPE's frequencies change with the length, and only transformers' own module follows that.
    fuses = config.model_type in _LLAMA_SHAPED and config.hidden_act == "silu"
    fuses = fuses and config.rope_parameters["rope_type"] != "longrope"
    if quantization and not fuses:
        raise ConfigError(f"stages.thinker.quantization: not available for {config.model_type} models")
    dtype = replica.weight_dtype(checkpoint, "") if fuses else replica.dtype
    model, report = checkpoint.pretrained_model(AutoModelForCausalLM, dtype=dtype, output_loading_info=True)
    if report["missing_keys"]:
        raise ConfigError(f"model: {checkpoint.name} has no tensor {min(report['missing_keys'])}")
    model = model.to(replica.device).eval()
    head, embed = (
        projection(kernels, model.get_output_embeddings(), quantization=quantization),
        model.get_input_embeddings(),
    )
    if fuses:
        decoder: Decoder = FusedDecoder(kernels, model.model, quantization=quantization)
        # A copy, or this one tensor would keep the whole checkpoint's file mapped.
        return TextModel(decoder, context, embed.weight.detach().clone(), head)
    tokens = torch.arange(5, 5 + BLOCK_SIZE, device=replica.device)
    expected = model(tokens[None], use_cache=False).logits[0, -1].float()
    try:
        # Some models scale their embeddings as they look them up.
        is_plain = torch.equal(embed(tokens), embed.weight[tokens])
        table = embed.weight if is_plain else embed(torch.arange(embed.num_embeddings, device=replica.device))
        text_model = TextModel(AnyDecoder(kernels, model.base_model), context, table, head)
        _check(text_model, tokens, expected, 1e-3 if dtype == torch.float32 else 0.1)
    except Exception as error:
        raise ConfigError(
            f"model: the torch engine cannot run {config.model_type} models ({error}). Try stages.thinker.engine: vllm"
        ) from error
    return text_model


def _check(model: TextModel, tokens: torch.Tensor, expected: torch.Tensor, tolerance: float) -> None:
    """A prompt in two steps must give transformers' logits. It does not if the model has state besides keys."""
    decoder, kernels = model.decoder, model.decoder.kernels
    cache, last = kernels.empty(*cache_shape(decoder, 1)).unbind(), len(tokens) - 1
    for start, end in (0, last), (last, last + 1):
        positions = upload(decoder.encode_positions(counted(range(start, end))), kernels.device, np.float32)
        batch = paged_batch([([0], start, end)], kernels.device)
        hidden, _ = decoder(kernels.embed(model.embeddings, tokens[start:end]), positions, cache, batch)
    if not (kernels.linear(hidden, model.head)[0].float() - expected).norm() <= tolerance * expected.norm():
        raise NotImplementedError("its output differs from that of transformers")
