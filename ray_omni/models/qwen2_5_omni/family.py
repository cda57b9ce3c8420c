"""Qwen2.5-Omni's stages."""

import math
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from transformers.models.qwen2_5_omni import modeling_qwen2_5_omni as modeling

from ray_omni.engines.footprint import Footprint
from ray_omni.engines.prompt import Prompt
from ray_omni.engines.settings import EngineSettings, SplitEngineSettings
from ray_omni.models.qwen2_5_omni.reference import Qwen25Reference
from ray_omni.models.qwen2_5_omni.talker import Qwen25Talker
from ray_omni.models.qwen2_5_omni.thinker import Qwen25Thinker
from ray_omni.models.qwen2_5_omni.token2wav import Token2Wav, Token2WavSettings, working_bytes
from ray_omni.models.shared.qwen_omni.family import QwenFamily
from ray_omni.models.shared.qwen_omni.speech import MOST_FRAMES, SAMPLE_RATE, QwenSpeech, thinker_embeddings
from ray_omni.parts.replica import Replica
from ray_omni.parts.sizing import parameters
from ray_omni.parts.stage_spec import StageSpec
from ray_omni.pipeline.protocol.request import Sampling
from ray_omni.pipeline.settings import Settings
from ray_omni.stages.talker import TalkerStage
from ray_omni.stages.vocoder import VocoderStage

_TALKER_DEFAULTS = Sampling(temperature=0.9, top_k=40, top_p=0.8, repetition_penalty=1.05, max_tokens=MOST_FRAMES)
#: The published configs name the DiT's sizes as on the left, and transformers reads them as on the right.
_DIT_KEYS = {"dim": "hidden_size", "depth": "num_hidden_layers", "heads": "num_attention_heads"}


class Qwen25Omni(QwenFamily):
    thinker_class = Qwen25Thinker
    reference_class = Qwen25Reference
    vocoder_prefix = "token2wav."

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        stored = self.checkpoint.json("config.json").get("token2wav_config", {}).get("dit_config", {})
        for published, expected in _DIT_KEYS.items():
            if published in stored and expected not in stored:
                setattr(self.config.token2wav_config.dit_config, expected, stored[published])

    def speech_stages(self) -> list[StageSpec]:
        talker = self.settings.stage_settings("talker", SplitEngineSettings)
        vocoder = self.settings.stage_settings("vocoder", Token2WavSettings)
        return [
            StageSpec("talker", talker, self._build_talker, self._talker_footprint),
            StageSpec("vocoder", vocoder, self._build_vocoder, self._vocoder_footprint),
        ]

    def speech(self) -> QwenSpeech:
        default_first = sorted(self._speakers, key=lambda name: name != "Chelsie")
        return QwenSpeech(default_first, self._frame_samples(), _TALKER_DEFAULTS, _mark_captured)

    @cached_property
    def _speakers(self) -> dict[str, dict[str, Any]]:
        return torch.load(self.checkpoint.path("spk_dict.pt"), map_location="cpu", weights_only=True)

    def _frame_samples(self) -> int:
        config = self.config.token2wav_config
        return config.dit_config.repeats * math.prod(config.bigvgan_config.upsample_rates)

    def _talker_footprint(self, replica: Replica[EngineSettings]) -> Footprint:
        config = self.config.talker_config
        build = partial(modeling.Qwen2_5OmniTalkerForConditionalGeneration, config)
        return self.talker_footprint(build, config, replica)

    def _vocoder_footprint(self, replica: Replica[Token2WavSettings]) -> Footprint:
        config = self.config.token2wav_config
        weights = parameters(partial(modeling.Qwen2_5OmniToken2WavModel, config)) * torch.float32.itemsize
        return Footprint(weights, working_bytes(config, replica.settings))

    def _build_talker(self, replica: Replica[EngineSettings]) -> TalkerStage:
        embeddings = thinker_embeddings(self.checkpoint, self.config, replica)
        frame_seconds = self._frame_samples() / SAMPLE_RATE
        talker = Qwen25Talker(self.checkpoint, self.config, embeddings, self._speakers, frame_seconds, replica)
        return TalkerStage(replica.pool, talker, replica.settings, replica.graphs())

    def _build_vocoder(self, replica: Replica[Token2WavSettings]) -> VocoderStage:
        # The DiT's integration needs float32, whatever the other stages use.
        graphs = replace(replica, dtype=torch.float32).graphs()
        build = partial(modeling.Qwen2_5OmniToken2WavModel, self.config.token2wav_config)
        model = self.checkpoint.load(build, self.vocoder_prefix, replica.device, torch.float32)
        vocoder = Token2Wav(model, self._speakers, replica.settings, SAMPLE_RATE, graphs)
        return VocoderStage(replica.pool, vocoder, graphs)


def _mark_captured(prompt: Prompt) -> int:
    """The talker reads a hidden state for every token, and then two positions of its own."""
    prompt.captured_positions = list(range(len(prompt.token_ids)))
    prompt.captures_answer = True
    return len(prompt.token_ids) + 2
