"""Some Piper voices, as one part."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Annotated

from pydantic import Field

from ray_omni.common.errors import ConfigError
from ray_omni.models.piper.names import HUB
from ray_omni.models.piper.talker import PiperTalker
from ray_omni.models.piper.vocoder import PiperVocoder
from ray_omni.models.piper.voice_file import FRAME_SAMPLES, VoiceChoice, VoiceFile, choices
from ray_omni.parts.part import PartConfig
from ray_omni.parts.plans.clauses import CLAUSE_OPTIONS, plan_clauses
from ray_omni.parts.replica import Replica
from ray_omni.parts.stage_spec import StageSpec
from ray_omni.parts.voice import Voice
from ray_omni.pipeline.control.model_info import ModelInfo
from ray_omni.pipeline.protocol.graph import INGRESS, Plan
from ray_omni.pipeline.protocol.request import Request
from ray_omni.pipeline.settings import Pool, ReadBy
from ray_omni.stages.clause_talker import ClauseTalker
from ray_omni.stages.vocoder import VocoderStage

_DEFAULT_VOICES = ("en_US-ljspeech-medium", "en_US-john-medium")


class PiperSettings(Pool):
    #: Each voice's name, or the path of its .onnx file. The first is the default.
    voices: Annotated[tuple[str, ...], Field(min_length=1), ReadBy(INGRESS, "vocoder")] = _DEFAULT_VOICES


class Piper(Voice):
    """The model is either the default voice, to which `voices` adds, or the hub's collection, from which it picks."""

    def __init__(self, config: PartConfig) -> None:
        super().__init__(config)
        if config.settings.dtype and not config.named_in:
            raise ConfigError("dtype: this model has no such setting")
        self._talker_settings = config.stage_settings("talker", PiperSettings)
        self._vocoder_settings = config.stage_settings("vocoder", Pool)

    @cached_property
    def voices(self) -> list[VoiceFile]:
        # This maps each voice to the config key that names it.
        keys = {}
        if self.config.model != HUB:
            keys[self.config.model] = self.config.key
        if not keys or "voices" in self._talker_settings.model_fields_set:
            for name in self._talker_settings.voices:
                keys.setdefault(name, "stages.talker.voices")
        revision = self.config.settings.revision_of(HUB) or self.config.revision
        return [VoiceFile(name, key, revision) for name, key in keys.items()]

    @cached_property
    def sample_rate(self) -> int:
        rates = {voice.sample_rate for voice in self.voices}
        if len(rates) > 1:
            raise ConfigError(f"stages.talker.voices: all need one sample rate, but they have {sorted(rates)}")
        return rates.pop()

    @cached_property
    def _choices(self) -> dict[str, VoiceChoice]:
        return choices(self.voices)

    def stages(self) -> list[StageSpec]:
        return [
            StageSpec("talker", self._talker_settings, self._build_talker),
            StageSpec("vocoder", self._vocoder_settings, self._build_vocoder),
        ]

    def describe(self, info: ModelInfo) -> ModelInfo:
        return replace(
            info,
            abilities=info.abilities | {"speech"},
            voices=tuple(self._choices),
            sample_rate=self.sample_rate,
            speech_options=CLAUSE_OPTIONS,
        )

    def check_files(self) -> None:
        _ = self.sample_rate  # Finding it reads and checks every voice's config.

    def commits(self) -> dict[str, str]:
        return {name: commit for voice in self.voices for name, commit in voice.commit().items()}

    def download(self) -> None:
        for voice in self.voices:
            voice.file(".onnx")

    def plan_speaking(self, request: Request, is_whole: bool, then: Callable[[Plan], Plan]) -> Plan:
        assert request.voice
        script = self._choices[request.voice].voice.script
        return then(plan_clauses(request, is_whole, script, self.config.settings.flow, self.sample_rate, FRAME_SAMPLES))

    def _build_talker(self, replica: Replica[PiperSettings]) -> ClauseTalker:
        return ClauseTalker(replica.pool, PiperTalker(self.voices, self.sample_rate, replica.threads))

    def _build_vocoder(self, replica: Replica[Pool]) -> VocoderStage:
        return VocoderStage(replica.pool, PiperVocoder(self.voices, self.sample_rate, replica.threads))
