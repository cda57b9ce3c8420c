"""What the Qwen omni families share. Their talkers read the thinker's hidden states, so they are not separate parts."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import nn

from ray_omni.engines.footprint import Footprint
from ray_omni.engines.settings import EngineSettings
from ray_omni.media.items import Audio
from ray_omni.models.shared.qwen_omni.frontend import QwenFrontend
from ray_omni.models.shared.qwen_omni.reference import QwenReference
from ray_omni.models.shared.qwen_omni.speech import MOST_FRAMES, QwenSpeech
from ray_omni.models.shared.qwen_omni.thinker import QwenThinker
from ray_omni.models.shared.qwen_omni.verification import QwenVerification
from ray_omni.parts.family import Family
from ray_omni.parts.part import PartConfig
from ray_omni.parts.replica import Replica
from ray_omni.parts.sizing import decoder_footprint, parameters
from ray_omni.parts.stage_spec import StageSpec
from ray_omni.parts.verification import Verification
from ray_omni.pipeline.protocol.request import Request
from ray_omni.pipeline.settings import Settings


class QwenFamily(Family):
    thinker_class: ClassVar[type[QwenThinker]]
    reference_class: ClassVar[type[QwenReference]]
    #: How the names of the vocoder's tensors begin in the checkpoint.
    vocoder_prefix: ClassVar[str]

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.thinker = self.thinker_class(PartConfig(settings, settings.model))
        self.parts = [self.thinker]
        self.config = self.thinker.model_config
        #: Some checkpoints have no talker and no vocoder.
        self.speaks: bool = self.config.enable_audio_output
        speech_stages = self.speech_stages() if self.speaks else []
        self.declare(*self.thinker.stages(), *speech_stages)

    @abstractmethod
    def speech_stages(self) -> Sequence[StageSpec]:
        """The talker and the vocoder."""

    @abstractmethod
    def speech(self) -> QwenSpeech:
        """What the frontend must know of the talker and the vocoder."""

    def frontend(self) -> QwenFrontend:
        return QwenFrontend(self.thinker, self.speech() if self.speaks else None)

    def check_files(self) -> None:
        super().check_files()
        if self.thinker.scheme and self.speaks:
            # These are loaded by our own code, whichever engine the thinker runs on.
            for prefix in ("thinker.model.embed_tokens.", "talker.", self.vocoder_prefix):
                self.checkpoint.check_readable(prefix)

    def warm_ups(self) -> list[Request | Audio]:
        return [self.thinker.warm_up(self.speaks)]

    def example(self, url: str) -> str:
        return self.thinker.example(url, self.speaks)

    def verifications(self) -> list[Verification]:
        return [QwenVerification(self.thinker, self.speech() if self.speaks else None, self.reference_class)]

    def reference(self, device: torch.device) -> QwenReference:
        return self.reference_class(self.checkpoint, device, self.dtype_on(device))

    def talker_footprint(
        self, build: Callable[[], nn.Module], config: Any, replica: Replica[EngineSettings]
    ) -> Footprint:
        text = self.config.thinker_config.text_config
        value_bytes = replica.dtype.itemsize
        # The talker has its own copy of the thinker's embeddings.
        weights = (parameters(build) + text.vocab_size * text.hidden_size) * value_bytes
        footprint = decoder_footprint(config, replica, weights, self.thinker.media_tokens + MOST_FRAMES)
        # A whole prompt is projected at once, from the thinker's width.
        return replace(footprint, encoding=4 * self.thinker.max_positions * text.hidden_size * value_bytes)
