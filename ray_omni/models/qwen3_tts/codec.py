"""The codec's decoder: Qwen3-Omni's code2wav behind a residual quantiser, a convolution and two projections."""

from typing import Any

import torch
from torch import nn
from transformers.models.qwen3_omni_moe import modeling_qwen3_omni_moe as modeling
from transformers.models.qwen3_omni_moe.configuration_qwen3_omni_moe import Qwen3OmniMoeCode2WavConfig

from ray_omni.loading.checkpoint import Checkpoint
from ray_omni.models.qwen3_tts.config import codec_config, codec_of
from ray_omni.models.shared.qwen3_codec.code2wav import Code2Wav, Code2WavParts
from ray_omni.parts.replica import Replica
from ray_omni.stages.vocoder import VocoderStage


def bundle(**members: nn.Module | nn.Parameter) -> Any:
    """A module that only gives weights their names."""
    module = nn.Module()
    for name, member in members.items():
        setattr(module, name, member)
    return module


def decoder_config(checkpoint: Checkpoint, **changes: Any) -> Any:
    return Qwen3OmniMoeCode2WavConfig(**codec_config(checkpoint)["decoder_config"] | changes)


def decoder_modules(checkpoint: Checkpoint) -> Any:
    """Under the checkpoint's names."""
    config = decoder_config(checkpoint)
    size = config.codebook_size
    width = config.codebook_dim
    latent = config.latent_dim

    def quantizer(groups: int) -> nn.Module:
        shapes = {"cluster_usage": (size,), "embedding_sum": (size, width // 2)}
        books = (bundle(**{name: nn.Parameter(torch.empty(shapes[name])) for name in shapes}) for _ in range(groups))
        layers = nn.ModuleList(bundle(_codebook=book) for book in books)
        return bundle(vq=bundle(layers=layers), output_proj=nn.Conv1d(width // 2, width, 1, bias=False))

    transformer = modeling.Qwen3OmniMoeCode2WavTransformerModel(config)
    transformer.input_proj = nn.Linear(latent, config.hidden_size)
    transformer.output_proj = nn.Linear(config.hidden_size, latent)
    upsampler = modeling.Qwen3OmniMoeCode2Wav(decoder_config(checkpoint, hidden_size=latent, num_hidden_layers=0))
    return bundle(
        quantizer=bundle(rvq_first=quantizer(1), rvq_rest=quantizer(config.num_quantizers - 1)),
        pre_conv=modeling.Qwen3OmniMoeCausalConvNet(width, latent, 3),
        pre_transformer=transformer,
        upsample=upsampler.upsample,
        decoder=upsampler.decoder,
    )


def build_vocoder(checkpoint: Checkpoint, replica: Replica) -> VocoderStage:
    model = replica.load(codec_of(checkpoint), lambda: decoder_modules(checkpoint), "decoder.")
    transformer = model.pre_transformer
    parts = Code2WavParts(
        transformer.config,
        _code_table(model.quantizer).to(replica.dtype),
        before=[model.pre_conv, transformer.input_proj],
        transformer=transformer,
        after=[transformer.output_proj, *model.upsample, *model.decoder],
        trims_start=False,
    )
    graphs = replica.graphs()
    sample_rate = codec_config(checkpoint)["output_sample_rate"]
    return VocoderStage(replica.pool, Code2Wav(parts, sample_rate, graphs), graphs)


def _code_table(quantizer: Any) -> torch.Tensor:
    """One table for all the codebooks, with the projection that follows each sum of codes folded into it."""
    tables = []
    for half in (quantizer.rvq_first, quantizer.rvq_rest):
        output_weight = half.output_proj.weight[..., 0].float()
        for layer in half.vq.layers:
            codebook = layer._codebook
            embeddings = codebook.embedding_sum.float() / codebook.cluster_usage.float().clamp(min=1e-5)[:, None]
            tables.append(embeddings @ output_weight.T)
    return torch.cat(tables)
