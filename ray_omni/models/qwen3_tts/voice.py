"""Qwen3-TTS as a voice."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from threading import Lock
from typing import Annotated

import numpy as np
from cachetools import LRUCache
from pydantic import Field

from ray_omni.common.checks import require
from ray_omni.common.errors import BadRequest, ConfigError, quoted
from ray_omni.engines.settings import GraphSettings, SplitEngineSettings
from ray_omni.media.items import Audio
from ray_omni.media.resample import at_rate
from ray_omni.media.voice_clips import VoiceClip, checked_clip
from ray_omni.media.voice_folder import SOUND_FILES, VoiceFolder
from ray_omni.models.qwen3_tts import footprints
from ray_omni.models.qwen3_tts.codec import build_vocoder, decoder_config
from ray_omni.models.qwen3_tts.config import CLIP_SAMPLE_RATE, check_config, codec_config, codec_of, model_config
from ray_omni.models.qwen3_tts.encoder import VOICE, ClipEncoder, EncodedClip, EncoderParams
from ray_omni.models.qwen3_tts.prompts import TextReader, opening
from ray_omni.models.qwen3_tts.reference import Qwen3TtsVerification
from ray_omni.models.qwen3_tts.sampling import CheckpointSampling
from ray_omni.models.qwen3_tts.talker import build_talker
from ray_omni.models.shared.qwen3_codec.code2wav import frame_samples
from ray_omni.parts.part import PartConfig
from ray_omni.parts.plans.reading import code_notice
from ray_omni.parts.plans.sampling import stage_seed
from ray_omni.parts.stage_spec import StageSpec
from ray_omni.parts.voice import Voice
from ray_omni.pipeline.control.model_info import ModelInfo, VoiceSource
from ray_omni.pipeline.protocol.graph import INGRESS, Plan, StreamSpec, Work
from ray_omni.pipeline.protocol.request import Request
from ray_omni.pipeline.protocol.stream import Stream
from ray_omni.pipeline.settings import Pool, ReadBy
from ray_omni.stages.reader import READING, ReaderParams, frames_delta
from ray_omni.stages.streams import speech_streams
from ray_omni.stages.vocoder import VocoderParams
from ray_omni.text.languages import language_code, language_name

#: Where the voice comes from, by the checkpoint's `tts_model_type`.
_VOICE_SOURCES: dict[str, VoiceSource] = {"custom_voice": "name", "voice_design": "description", "base": "clip"}
_LONGEST_PROMPT_TEXT = 4096
#: How many encoded clips an ingress keeps.
_CACHED_CLIPS = 256


class Qwen3TtsSettings(SplitEngineSettings):
    #: A folder of clips to clone, each of which becomes a named voice.
    voice_dir: Annotated[str | None, ReadBy(INGRESS)] = None
    #: The instructions for a request that gives none.
    instructions: Annotated[str, Field(max_length=_LONGEST_PROMPT_TEXT), ReadBy(INGRESS)] = ""
    #: The language for a request that gives none.
    language: Annotated[str | None, ReadBy(INGRESS)] = None
    #: A passage ends with the sentence that takes it to this many tokens, which is about a minute of speech.
    passage_tokens: Annotated[int, Field(ge=8), ReadBy(INGRESS)] = 200


class Qwen3Tts(Voice):
    def __init__(self, config: PartConfig) -> None:
        super().__init__(config)
        check_config(self.checkpoint, config.key)
        self.settings = config.stage_settings("talker", Qwen3TtsSettings)
        self._model_config = model_config(self.checkpoint)
        self._talker_config = self._model_config["talker_config"]
        self._source = _VOICE_SOURCES[self._model_config["tts_model_type"]]
        self._sample_rate: int = codec_config(self.checkpoint)["output_sample_rate"]
        self._encoded_clips: LRUCache[bytes, EncodedClip] = LRUCache(_CACHED_CLIPS)
        #: Requests are planned on several threads.
        self._cache_lock = Lock()
        self._voice_folder = VoiceFolder(self.settings.voice_dir) if self.settings.voice_dir else None
        self._check_settings()

    def stages(self) -> list[StageSpec]:
        checkpoint = self.checkpoint
        talker = StageSpec(
            "talker",
            self.settings,
            partial(build_talker, checkpoint),
            partial(footprints.of_talker, checkpoint),
            core_share=0.5,
        )
        vocoder = StageSpec(
            "vocoder",
            self.config.stage_settings("vocoder", GraphSettings),
            partial(build_vocoder, checkpoint),
            partial(footprints.of_vocoder, checkpoint),
            core_share=0.5,
        )
        if self._source != "clip":
            return [talker, vocoder]
        encoder = StageSpec(
            "encoder",
            self.config.stage_settings("encoder", Pool),
            partial(ClipEncoder, checkpoint),
            partial(footprints.of_encoder, checkpoint),
        )
        return [encoder, talker, vocoder]

    def describe(self, info: ModelInfo) -> ModelInfo:
        self._reader = TextReader(self.checkpoint)
        self._sampling = CheckpointSampling(self.checkpoint)
        self._frame_samples = frame_samples(decoder_config(self.checkpoint))
        self._check_voice_folder()
        options = {"sampling", "language", "more", "non_streaming_mode"}
        if self._source == "clip":
            options |= {"ref_audio", "ref_text", "x_vector_only_mode"}
        return replace(
            info,
            abilities=info.abilities | {"speech"},
            voices=tuple(self._speakers or ["default"]),
            voice_folder=self._voice_folder,
            sample_rate=self._sample_rate,
            voice_source=self._source,
            speech_options=frozenset(options),
        )

    def download(self) -> None:
        super().download()
        codec_of(self.checkpoint).download_weights()

    def verification(self) -> Qwen3TtsVerification:
        first_speaker = next(iter(self._speakers.values()), None)
        return Qwen3TtsVerification(self.checkpoint, first_speaker, clones=self._source == "clip")

    def warm_up(self) -> Request:
        request = replace(super().warm_up(), instructions="A calm voice.")
        if self._source == "clip":
            tone = Audio(np.sin(np.arange(CLIP_SAMPLE_RATE) / 8), CLIP_SAMPLE_RATE)
            return replace(request, ref_audio=tone, ref_text="Ah.")
        return request

    def example_fields(self) -> dict[str, str]:
        if self._source == "description":
            return {"instructions": "A calm, low voice."}
        if self._source == "clip":
            return {"ref_audio": "URL OR BASE64 OF A CLIP", "ref_text": "WHAT IS SAID IN IT"}
        return {}

    def plan_speaking(self, request: Request, is_whole: bool, then: Callable[[Plan], Plan]) -> Plan:
        for name in ("instructions", "ref_text"):
            is_short = len(getattr(request, name) or "") <= _LONGEST_PROMPT_TEXT
            require(is_short, name, f"at most {_LONGEST_PROMPT_TEXT:,} characters")
        params = self._talker_params(request, is_whole)
        if self._source != "clip":
            return then(self._plan_stages(request, params))

        clip = self._clip(request)

        def speak_like(encoded: EncodedClip) -> Plan:
            params.speaker = encoded.embedding
            if clip.transcript:
                params.example_tokens = self._reader.tokenize(clip.transcript)
                params.example_frames = encoded.frames
            return then(self._plan_stages(request, params))

        return self._plan_encoding(clip, speak_like)

    @cached_property
    def _speakers(self) -> dict[str, str]:
        """For each voice's name, its key in the checkpoint's config."""
        if self._source != "name":
            return {}
        return {key.title(): key for key in self._talker_config["spk_id"]}

    def _check_settings(self) -> None:
        if self.settings.voice_dir and self._source != "clip":
            raise ConfigError("stages.talker.voice_dir: only a Base checkpoint clones voices")
        try:
            self._language(None)
        except BadRequest as error:
            raise ConfigError(f"stages.talker.{error}") from None
        # A chat request cannot bring a clip or a description, so a cascade must have one in its config.
        key = {"clip": "voice_dir", "description": "instructions"}.get(self._source)
        if key and self.config.named_in and not getattr(self.settings, key):
            cause = f"{self.config.model} has no voice of its own, so a cascade needs this key"
            raise ConfigError(f"stages.talker.{key}: {cause}")

    def _check_voice_folder(self) -> None:
        """A speech server may start with no voice, and get some by upload. A cascade must speak from the start."""
        if not self._voice_folder:
            return
        self._voice_folder.check()
        if self.config.named_in and not self._voice_folder.names():
            raise ConfigError(f"stages.talker.voice_dir: {self.settings.voice_dir} has no sound file ({SOUND_FILES})")

    def _clip(self, request: Request) -> VoiceClip:
        """The clip to clone. It keeps its transcript only if the speech is to continue the clip."""
        if request.ref_audio:
            clip: VoiceClip | None = checked_clip(request.ref_audio)
        else:
            clip = self._voice_folder.clip(request.voice or "") if self._voice_folder else None
        if not clip:
            raise BadRequest("This model clones voices and has none of its own. Give a clip as ref_audio.", "ref_audio")
        if request.x_vector_only_mode:
            return replace(clip, transcript="")
        transcript = (request.ref_text or "").strip() or clip.transcript
        if request.ref_audio:
            require(transcript, "ref_text", "what is said in ref_audio, unless x_vector_only_mode is true")
        return replace(clip, transcript=transcript)

    def _plan_encoding(self, clip: VoiceClip, then: Callable[[EncodedClip], Plan]) -> Plan:
        """Run the encoder first, unless the clip is in the cache."""
        with self._cache_lock:
            cached = self._encoded_clips.get(clip.digest)
        if cached:
            return then(cached)

        def go_on(streams: Mapping[str, Stream]) -> Plan:
            encoded = EncodedClip(*streams[VOICE].read()[0])
            with self._cache_lock:
                self._encoded_clips[clip.digest] = encoded
            return then(encoded)

        samples = at_rate(clip.audio, CLIP_SAMPLE_RATE)
        work = Work(EncoderParams(samples, clip.digest), media_bytes=samples.nbytes)
        return Plan({"encoder": work}, [StreamSpec(VOICE, "encoder", journaled=True)], then=go_on)

    def _language(self, wanted: str | None) -> str | None:
        """The checkpoint's name for a language, or None to leave it to the model."""
        name = language_name(wanted or self.settings.language)
        languages = [language for language in self._talker_config["codec_language_id"] if "dialect" not in language]
        if name and name not in languages:
            listed = ", ".join(map(str.title, languages))
            raise BadRequest(f"language: {quoted(name)} is not one of Auto, {listed}.", "language")
        return name

    def _instructions(self, request: Request) -> str:
        instructions = request.instructions or self.settings.instructions
        if self._source == "description":
            require(instructions.strip(), "instructions", "a description of the voice that is to be made")
            return instructions
        # The makers' package drops instructions for a clone, and for the small model.
        if self._source == "clip" or self._model_config["tts_model_size"] == "0b6":
            return ""
        return instructions

    def _opening(self, request: Request) -> list[tuple[int, int | None]]:
        language = self._language(request.language)
        instructions = self._instructions(request)
        voice_codes: list[int | None] = []
        if self._source == "clip":
            voice_codes = [None]
        elif speaker := self._speakers.get(request.voice or ""):
            voice_codes = [self._talker_config["spk_id"][speaker]]
            dialect = self._talker_config["spk_is_dialect"].get(speaker)
            if dialect and language in (None, "chinese"):
                language = dialect
        return opening(self._model_config, self._reader, instructions, language, voice_codes)

    def _talker_params(self, request: Request, is_whole: bool) -> ReaderParams:
        text_first = request.non_streaming_mode
        if text_first is None:
            text_first = is_whole and self._source != "clip"
        passage_tokens = self.settings.passage_tokens
        notice = code_notice(request, language_code(request.language or self.settings.language))
        return ReaderParams(
            self._opening(request),
            self._sampling.for_request(request),
            passage_tokens,
            text_first,
            continues_first=self._source == "description",
            first_passage=self._reader.passages(passage_tokens, notice).first(request.say or "") if is_whole else [],
            code_notice=notice,
        )

    def _plan_stages(self, request: Request, params: ReaderParams) -> Plan:
        prompt_tokens = len(params.prompt) + len(params.example_frames)
        if params.text_first:
            prompt_tokens += len(params.first_passage)
        vocoder = VocoderParams(request.voice or "", stage_seed(request, "vocoder"), params.example_frames)
        work = {"talker": Work(params, prompt_tokens), "vocoder": Work(vocoder)}

        journal = StreamSpec(READING, "talker", journaled=True, to_event=frames_delta if request.return_codes else None)
        streams = [journal, *speech_streams(self.config.settings.flow, self._sample_rate, self._frame_samples)]
        return Plan(work, streams, prompt_tokens=prompt_tokens)
