"""Qwen3-Omni's stages."""

from dataclasses import replace
from functools import partial
from typing import Annotated

from transformers.models.qwen3_omni_moe import modeling_qwen3_omni_moe as modeling

from ray_omni.engines.footprint import Footprint
from ray_omni.engines.prompt import Prompt
from ray_omni.engines.settings import EngineSettings, GraphSettings, SplitEngineSettings
from ray_omni.models.qwen3_omni.reference import Qwen3Reference
from ray_omni.models.qwen3_omni.stages import build_talker, build_vocoder
from ray_omni.models.qwen3_omni.talker import OPENING_LENGTH, user_positions
from ray_omni.models.qwen3_omni.thinker import Qwen3Thinker
from ray_omni.models.shared.qwen3_codec.code2wav import frame_samples
from ray_omni.models.shared.qwen3_codec.footprints import code2wav_footprint, predictor_bytes
from ray_omni.models.shared.qwen_omni.family import QwenFamily
from ray_omni.models.shared.qwen_omni.speech import MOST_FRAMES, QwenSpeech
from ray_omni.parts.replica import Replica
from ray_omni.parts.stage_spec import StageSpec
from ray_omni.pipeline.protocol.request import Sampling
from ray_omni.pipeline.settings import ReadBy

_TALKER_DEFAULTS = Sampling(temperature=0.9, top_k=50, repetition_penalty=1.05, max_tokens=MOST_FRAMES)


class Qwen3TalkerSettings(SplitEngineSettings):
    #: Whether the talker also loads the vocoder, and decodes each request's first frame itself.
    first_audio: Annotated[bool, ReadBy()] = False


class Qwen3Omni(QwenFamily):
    thinker_class = Qwen3Thinker
    reference_class = Qwen3Reference
    vocoder_prefix = "code2wav."

    def speech_stages(self) -> list[StageSpec]:
        talker = self.settings.stage_settings("talker", Qwen3TalkerSettings)
        vocoder = self.settings.stage_settings("vocoder", GraphSettings)
        talker_builder = partial(build_talker, self.checkpoint, self.config, first_audio=talker.first_audio)
        vocoder_builder = partial(build_vocoder, self.checkpoint, self.config)
        return [
            StageSpec("talker", talker, talker_builder, self._talker_footprint),
            StageSpec("vocoder", vocoder, vocoder_builder, self._vocoder_footprint),
        ]

    def speech(self) -> QwenSpeech:
        names = [name.capitalize() for name in self.config.talker_config.speaker_id]
        default_first = sorted(names, key=lambda name: name != "Ethan")
        samples = frame_samples(self.config.code2wav_config)
        return QwenSpeech(default_first, samples, _TALKER_DEFAULTS, self._mark_captured)

    def _mark_captured(self, prompt: Prompt) -> int:
        """The talker reads the user's turns: text by its token ids, and media by the thinker's hidden states."""
        read = user_positions(prompt.token_ids, self.config)
        of_media = {index for item in prompt.media for index in item.indices}
        prompt.captured_positions = sorted(of_media.intersection(read))
        return len(read) + OPENING_LENGTH

    def _talker_footprint(self, replica: Replica[EngineSettings]) -> Footprint:
        config = self.config.talker_config
        build = partial(modeling.Qwen3OmniMoeTalkerForConditionalGeneration, config)
        footprint = self.talker_footprint(build, config.text_config, replica)
        weights = footprint.weights
        stepping = footprint.stepping + predictor_bytes(config.code_predictor_config, replica)
        # A prefill pool has other settings, and never loads the vocoder.
        if isinstance(replica.settings, Qwen3TalkerSettings) and replica.settings.first_audio:
            vocoder = self._vocoder_footprint(replica)
            weights += vocoder.weights
            stepping += vocoder.stepping
        return replace(footprint, weights=weights, stepping=stepping)

    def _vocoder_footprint(self, replica: Replica[GraphSettings]) -> Footprint:
        config = self.config.code2wav_config
        return code2wav_footprint(config, partial(modeling.Qwen3OmniMoeCode2Wav, config), replica)
