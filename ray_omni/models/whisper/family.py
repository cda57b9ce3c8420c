from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal

from ray_omni.models.checkpoint import Checkpoint
from ray_omni.models.family import Family, StageSpec
from ray_omni.models.planning import at_rate
from ray_omni.models.replica import Replica
from ray_omni.models.whisper.listener import TRANSCRIPTS, ListenerParams, WhisperListener, clip_texts, transcript_delta
from ray_omni.models.whisper.recogniser import SAMPLE_RATE, Hints
from ray_omni.pipeline.control.frontend import Frontend
from ray_omni.pipeline.control.service import ModelInfo
from ray_omni.pipeline.protocol.graph import Plan, StreamSpec, Work
from ray_omni.pipeline.protocol.request import Audio
from ray_omni.pipeline.protocol.transcription import Transcription
from ray_omni.pipeline.settings import Pool, Settings


class WhisperSettings(Pool):
    #: Of the decoder's weights, on a CPU.
    quantization: Literal["int8"] | None = "int8"
    #: How much is encoded: what the clip needs, or 30 s. None fits on a CPU, and is full on a GPU.
    window: Literal["fit", "full"] | None = None


class ListenerSettings(WhisperSettings):
    """For a family whose own model is not the speech recogniser."""

    model: str = "openai/whisper-base"


class Whisper:
    """A speech recogniser, as a part of a family."""

    def __init__(self, model: str, settings: Settings) -> None:
        self.checkpoint = Checkpoint(model, settings.revision_of(model))

    def stage(self, settings: WhisperSettings, gpu_share: float) -> StageSpec:
        # It may take every core, since it runs before the rest of its request.
        return StageSpec("listener", settings, self._build, gpu_share, core_share=1)

    def plan_transcription(self, request: Transcription) -> Plan:
        hints = Hints(request.language, request.prompt, request.translate, timed=request.times is not None)
        stream = StreamSpec(TRANSCRIPTS, "listener", journaled=True, to_event=transcript_delta)
        return self._plan([request.audio], hints, stream)

    def plan_listening(self, clips: Sequence[Audio], then: Callable[[list[str]], Plan]) -> Plan:
        """Hear the clips, and go on with the plan that `then` makes of their transcripts."""
        plan = self._plan(clips, Hints(), StreamSpec(TRANSCRIPTS, "listener", journaled=True))
        return replace(plan, then=lambda streams: then(clip_texts(streams[TRANSCRIPTS].read(), len(clips))))

    def _plan(self, clips: Sequence[Audio], hints: Hints, stream: StreamSpec) -> Plan:
        waves = [at_rate(clip, SAMPLE_RATE) for clip in clips]
        work = Work(ListenerParams(waves, hints), media_bytes=sum(wave.nbytes for wave in waves))
        return Plan({"listener": work}, [stream])

    def _build(self, replica: Replica) -> WhisperListener:
        return WhisperListener(self.checkpoint, replica)


class WhisperFamily(Family, Frontend):
    """A transcription server."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._whisper = Whisper(settings.model, settings)
        self.info = ModelInfo(settings.model, frozenset({"transcription"}), frozenset({"audio"}))
        self.declare(self._whisper.stage(self.stage_settings("listener", WhisperSettings), gpu_share=1))

    def frontend(self) -> Frontend:
        return self

    def plan_transcription(self, request: Transcription) -> Plan:
        return self._whisper.plan_transcription(request)
