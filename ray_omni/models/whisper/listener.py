"""Whisper as a listener.

Every replica of a cascade imports this file. transformers takes seconds to import, so it is imported late.
"""

from functools import cached_property
from typing import Annotated, Literal

import torch

from ray_omni.engines.footprint import Footprint
from ray_omni.engines.settings import GraphSettings
from ray_omni.kernels.operands import BLOCK_SIZE
from ray_omni.models.whisper.recogniser import WhisperRecogniser
from ray_omni.models.whisper.vocabulary import MULTILINGUAL_SIZE
from ray_omni.parts.listener import Listener
from ray_omni.parts.replica import Replica
from ray_omni.parts.sizing import layer_bytes
from ray_omni.pipeline.settings import ReadBy


class WhisperSettings(GraphSettings):
    #: How the decoder's weights are rounded, on a CPU.
    quantization: Annotated[Literal["int8"] | None, ReadBy()] = "int8"
    #: Whether the encoder takes what the clip needs, or 30 s. None fits on a CPU, and is full on a GPU.
    window: Annotated[Literal["fit", "full"] | None, ReadBy()] = None


class Whisper(Listener):
    settings_type = WhisperSettings

    @cached_property
    def why_no_translation(self) -> str | None:
        """Every checkpoint has the token that asks for a translation, but some were never trained on it."""
        config = self.checkpoint.json("config.json")
        cure = "Serve one such as whisper-large-v3"
        if config["vocab_size"] < MULTILINGUAL_SIZE:
            return f"it knows only English. {cure}"
        # Turbo and Distil-Whisper keep a few of the decoder's layers, which their makers trained again.
        if config["decoder_layers"] < config["encoder_layers"]:
            cause = "a turbo or distilled Whisper is trained only to transcribe, and answers in the spoken language"
            return f"{cause}. {cure}"
        return None

    def build_recogniser(self, replica: Replica[WhisperSettings]) -> WhisperRecogniser:
        on_cpu = replica.device.type == "cpu"
        window = replica.settings.window or ("fit" if on_cpu else "full")
        quantization = replica.settings.quantization if on_cpu else None
        return WhisperRecogniser(self.checkpoint, replica.graphs(), quantization, fits_window=window == "fit")

    def footprint(self, replica: Replica[WhisperSettings]) -> Footprint:
        from transformers import WhisperConfig, WhisperForConditionalGeneration

        config = self.checkpoint.pretrained(WhisperConfig)
        value_bytes = replica.dtype.itemsize
        with torch.device("meta"):
            weights = WhisperForConditionalGeneration(config).num_parameters() * value_bytes

        # The KV cache has a fixed size: each row holds a whole window's sound and text, each in whole blocks.
        rows = WhisperRecogniser.rows
        positions = config.max_source_positions + config.max_target_positions
        cache = rows * (positions + 2 * BLOCK_SIZE) * 2 * config.decoder_layers * config.d_model * value_bytes
        activations = layer_bytes(rows * positions, config.d_model, config.encoder_ffn_dim, replica.dtype)
        return Footprint(weights, cache + activations, suits_cpu=True)
