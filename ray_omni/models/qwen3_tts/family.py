from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Annotated, Any

from pydantic import Field

from ray_omni.engines.settings import GraphSettings, SplitEngineSettings
from ray_omni.models.checkpoint import Checkpoint
from ray_omni.models.clips import VoiceClip, checked_clip, read_voices
from ray_omni.models.family import Family, StageSpec
from ray_omni.models.planning import at_rate, stage_seed
from ray_omni.models.qwen3_omni.code2wav import frame_samples
from ray_omni.models.qwen3_tts import footprints
from ray_omni.models.qwen3_tts.codec import build_vocoder, decoder_config
from ray_omni.models.qwen3_tts.config import CLIP_SAMPLE_RATE, check_config, codec_config, codec_of, model_config
from ray_omni.models.qwen3_tts.encoder import VOICE, ClipEncoder, EncoderParams
from ray_omni.models.qwen3_tts.prompts import TextReader, opening
from ray_omni.models.qwen3_tts.sampling import CheckpointSampling
from ray_omni.models.qwen3_tts.talker import build_talker
from ray_omni.models.speaker import Speaker, SpeechFamily
from ray_omni.pipeline.control.service import ModelInfo, TaskType
from ray_omni.pipeline.errors import BadRequest, ConfigError, quoted
from ray_omni.pipeline.protocol.checks import require
from ray_omni.pipeline.protocol.graph import Plan, StreamSpec, Work
from ray_omni.pipeline.protocol.request import Request
from ray_omni.pipeline.protocol.stream import Stream
from ray_omni.pipeline.settings import Pool, Settings
from ray_omni.stages.reader import READING, ReaderParams, frames_delta
from ray_omni.stages.streams import speech_streams
from ray_omni.stages.vocoder import VocoderParams
from ray_omni.text.languages import language_name

_TASK_TYPES: dict[str, TaskType] = {"custom_voice": "CustomVoice", "voice_design": "VoiceDesign", "base": "Base"}
_LONGEST_PROMPT_TEXT = 4096
#: How many encoded clips an ingress keeps.
_KEPT_CLIPS = 256


class Qwen3TtsSettings(SplitEngineSettings):
    #: A folder of clips to clone, each a named voice.
    voice_dir: str | None = None
    #: For a request that gives none.
    instructions: Annotated[str, Field(max_length=_LONGEST_PROMPT_TEXT)] = ""
    language: str | None = None
    #: A passage ends with the sentence that takes it to this many tokens, which is about a minute of speech.
    passage_tokens: Annotated[int, Field(ge=8)] = 200


class CascadeTtsSettings(Qwen3TtsSettings):
    #: The checkpoint that speaks in Piper's place.
    model: str


