import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from transformers.models.qwen3_omni_moe import modeling_qwen3_omni_moe as modeling

from ray_omni.engines.footprint import Footprint
from ray_omni.engines.prompt import Prompt
from ray_omni.engines.settings import GraphSettings, SplitEngineSettings
from ray_omni.models.family import StageSpec
from ray_omni.models.qwen.family import QwenFamily
from ray_omni.models.qwen.prompts import MediaRules
from ray_omni.models.qwen3_omni.code2wav import frame_samples
from ray_omni.models.qwen3_omni.footprints import code2wav_footprint, predictor_bytes
from ray_omni.models.qwen3_omni.reference import Qwen3Reference
from ray_omni.models.qwen3_omni.stages import build_talker, build_vocoder
from ray_omni.models.qwen3_omni.talker import OPENING_LENGTH, user_positions
from ray_omni.models.replica import Replica
from ray_omni.pipeline.protocol.request import Sampling
from ray_omni.pipeline.settings import Settings


class Qwen3TalkerSettings(SplitEngineSettings):
    first_audio: bool = False


class Qwen3Omni(QwenFamily):
    thinker_classes = (
        modeling.Qwen3OmniMoeThinkerTextModel,
        modeling.Qwen3OmniMoeAudioEncoder,
        modeling.Qwen3OmniMoeVisionEncoder,
    )
    vocoder_prefix = "code2wav."
    talker_defaults = Sampling(temperature=0.9, top_k=50, repetition_penalty=1.05, max_tokens=4096)

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        stages, model = [self.thinker_stage()], (self.checkpoint, self.config)
        if self.speaks:
            self.capture_layer = self.config.talker_config.accept_hidden_layer
            talker = self.stage_settings("talker", Qwen3TalkerSettings)
            vocoder = self.stage_settings("vocoder", GraphSettings)
            build = partial(build_talker, *model, first_audio=talker.first_audio)
            stages += [
                StageSpec("talker", talker, build, self._talker_footprint),
                StageSpec("vocoder", vocoder, partial(build_vocoder, *model), self._vocoder_footprint),
            ]
        self.declare(*stages)

    def media_rules(self) -> MediaRules:
        window = 2 * self.config.thinker_config.audio_config.n_window

        def audio_tokens(frames: int) -> int:
            # Three convolutions halve each window, rounding up.
            return frames // window * math.ceil(window / 8) + math.ceil(frames % window / 8)

        return MediaRules(audio_tokens, audio_padding=None, turn_length=None, whole_positions=False)

    def voices(self) -> Sequence[str]:
        return sorted(map(str.capitalize, self.config.talker_config.speaker_id), key=lambda name: name != "Ethan")

    def frame_samples(self) -> int:
        return frame_samples(self.config.code2wav_config)

    def mark_captured(self, prompt: Prompt) -> int:
        """The talker reads the user's turns: text by its token ids, and media by the thinker's hidden states."""
        kept = user_positions(prompt.token_ids, self.config)
        prompt.captured_positions = sorted({n for item in prompt.media for n in item.indices}.intersection(kept))
        return len(kept) + OPENING_LENGTH

    def reference(self, device: torch.device) -> Qwen3Reference:
        return Qwen3Reference(self.checkpoint, device, self.dtype_on(device))

    def _talker_footprint(self, replica: Replica) -> Footprint:
        config = self.config.talker_config
        build = partial(modeling.Qwen3OmniMoeTalkerForConditionalGeneration, config)
        own = self.talker_footprint(build, config.text_config, replica)
        own = replace(own, stepping=own.stepping + predictor_bytes(config.code_predictor_config, replica))
        if not getattr(replica.settings, "first_audio", False):
            return own
        vocoder = self._vocoder_footprint(replica)
        return replace(own, weights=own.weights + vocoder.weights, stepping=own.stepping + vocoder.stepping)

    def _vocoder_footprint(self, replica: Replica) -> Footprint:
        config = self.config.code2wav_config
        return code2wav_footprint(config, partial(modeling.Qwen3OmniMoeCode2Wav, config), replica)
