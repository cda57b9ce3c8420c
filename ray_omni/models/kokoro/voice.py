"""Kokoro as a voice."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Annotated

import torch

from ray_omni.common.errors import ConfigError
from ray_omni.engines.footprint import Footprint
from ray_omni.kernels import Kernels, load_kernels
from ray_omni.models.kokoro.frames import FRAME_SAMPLES, SAMPLE_RATE
from ray_omni.models.kokoro.reference import KokoroVerification
from ray_omni.models.kokoro.styles import Styles
from ray_omni.models.kokoro.talker import KokoroTalker
from ray_omni.models.kokoro.vocoder import KokoroVocoder
from ray_omni.models.kokoro.weights import MODEL_FILE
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
from ray_omni.text.scripts import Script

_MIB = 2**20
#: The config has no sizes, so these are those of the 82M model in float32. The vocoder's widest signal has 2.4 MiB for
#: each second of sound. It holds ten at once, for an utterance of at most 40 s.
_TALKER_FOOTPRINT = Footprint(weights=110 * _MIB, stepping=128 * _MIB, suits_cpu=True)
_VOCODER_FOOTPRINT = Footprint(weights=205 * _MIB, stepping=960 * _MIB, suits_cpu=True)

_script = cache(Script)


class KokoroSettings(Pool):
    #: A folder of .bin files, in place of the model's own `voices` folder.
    voice_dir: Annotated[str | None, ReadBy(INGRESS)] = None


class Kokoro(Voice):
    def __init__(self, config: PartConfig) -> None:
        super().__init__(config)
        self._talker_settings = config.stage_settings("talker", KokoroSettings)
        self._vocoder_settings = config.stage_settings("vocoder", Pool)

    @cached_property
    def styles(self) -> Styles:
        if folder := self._talker_settings.voice_dir:
            return Styles(Path(folder).expanduser(), "stages.talker.voice_dir")
        return Styles(self.checkpoint.folder("voices"), self.config.key)

    def stages(self) -> list[StageSpec]:
        # The first sound waits for both stages, and speech has gaps unless the vocoder gets every core that it can use.
        return [
            StageSpec("talker", self._talker_settings, self._build_talker, lambda replica: _TALKER_FOOTPRINT, 1),
            StageSpec("vocoder", self._vocoder_settings, self._build_vocoder, lambda replica: _VOCODER_FOOTPRINT, 1),
        ]

    def describe(self, info: ModelInfo) -> ModelInfo:
        return replace(
            info,
            abilities=info.abilities | {"speech"},
            voices=tuple(self.styles.files),
            voice_aliases=self.styles.aliases,
            mixes_voices=True,
            sample_rate=SAMPLE_RATE,
            speech_options=CLAUSE_OPTIONS,
        )

    def check_files(self) -> None:
        if self.checkpoint.is_folder and not self.checkpoint.find(MODEL_FILE):
            raise ConfigError(f"{self.config.key}: {self.checkpoint.name} has no {MODEL_FILE}")

    def download(self) -> None:
        self.checkpoint.path(MODEL_FILE)
        self.checkpoint.path("tokenizer.json")

    def verification(self) -> KokoroVerification:
        return KokoroVerification(self.checkpoint, self.styles)

    def warm_up(self) -> Request:
        return Request(say="Hello", speak=True)

    def plan_speaking(self, request: Request, is_whole: bool, then: Callable[[Plan], Plan]) -> Plan:
        assert request.voice
        script = _script(self.styles.locale(request.voice))
        return then(plan_clauses(request, is_whole, script, self.config.settings.flow, SAMPLE_RATE, FRAME_SAMPLES))

    def _build_talker(self, replica: Replica[KokoroSettings]) -> ClauseTalker:
        return ClauseTalker(replica.pool, KokoroTalker(self.checkpoint, self.styles, _float32_kernels(replica)))

    def _build_vocoder(self, replica: Replica[Pool]) -> VocoderStage:
        return VocoderStage(replica.pool, KokoroVocoder(self.checkpoint, _float32_kernels(replica)))


def _float32_kernels(replica: Replica) -> Kernels:
    """Kokoro rounds its durations and sums its phases, so it runs in float32 whatever the deployment's dtype."""
    return load_kernels(replica.device, torch.float32)