class Qwen3Tts(Speaker):
    """The model as a part of a family."""

    def __init__(self, model: str, own: Qwen3TtsSettings, family: Family) -> None:
        self.checkpoint = Checkpoint(model, family.settings.revision_of(model))
        check_config(self.checkpoint, "model" if model == family.settings.model else "stages.talker.model")
        self.config = config = model_config(self.checkpoint)
        self._sample_rate: int = codec_config(self.checkpoint)["output_sample_rate"]
        self.task_type, self._own, self._flow = _TASK_TYPES[config["tts_model_type"]], own, family.settings.flow
        if own.voice_dir and self.task_type != "Base":
            raise ConfigError("stages.talker.voice_dir: only a Base checkpoint clones voices")
        try:
            self._language(None)
        except BadRequest as error:
            raise ConfigError(f"stages.talker.{error}") from None
        #: Each clip's list is empty until it has been encoded.
        self._encoded: Callable[[bytes], list[Any]] = lru_cache(_KEPT_CLIPS)(lambda digest: [])
        vocoder = family.stage_settings("vocoder", GraphSettings)

        def sized(measure: Callable[..., Any]) -> Callable[..., Any]:
            return partial(measure, self.checkpoint)

        self.stages = [
            StageSpec(
                "talker", own, partial(build_talker, self.checkpoint), sized(footprints.of_talker), core_share=0.5
            ),
            StageSpec(
                "vocoder",
                vocoder,
                partial(build_vocoder, self.checkpoint),
                sized(footprints.of_vocoder),
                core_share=0.5,
            ),
        ]
        if self.task_type == "Base":
            encoder = family.stage_settings("encoder", Pool)
            self.stages.insert(
                0, StageSpec("encoder", encoder, partial(ClipEncoder, self.checkpoint), sized(footprints.of_encoder))
            )

    def missing_key(self) -> str | None:
        """The config key without which only a request that brings its own voice can be spoken."""
        key = {"Base": "voice_dir", "VoiceDesign": "instructions"}.get(self.task_type)
        return None if not key or getattr(self._own, key) else f"stages.talker.{key}"

    def describe(self, info: ModelInfo) -> ModelInfo:
        self._reader = TextReader(self.checkpoint)
        self._sampling = CheckpointSampling(self.checkpoint)
        self._frame_samples = frame_samples(decoder_config(self.checkpoint))
        options = {"sampling", "language", "more", "non_streaming_mode"}
        if self.task_type == "Base":
            options |= {"ref_audio", "ref_text", "x_vector_only_mode"}
        voices = tuple(self._clips or self.speakers or ["default"])
        return replace(
            info,
            voices=voices,
            sample_rate=self._sample_rate,
            task_type=self.task_type,
            speech_options=frozenset(options),
        )

    def commits(self) -> dict[str, str]:
        return self.checkpoint.commit()

    def download(self) -> None:
        self.checkpoint.download_weights()
        codec_of(self.checkpoint).download_weights()

    def plan_voice(self, request: Request, is_whole: bool, then: Callable[[Plan], Plan]) -> Plan:
        if not request.voice:
            return then(Plan())
        for name in ("instructions", "ref_text"):
            is_short = len(getattr(request, name) or "") <= _LONGEST_PROMPT_TEXT
            require(is_short, name, f"at most {_LONGEST_PROMPT_TEXT:,} characters")
        params = self._params(request, is_whole)
        if self.task_type != "Base":
            return then(self._plan_speaking(request, params))
        clip = self._clip(request)
        encoded = self._encoded(clip.digest)

        def clone(streams: Mapping[str, Stream]) -> Plan:
            encoded[:] = encoded or streams[VOICE].read()[0]
            params.speaker = encoded[0]
            if clip.transcript:
                params.example_tokens, params.example_frames = self._reader.tokenize(clip.transcript), encoded[1]
            return then(self._plan_speaking(request, params))

        if encoded:
            return clone({})
        samples = at_rate(clip.audio, CLIP_SAMPLE_RATE)
        work = Work(EncoderParams(samples, clip.digest), media_bytes=samples.nbytes)
        return Plan({"encoder": work}, [StreamSpec(VOICE, "encoder", journaled=True)], then=clone)

    @cached_property
    def _clips(self) -> dict[str, VoiceClip]:
        return read_voices(self._own.voice_dir) if self._own.voice_dir else {}

    @cached_property
    def speakers(self) -> dict[str, str]:
        """The config's key for each voice's name."""
        keys = self.config["talker_config"]["spk_id"] if self.task_type == "CustomVoice" else {}
        return {key.title(): key for key in keys}

    def _clip(self, request: Request) -> VoiceClip:
        """With a transcript only if the speech is to continue the clip."""
        clip = checked_clip(request.ref_audio) if request.ref_audio else self._clips.get(request.voice or "")
        if not clip:
            raise BadRequest("This model clones voices and has none of its own. Give a clip as ref_audio.", "ref_audio")
        transcript = "" if request.x_vector_only_mode else (request.ref_text or "").strip() or clip.transcript
        is_told = transcript or request.x_vector_only_mode or not request.ref_audio
        require(is_told, "ref_text", "what is said in ref_audio, unless x_vector_only_mode is true")
        return replace(clip, transcript=transcript)

    def _language(self, wanted: str | None) -> str | None:
        name, known = language_name(wanted or self._own.language), self.config["talker_config"]["codec_language_id"]
        languages = [language for language in known if "dialect" not in language]
        if name and name not in languages:
            listed = ", ".join(map(str.title, languages))
            raise BadRequest(f"language: {quoted(name)} is not one of Auto, {listed}.", "language")
        return name

    def _params(self, request: Request, is_whole: bool) -> ReaderParams:
        talker = self.config["talker_config"]
        clones, designs = self.task_type == "Base", self.task_type == "VoiceDesign"
        language, instructions = self._language(request.language), request.instructions or self._own.instructions
        require(instructions.strip() or not designs, "instructions", "a description of the voice that is to be made")
        voice: list[int | None] = [None] if clones else []
        if speaker := self.speakers.get(request.voice or ""):
            voice, dialect = [talker["spk_id"][speaker]], talker["spk_is_dialect"].get(speaker)
            language = dialect if dialect and language in (None, "chinese") else language
        # The makers' package drops instructions for the others.
        follows = designs or not (clones or self.config["tts_model_size"] == "0b6")
        return ReaderParams(
            opening(self.config, self._reader, instructions if follows else "", language, voice),
            self._sampling.for_request(request),
            self._own.passage_tokens,
            is_whole and not clones if request.non_streaming_mode is None else request.non_streaming_mode,
            continues_first=designs,
            first_passage=self._reader.passages(self._own.passage_tokens).first(request.say or "") if is_whole else [],
        )

    def _plan_speaking(self, request: Request, params: ReaderParams) -> Plan:
        length = len(params.prompt) + len(params.example_frames) + len(params.first_passage) * params.text_first
        vocoder = VocoderParams(request.voice or "", stage_seed(request, "vocoder"), params.example_frames)
        journal = StreamSpec(READING, "talker", journaled=True, to_event=frames_delta if request.return_codes else None)
        streams = [journal, *speech_streams(self._flow, self._sample_rate, self._frame_samples)]
        return Plan({"talker": Work(params, length), "vocoder": Work(vocoder)}, streams, prompt_tokens=length)


class Qwen3TtsFamily(SpeechFamily):
    speaker: Qwen3Tts

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.speaker = Qwen3Tts(settings.model, self.stage_settings("talker", Qwen3TtsSettings), self)
        self.declare(*self.speaker.stages)

    def check_files(self) -> None:
        self.checkpoint.check_has_weights()
