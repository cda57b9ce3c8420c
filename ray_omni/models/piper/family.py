from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Annotated

from pydantic import Field

from ray_omni.models.family import StageSpec
from ray_omni.models.piper.talker import CLAUSES, PiperParams, PiperTalker
from ray_omni.models.piper.vocoder import PiperVocoder
from ray_omni.models.piper.voice import FRAME_SAMPLES, HUB, Voice, VoiceChoice, choices, names_voices
from ray_omni.models.planning import stage_seed
from ray_omni.models.replica import Replica
from ray_omni.models.speaker import Speaker, SpeechFamily, plan_left_out
from ray_omni.pipeline.control.service import ModelInfo
from ray_omni.pipeline.errors import BadRequest, ConfigError
from ray_omni.pipeline.protocol.graph import Plan, StreamSpec, Work
from ray_omni.pipeline.protocol.request import Request
from ray_omni.pipeline.settings import Pool, Settings
from ray_omni.stages.streams import speech_streams
from ray_omni.stages.vocoder import VocoderParams, VocoderStage
from ray_omni.text.languages import language_name


class PiperSettings(Pool):
    #: By name or as paths of .onnx files. The first is the default.
    voices: Annotated[tuple[str, ...], Field(min_length=1)] = ("en_US-ljspeech-medium", "en_US-john-medium")


class Piper(Speaker):
    """Some Piper voices, as a part of a family."""

    def __init__(self, names: Sequence[str], settings: Settings) -> None:
        self._names, self._model, self._flow = names, settings.model, settings.flow
        self._revision = settings.revision_of(HUB) or (settings.revision if names_voices(settings.model) else None)

    @cached_property
    def voices(self) -> list[Voice]:
        keys = {name: "model" if name == self._model else "stages.talker.voices" for name in self._names}
        return [Voice(name, key, self._revision) for name, key in keys.items()]

    @cached_property
    def _choices(self) -> dict[str, VoiceChoice]:
        return choices(self.voices)

    @cached_property
    def sample_rate(self) -> int:
        rates = {voice.sample_rate for voice in self.voices}
        if len(rates) > 1:
            raise ConfigError(f"stages.talker.voices: all need one sample rate, but they have {sorted(rates)}")
        return rates.pop()

    def describe(self, info: ModelInfo) -> ModelInfo:
        options = frozenset({"language", "more"})
        return replace(info, voices=tuple(self._choices), sample_rate=self.sample_rate, speech_options=options)

    def stages(self, talker: Pool, vocoder: Pool) -> list[StageSpec]:
        return [StageSpec("talker", talker, self._build_talker), StageSpec("vocoder", vocoder, self._build_vocoder)]

    def commits(self) -> dict[str, str]:
        return {name: commit for voice in self.voices for name, commit in voice.commit().items()}

    def download(self) -> None:
        for voice in self.voices:
            voice.file(".onnx")

    def plan_voice(self, request: Request, is_whole: bool, then: Callable[[Plan], Plan]) -> Plan:
        if not request.voice:
            return then(Plan())
        voice = self._choices[request.voice].voice
        if language_name(request.language) not in (None, own := language_name(voice.language)):
            raise BadRequest(f"language: the voice {request.voice} speaks only {str(own).title()}.", "language")
        talker = PiperParams(request.voice, stage_seed(request, "talker"), request.talker.max_tokens)
        vocoder = VocoderParams(request.voice, stage_seed(request, "vocoder"))
        # The latents follow from the seed, so they need no journal.
        streams = speech_streams(self._flow, self.sample_rate, FRAME_SAMPLES)
        streams.append(StreamSpec(CLAUSES, "talker", journaled=True))
        speaking = Plan({"talker": Work(talker), "vocoder": Work(vocoder)}, streams)
        return then(speaking + plan_left_out(request, is_whole, voice.script))

    def _build_talker(self, replica: Replica) -> PiperTalker:
        return PiperTalker(replica.pool, self.voices, self.sample_rate, replica.settings.threads)

    def _build_vocoder(self, replica: Replica) -> VocoderStage:
        return VocoderStage(replica.pool, PiperVocoder(self.voices, self.sample_rate, replica.settings.threads))


class PiperFamily(SpeechFamily):
    """The model is its default voice, or the hub's whole collection."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        if settings.dtype:
            raise ConfigError("dtype: this model has no such setting")
        talker = self.stage_settings("talker", PiperSettings)
        others = talker.voices if "voices" in talker.model_fields_set else ()
        self.speaker = piper = Piper(talker.voices if settings.model == HUB else (settings.model, *others), settings)
        self.declare(*piper.stages(talker, self.stage_settings("vocoder", Pool)))
