from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Literal

import torch

from ray_omni.engines.footprint import Footprint
from ray_omni.kernels.operands import BLOCK_SIZE
from ray_omni.models.checkpoint import Checkpoint
from ray_omni.models.family import Family, StageSpec
from ray_omni.models.planning import at_rate
from ray_omni.models.quantised import scheme_of
from ray_omni.models.replica import Replica
from ray_omni.models.sizing import layer_bytes
from ray_omni.models.whisper.listener import (
    ROWS,
    TRANSCRIPTS,
    ListenerParams,
    WhisperListener,
    clip_texts,
    transcript_delta,
)
from ray_omni.models.whisper.recogniser import SAMPLE_RATE, Hints
from ray_omni.models.whisper.vocabulary import MULTILINGUAL_SIZE
from ray_omni.pipeline.control.frontend import Frontend
from ray_omni.pipeline.control.service import ModelInfo
from ray_omni.pipeline.errors import BadRequest, ConfigError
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

    def stage(self, settings: WhisperSettings) -> StageSpec:
        # It may take every core, since it runs before the rest of its request.
        return StageSpec("listener", settings, self._build, self._footprint, core_share=1)

    def check_files(self, key: str) -> None:
        config, name = self.checkpoint.json("config.json"), self.checkpoint.name
        if config.get("model_type") != "whisper":
            raise ConfigError(f"{key}: {name} is not a Whisper checkpoint")
        if scheme := scheme_of(config):
            raise ConfigError(f"{key}: {name} is quantised with {scheme.method}. Use the original checkpoint.")
        self.checkpoint.check_has_weights()

    @cached_property
    def why_no_translation(self) -> str | None:
        """Every checkpoint has the token that asks for a translation, but some were never trained on it."""
        config = self.checkpoint.json("config.json")
        if config["vocab_size"] < MULTILINGUAL_SIZE:
            return "it knows only English"
        # Turbo and Distil-Whisper keep a few of the decoder's layers, which their makers trained again.
        if config["decoder_layers"] < config["encoder_layers"]:
            return "a turbo or distilled Whisper is trained only to transcribe, and answers in the spoken language"
        return None

    def plan_transcription(self, request: Transcription) -> Plan:
        if request.translate and self.why_no_translation:
            message = f"The listener cannot translate: {self.why_no_translation}. Serve one such as whisper-large-v3."
            raise BadRequest(message, "model")
        hints = Hints(
            request.language,
            request.prompt,
            request.translate,
            timed=request.times is not None,
            likely_language=request.likely_language,
        )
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

    def _footprint(self, replica: Replica) -> Footprint:
        from transformers import WhisperConfig, WhisperForConditionalGeneration

        config, size = self.checkpoint.pretrained(WhisperConfig), replica.dtype.itemsize
        with torch.device("meta"):
            weights = WhisperForConditionalGeneration(config).num_parameters() * size
        sound, text = config.max_source_positions, config.max_target_positions
        # Its KV cache has a fixed size.
        cache = ROWS * (sound + text + 2 * BLOCK_SIZE) * 2 * config.decoder_layers * config.d_model * size
        rows = layer_bytes(ROWS * (sound + text), config.d_model, config.encoder_ffn_dim, replica.dtype)
        return Footprint(weights, cache + rows, suits_cpu=True)

    def _build(self, replica: Replica) -> WhisperListener:
        return WhisperListener(self.checkpoint, replica)


class WhisperFamily(Family, Frontend):
    """A transcription server."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._whisper = Whisper(settings.model, settings)
        self.declare(self._whisper.stage(self.stage_settings("listener", WhisperSettings)))

    def check_files(self) -> None:
        self._whisper.check_files("model")

    def frontend(self) -> Frontend:
        translates = not self._whisper.why_no_translation
        self.info = ModelInfo(
            self.settings.model, frozenset({"transcription"}), frozenset({"audio"}), translates=translates
        )
        return self

    def plan_transcription(self, request: Transcription) -> Plan:
        return self._whisper.plan_transcription(request)
