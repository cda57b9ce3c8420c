"""The body of a chat request, and how it becomes a `Request`."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from ray_omni.api.answer_options import (
    TEXT_FORMAT,
    Effort,
    ResponseFormat,
    TopLogprobs,
    Verbosity,
    effort_variables,
    with_verbosity,
)
from ray_omni.api.loader import Loader, load_messages
from ray_omni.api.sampling_body import UNSUPPORTED_IN_REQUESTS, SamplingBody
from ray_omni.common.blame import renaming
from ray_omni.config import Config
from ray_omni.pipeline.control.service import Service
from ray_omni.pipeline.protocol.request import Request, Sampling
from ray_omni.schemas.body import Body, Items, VoiceName
from ray_omni.schemas.messages import ChatMessage
from ray_omni.schemas.tools import Function, WireChoice, tool_fields

AudioFormat = Literal["wav", "pcm16", "pcm", "mp3", "flac", "opus", "aac"]


class AudioOptions(Body):
    voice: VoiceName | None = None
    format: AudioFormat = "wav"


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class ProcessorOptions(Body):
    # The deployment's config decides how media are sampled and scaled.
    unsupported: ClassVar = dict.fromkeys(["fps", "num_frames", "max_frames", "min_pixels", "max_pixels", "size"], ())

    use_audio_in_video: bool = False


class ChatBody(SamplingBody):
    unsupported: ClassVar = UNSUPPORTED_IN_REQUESTS

    model: str | None = None
    messages: Items[ChatMessage]
    tools: Items[Function] = ()
    tool_choice: WireChoice = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = TEXT_FORMAT
    reasoning_effort: Effort | None = None
    verbosity: Verbosity = "medium"
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    modalities: Items[Literal["text", "audio"]] = ()
    audio: AudioOptions | None = None
    voice: VoiceName | None = None
    speaker: VoiceName | None = None
    max_completion_tokens: int | None = None
    sampling_params_list: Annotated[tuple[SamplingBody | None, ...], Field(max_length=3)] = ()
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    mm_processor_kwargs: ProcessorOptions = ProcessorOptions()
    timeout_s: float | None = None
    return_token_ids: bool = False
    return_codes: bool = False
    return_timings: bool = False
    return_transcripts: bool = False

    def wire_names(self, stage: int = 0) -> dict[str, str]:
        """What this body calls the fields of a `Request`. `stage` is an index into `sampling_params_list`."""
        names = {name: f"sampling_params_list[{stage}].{name}" for name in self._overrides(stage)}
        if stage == 0 and self.max_completion_tokens is not None:
            names.setdefault("max_tokens", "max_completion_tokens")
        if self.audio and self.audio.voice:
            names["voice"] = "audio.voice"
        elif not self.voice:
            names["voice"] = "speaker"
        return {**names, "speak": "modalities", "schema": "response_format"}

    async def to_request(self, service: Service, config: Config, request_id: str) -> Request:
        voice = (self.audio and self.audio.voice) or self.voice or self.speaker
        if self.modalities:
            speak = "audio" in self.modalities
        else:
            has_speech_settings = bool(self.audio or voice or any(self.sampling_params_list[1:]))
            speak = has_speech_settings or "audio" in config.default_modalities
        thinker, talker, vocoder = (self._sampling(stage) for stage in range(3))
        tools = tool_fields(self.tools, self.tool_choice, self.parallel_tool_calls)
        loader = Loader(service, config.limits, sound_in_video=self.mm_processor_kwargs.use_audio_in_video)
        messages = await load_messages({f"messages[{n}]": given for n, given in enumerate(self.messages)}, loader)
        return Request(
            with_verbosity(messages, self.verbosity),
            speak=speak,
            voice=service.info.unaliased(voice) if speak else None,
            seed=self.seed,
            thinker=thinker,
            talker=talker,
            vocoder=vocoder,
            request_id=request_id,
            timeout_s=self.timeout_s,
            return_codes=self.return_codes,
            **tools,
            schema=self.response_format.answer_schema(),
            chat_template_kwargs=effort_variables(self.reasoning_effort) | self.chat_template_kwargs,
            logprobs=self.top_logprobs if self.logprobs or self.top_logprobs else None,
        )

    def _overrides(self, stage: int) -> dict[str, Any]:
        entry = self.sampling_params_list[stage] if stage < len(self.sampling_params_list) else None
        return entry.given() if entry else {}

    def _sampling(self, stage: int) -> Sampling:
        values = self.given() if stage == 0 else {}
        values.pop("seed", None)  # It seeds the whole request.
        if stage == 0 and self.max_completion_tokens is not None:
            values["max_tokens"] = self.max_completion_tokens
        with renaming(self.wire_names(stage)):
            return Sampling(**values | self._overrides(stage))
