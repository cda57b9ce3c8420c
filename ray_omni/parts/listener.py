"""A listener is a part that turns sound into text."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import ClassVar

import numpy as np

from ray_omni.common.errors import BadRequest, ConfigError
from ray_omni.engines.footprint import Footprint
from ray_omni.loading.quantised import scheme_of
from ray_omni.media.items import Audio
from ray_omni.media.resample import at_rate
from ray_omni.parts.part import ModelPart, PartConfig
from ray_omni.parts.replica import Replica
from ray_omni.parts.stage_spec import StageSpec
from ray_omni.pipeline.control.model_info import ModelInfo
from ray_omni.pipeline.protocol.graph import Plan, StreamSpec, Work
from ray_omni.pipeline.protocol.stream import Stream
from ray_omni.pipeline.protocol.transcription import Transcription
from ray_omni.pipeline.settings import Pool
from ray_omni.stages.listener import TRANSCRIPTS, ListenerParams, ListenerStage, clip_texts, transcript_delta
from ray_omni.stages.recogniser import SAMPLE_RATE, Hints, Recogniser


class Listener(ModelPart):
    """A subclass supplies a `Recogniser`. The listener stage does the rest, from cutting recordings to batching."""

    #: The keys of `stages.listener`.
    settings_type: ClassVar[type[Pool]] = Pool
    #: Whether the model can be shown text that came before the speech.
    takes_prompt: ClassVar[bool] = True

    def __init__(self, config: PartConfig) -> None:
        super().__init__(config)
        self.settings = config.stage_settings("listener", self.settings_type)

    @abstractmethod
    def build_recogniser(self, replica: Replica) -> Recogniser: ...

    @abstractmethod
    def footprint(self, replica: Replica) -> Footprint:
        """What a replica would take of a GPU, from config files alone."""

    @cached_property
    def why_no_translation(self) -> str | None:
        """Why the model cannot write speech in English, as the end of a sentence. It is None if the model can."""
        return "it is trained only to transcribe"

    def check_files(self) -> None:
        if scheme := scheme_of(self.checkpoint.json("config.json")):
            cause = f"{self.checkpoint.name} is quantised with {scheme.method}"
            raise ConfigError(f"{self.config.key}: {cause}. Use the original checkpoint.")
        super().check_files()

    def stages(self) -> list[StageSpec]:
        # A listener may take every core, since it runs before the rest of its request.
        return [StageSpec("listener", self.settings, self._build_stage, self.footprint, core_share=1)]

    def describe(self, info: ModelInfo) -> ModelInfo:
        return replace(
            info,
            abilities=info.abilities | {"transcription"},
            inputs=info.inputs | {"audio"},
            translates=self.why_no_translation is None,
            takes_transcription_prompt=self.takes_prompt,
        )

    def warm_up(self) -> Audio:
        return Audio(np.sin(np.arange(SAMPLE_RATE // 2) / 8), SAMPLE_RATE)

    def example(self, url: str) -> str:
        return f"curl {url}/v1/audio/transcriptions -F file=@recording.wav"

    def plan_transcription(self, request: Transcription) -> Plan:
        if request.translate and self.why_no_translation:
            raise BadRequest(f"The listener cannot translate: {self.why_no_translation}.", "model")
        hints = Hints(
            request.language,
            request.prompt,
            request.translate,
            timed=request.times is not None,
            likely_language=request.likely_language,
            languages=() if request.language else tuple(request.languages),
        )
        stream = StreamSpec(TRANSCRIPTS, "listener", journaled=True, to_event=transcript_delta)
        return Plan({"listener": _work([request.audio], hints)}, [stream])

    def plan_listening(self, clips: Sequence[Audio], then: Callable[[list[str]], Plan]) -> Plan:
        """Transcribe the clips, and go on with the plan that `then` makes of their transcripts."""

        def go_on(streams: Mapping[str, Stream]) -> Plan:
            return then(clip_texts(streams[TRANSCRIPTS].read(), len(clips)))

        stream = StreamSpec(TRANSCRIPTS, "listener", journaled=True)
        return Plan({"listener": _work(clips, Hints())}, [stream], then=go_on)

    def _build_stage(self, replica: Replica) -> ListenerStage:
        return ListenerStage(replica.pool, self.build_recogniser(replica))


def _work(clips: Sequence[Audio], hints: Hints) -> Work:
    waves = [at_rate(clip, SAMPLE_RATE) for clip in clips]
    return Work(ListenerParams(waves, hints), media_bytes=sum(wave.nbytes for wave in waves))
