import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from transformers.models.qwen2_5_omni import modeling_qwen2_5_omni as modeling

from ray_omni.engines.footprint import Footprint
from ray_omni.engines.prompt import Prompt
from ray_omni.engines.settings import SplitEngineSettings
from ray_omni.models.family import StageSpec
from ray_omni.models.qwen.family import QwenFamily
from ray_omni.models.qwen.prompts import MediaRules
from ray_omni.models.qwen.speech import SAMPLE_RATE, thinker_embeddings
from ray_omni.models.qwen2_5_omni.reference import Qwen25Reference
from ray_omni.models.qwen2_5_omni.system_prompt import with_trained_prompt
from ray_omni.models.qwen2_5_omni.talker import Qwen25Talker
from ray_omni.models.qwen2_5_omni.token2wav import Token2Wav, Token2WavSettings, working_bytes
from ray_omni.models.replica import Replica
from ray_omni.models.sizing import parameters
from ray_omni.pipeline.protocol.request import Message, Sampling
from ray_omni.pipeline.settings import Settings
from ray_omni.stages.talker import TalkerStage
from ray_omni.stages.vocoder import VocoderStage

#: The published configs' names for the DiT's sizes.
_OLDER_DIT_KEYS = {"dim": "hidden_size", "depth": "num_hidden_layers", "heads": "num_attention_heads"}


class Qwen25Omni(QwenFamily):
    thinker_classes = (
        modeling.Qwen2_5OmniThinkerTextModel,
        modeling.Qwen2_5OmniAudioEncoder,
        modeling.Qwen2_5OmniVisionEncoder,
    )
    vocoder_prefix = "token2wav."
    talker_defaults = Sampling(temperature=0.9, top_k=40, top_p=0.8, repetition_penalty=1.05, max_tokens=4096)

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        stored = self.checkpoint.json("config.json").get("token2wav_config", {}).get("dit_config", {})
        for older, newer in _OLDER_DIT_KEYS.items():
            if older in stored and newer not in stored:
                setattr(self.config.token2wav_config.dit_config, newer, stored[older])
        stages = [self.thinker_stage()]
        if self.speaks:
            self.capture_layer = -1
            talker = self.stage_settings("talker", SplitEngineSettings)
            vocoder = self.stage_settings("vocoder", Token2WavSettings)
            stages += [
                StageSpec("talker", talker, self._build_talker, self._talker_footprint),
                StageSpec("vocoder", vocoder, self._build_vocoder, self._vocoder_footprint),
            ]
        self.declare(*stages)

    @cached_property
    def _speakers(self) -> dict[str, dict[str, Any]]:
        return torch.load(self.checkpoint.path("spk_dict.pt"), map_location="cpu", weights_only=True)

    def media_rules(self) -> MediaRules:
        thinker = self.config.thinker_config
        return MediaRules(
            audio_tokens=lambda frames: math.ceil(frames / 2) // 2,
            audio_padding=1600,
            turn_length=int(thinker.position_id_per_seconds * thinker.seconds_per_chunk),
            whole_positions=True,
        )

    def voices(self) -> Sequence[str]:
        return sorted(self._speakers, key=lambda name: name != "Chelsie")

    def speaking_messages(self, messages: Sequence[Message]) -> Sequence[Message]:
        return with_trained_prompt(messages)

    def frame_samples(self) -> int:
        sound = self.config.token2wav_config
        return sound.dit_config.repeats * math.prod(sound.bigvgan_config.upsample_rates)

    def mark_captured(self, prompt: Prompt) -> int:
        """The talker reads a hidden state for every token, and then two positions of its own."""
        prompt.captured_positions, prompt.captures_answer = list(range(len(prompt.token_ids))), True
        return len(prompt.token_ids) + 2

    def reference(self, device: torch.device) -> Qwen25Reference:
        return Qwen25Reference(self.checkpoint, device, self.dtype_on(device))

    def _talker_footprint(self, replica: Replica) -> Footprint:
        own = self.config.talker_config
        return self.talker_footprint(partial(modeling.Qwen2_5OmniTalkerForConditionalGeneration, own), own, replica)

    def _vocoder_footprint(self, replica: Replica) -> Footprint:
        sound = self.config.token2wav_config
        weights = parameters(partial(modeling.Qwen2_5OmniToken2WavModel, sound)) * torch.float32.itemsize
        return Footprint(weights, working_bytes(sound, replica.settings))

    def _build_talker(self, replica: Replica) -> TalkerStage:
        embeddings = thinker_embeddings(self.checkpoint, self.config, replica)
        seconds = self.frame_samples() / SAMPLE_RATE
        talker = Qwen25Talker(self.checkpoint, self.config, embeddings, self._speakers, seconds, replica)
        return TalkerStage(replica.pool, talker, replica.settings, replica.graphs())

    def _build_vocoder(self, replica: Replica) -> VocoderStage:
        # The DiT's integration needs float32, whatever the other stages use.
        graphs = replace(replica, dtype=torch.float32).graphs()
        build = partial(modeling.Qwen2_5OmniToken2WavModel, self.config.token2wav_config)
        model = self.checkpoint.load(build, self.vocoder_prefix, replica.device, torch.float32)
        vocoder = Token2Wav(model, self._speakers, replica.settings, SAMPLE_RATE, graphs)
        return VocoderStage(replica.pool, vocoder, graphs)
