"""Qwen3-TTS's talker: a dense Qwen3 decoder, each of whose inputs is a token of text plus a frame."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import Qwen3Config, Qwen3Model

from ray_omni.engines.torch.decoder import Decoder, FusedDecoder
from ray_omni.engines.torch.graphs import Graphs
from ray_omni.engines.torch.linear import masked_head, projection
from ray_omni.engines.torch.transfer import upload
from ray_omni.loading.checkpoint import Checkpoint
from ray_omni.models.qwen3_tts.codec import bundle, decoder_config
from ray_omni.models.qwen3_tts.config import codec_config, model_config
from ray_omni.models.qwen3_tts.prompts import TextReader
from ray_omni.models.qwen3_tts.sampling import predictor_defaults
from ray_omni.models.shared.qwen3_codec.code2wav import frame_samples, frames_remembered
from ray_omni.models.shared.qwen3_codec.code_predictor import CONTROL_CODES, CodePredictor
from ray_omni.parts.replica import Replica
from ray_omni.pipeline.protocol.request import Sampling
from ray_omni.stages.reader import ReaderParams, ReaderStage
from ray_omni.text.passages import Passages

_SIZES = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim"
_LAYER_KEYS = [*_SIZES.split(), "rms_norm_eps", "rope_theta", "attention_bias"]
_WINDOW_KEYS = ["use_sliding_window", "sliding_window", "max_window_layers", "layer_types"]


def _layers(config: dict[str, Any], **tables: nn.Module) -> nn.Module:
    """The config names M-RoPE, which is plain RoPE where all three axes count alike, as they do here."""
    model = Qwen3Model(Qwen3Config(vocab_size=1, **{key: config[key] for key in _LAYER_KEYS + _WINDOW_KEYS}))
    return bundle(layers=model.layers, norm=model.norm, rotary_emb=model.rotary_emb, **tables)


def talker_modules(config: dict[str, Any]) -> Any:
    """Under the checkpoint's names."""
    own = config["talker_config"]
    inner = config["talker_config"]["code_predictor_config"]
    width = own["hidden_size"]
    text_width = own["text_hidden_size"]
    others = range(own["num_code_groups"] - 1)
    predictor = bundle(
        model=_layers(inner, codec_embedding=nn.ModuleList(nn.Embedding(inner["vocab_size"], width) for _ in others)),
        lm_head=nn.ModuleList(nn.Linear(inner["hidden_size"], inner["vocab_size"], bias=False) for _ in others),
    )
    if inner["hidden_size"] != width:
        predictor.small_to_mtp_projection = nn.Linear(width, inner["hidden_size"])
    codes = nn.Embedding(own["vocab_size"], width)
    text = nn.Embedding(own["text_vocab_size"], text_width)
    # A talker that has a sliding window uses it in every layer.
    windows = {"max_window_layers": 0, "layer_types": None}
    return bundle(
        model=_layers(own | windows, codec_embedding=codes, text_embedding=text),
        text_projection=bundle(linear_fc1=nn.Linear(text_width, text_width), linear_fc2=nn.Linear(text_width, width)),
        codec_head=nn.Linear(width, own["vocab_size"], bias=False),
        code_predictor=predictor,
    )


class Qwen3TtsTalker:
    least_frames = 2

    def __init__(self, checkpoint: Checkpoint, replica: Replica, graphs: Graphs) -> None:
        config = model_config(checkpoint)
        codec = decoder_config(checkpoint)
        kernels = replica.kernels
        own = config["talker_config"]
        model = replica.load(checkpoint, lambda: talker_modules(config), "talker.")
        self.decoder: Decoder = FusedDecoder(kernels, model.model)
        sampling = predictor_defaults(checkpoint)
        self._predictor = CodePredictor(model.code_predictor, model.model.codec_embedding.weight, graphs, sampling)
        self.context = own["max_position_embeddings"]
        self.frame_samples = frame_samples(codec)
        self.vocoder_reach = frames_remembered(codec)
        self.frame_seconds = self.frame_samples / codec_config(checkpoint)["output_sample_rate"]
        self.opening_frame = self._predictor.lone_code(own["codec_bos_id"])
        self.pad_frame = self._predictor.lone_code(own["codec_pad_id"])
        self.end_token = config["tts_eos_token_id"]
        self.pad_token = config["tts_pad_token_id"]
        self.stop_codes = [own["codec_eos_token_id"]]
        self._kernels = kernels
        self._reader = TextReader(checkpoint)
        self._table = model.model.text_embedding.weight
        self._from_text = [projection(kernels, layer) for layer in model.text_projection.children()]
        codes = torch.arange(own["vocab_size"])
        allowed = (codes < len(codes) - CONTROL_CODES) | (codes == self.stop_codes[0])
        self.head = masked_head(kernels, model.codec_head, allowed)

    def passages(self, params: ReaderParams) -> Passages:
        return self._reader.passages(params.passage_tokens, params.code_notice)

    def prompt_inputs(self, params: ReaderParams) -> torch.Tensor:
        device = self._kernels.device
        tokens, codes = zip(*params.prompt, strict=True)
        frames = upload(list(map(self._predictor.lone_code, codes)), device)
        x = self.speech_inputs(frames, upload(tokens, device), None)
        if params.speaker:
            # The position before the last one has no code, and takes the clone's embedding.
            x[-2] += upload(params.speaker, device, np.float32)
        return x

    def speech_inputs(
        self, frames: torch.Tensor, tokens: torch.Tensor, hidden_states: torch.Tensor | None
    ) -> torch.Tensor:
        x = self._kernels.linear(self._kernels.embed(self._table, tokens), self._from_text[0], silu=True)
        return self._kernels.linear(x, self._from_text[1], self._predictor.embed(frames))

    def complete_frames(
        self, hidden: torch.Tensor, first: torch.Tensor, samplings: Sequence[Sampling], positions: Sequence[int]
    ) -> torch.Tensor:
        return self._predictor(hidden, first, samplings, positions)


def build_talker(checkpoint: Checkpoint, replica: Replica) -> ReaderStage:
    graphs = replica.graphs()
    return ReaderStage(replica.pool, Qwen3TtsTalker(checkpoint, replica, graphs), replica.settings, graphs)
