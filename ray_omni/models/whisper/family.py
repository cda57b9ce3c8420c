from collections.abc import Callable, Sequence
from dataclasses import replace

from ray_omni.models.checkpoint import Checkpoint
from ray_omni.models.family import Family, StageSpec
from ray_omni.models.planning import at_rate
from ray_omni.models.replica import Replica
from ray_omni.models.whisper.listener import SAMPLE_RATE, TRANSCRIPTS, ListenerParams, WhisperListener
from ray_omni.pipeline.control.frontend import Frontend
from ray_omni.pipeline.control.service import ModelInfo
from ray_omni.pipeline.protocol.events import TextDelta
from ray_omni.pipeline.protocol.graph import Plan, StreamSpec, Work
from ray_omni.pipeline.protocol.request import Audio
from ray_omni.pipeline.settings import Pool, Settings


class ListenerSettings(Pool):
    """For a family whose own model is not the speech recogniser."""

    model: str = "openai/whisper-base"


class Whisper:
    """A speech recogniser, as a part of a family."""

    def __init__(self, model: str, settings: Settings) -> None:
        self.checkpoint = Checkpoint(model, settings.revision_of(model))

    def stage(self, settings: Pool, gpu_share: float) -> StageSpec:
        # It may take every core, since it runs before the rest of its request.
        return StageSpec("listener", settings, self._build, gpu_share, core_share=1)

    def plan_transcription(self, audio: Audio, language: str | None) -> Plan:
        stream = StreamSpec(TRANSCRIPTS, "listener", to_event=lambda texts: TextDelta("".join(texts), []))
        return self._plan([audio], language, stream)

    def plan_listening(self, clips: Sequence[Audio], then: Callable[[list[str]], Plan]) -> Plan:
        """Hear the clips, and go on with the plan that `then` makes of their transcripts."""
        plan = self._plan(clips, None, StreamSpec(TRANSCRIPTS, "listener", journaled=True))
        return replace(plan, then=lambda streams: then(streams[TRANSCRIPTS].read()))

    def _plan(self, clips: Sequence[Audio], language: str | None, stream: StreamSpec) -> Plan:
        waves = [at_rate(clip, SAMPLE_RATE) for clip in clips]
        work = Work(ListenerParams(waves, language), media_bytes=sum(wave.nbytes for wave in waves))
        return Plan({"listener": work}, [stream])

    def _build(self, replica: Replica) -> WhisperListener:
        return WhisperListener(self.checkpoint, replica)


class WhisperFamily(Family, Frontend):
    """A transcription server."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._whisper = Whisper(settings.model, settings)
        self.info = ModelInfo(settings.model, frozenset({"transcription"}), frozenset({"audio"}))
        self.declare(self._whisper.stage(self.stage_settings("listener", Pool), gpu_share=1))

    def frontend(self) -> Frontend:
        return self

    def plan_transcription(self, audio: Audio, language: str | None) -> Plan:
        return self._whisper.plan_transcription(audio, language)
