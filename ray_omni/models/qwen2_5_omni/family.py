import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import torch
from transformers.models.qwen2_5_omni import modeling_qwen2_5_omni as modeling

from ray_omni.models.checkpoint import Checkpoint
from ray_omni.models.family import Replica
from ray_omni.models.qwen.family import SAMPLE_RATE, QwenFamily, word_table
from ray_omni.models.qwen.prompts import MediaRules
from ray_omni.models.qwen2_5_omni.reference import Qwen25Reference
from ray_omni.models.qwen2_5_omni.talker import Qwen25Talker
from ray_omni.models.qwen2_5_omni.token2wav import Token2Wav
from ray_omni.pipeline.protocol.messages import Prompt
from ray_omni.pipeline.protocol.request import Message, Sampling
from ray_omni.pipeline.settings import Settings
from ray_omni.pipeline.worker.stage import Stage
from ray_omni.stages.talker import TalkerStage
from ray_omni.stages.vocoder import VocoderStage

#: The talker was trained under this system prompt, and transformers warns that speech may suffer without it.
_SPEAKING_PROMPT = (
    "You are Qwen, a virtual human developed by the Qwen Team, Alibaba Group, capable of perceiving auditory and "
    "visual inputs, as well as generating text and speech."
)
#: The published configs' names for the DiT's sizes.
_OLDER_DIT_KEYS = {"dim": "hidden_size", "depth": "num_hidden_layers", "heads": "num_attention_heads"}


class Qwen25Omni(QwenFamily):
    thinker_classes = (
        modeling.Qwen2_5OmniThinkerTextModel,
        modeling.Qwen2_5OmniAudioEncoder,
        modeling.Qwen2_5OmniVisionEncoder,
    )
    reference_class = Qwen25Reference
    unused_keys = ("listener", "talker.voices", "talker.first_audio")
    gpu_shares: ClassVar = {"thinker": 0.65, "talker": 0.2, "vocoder": 0.15}

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        super().__init__(checkpoint, settings)
        sound = self.config.token2wav_config
        stored = checkpoint.json("config.json").get("token2wav_config", {}).get("dit_config", {})
        for older, newer in _OLDER_DIT_KEYS.items():
            if older in stored and newer not in stored:
                setattr(sound.dit_config, newer, stored[older])
        self.frame_seconds = sound.dit_config.repeats * math.prod(sound.bigvgan_config.upsample_rates) / SAMPLE_RATE
        self.capture_layer = -1 if "talker" in self.stages else None
        self.defaults["talker"] = Sampling(
            temperature=0.9, top_k=40, top_p=0.8, repetition_penalty=1.05, max_tokens=4096
        )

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

    def reading_messages(self, text: str) -> list[Message]:
        return [Message("system", _SPEAKING_PROMPT), *super().reading_messages(text)]

    def plan_handoff(self, prompt: Prompt) -> None:
        prompt.captured_positions = list(range(len(prompt.token_ids)))
        prompt.captures_answer = True
        prompt.talker_length = len(prompt.token_ids) + 2

    def speech_stage(self, replica: Replica) -> Stage:
        if replica.name != "vocoder":
            words = word_table(self.checkpoint, self.config, replica)
            talker = Qwen25Talker(self.checkpoint, self.config, words, self._speakers, self.frame_seconds, replica)
            return TalkerStage(replica.name, talker, replica.pool, replica.graphs())
        # The DiT's integration needs float32, whatever the other stages use.
        config, graphs = self.config.token2wav_config, replace(replica, dtype=torch.float32).graphs()
        model = self.checkpoint.load(
            lambda: modeling.Qwen2_5OmniToken2WavModel(config), "token2wav.", replica.device, torch.float32
        )
        return VocoderStage(Token2Wav(model, self._speakers, self.settings.stages.vocoder, SAMPLE_RATE, graphs), graphs)
