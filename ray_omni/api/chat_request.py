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
from ray_omni.api.chat_messages import ChatMessage, load_messages
from ray_omni.api.errors import renaming
from ray_omni.api.loader import Loader
from ray_omni.api.sampling_body import UNSUPPORTED_IN_REQUESTS, SamplingBody
from ray_omni.api.tools import Function, WireChoice, tool_fields
from ray_omni.api.wire import Body, Items, VoiceName, pick_voice
from ray_omni.config import Config
from ray_omni.pipeline.control.service import Service
from ray_omni.pipeline.protocol.request import Request, Sampling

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
        """Where this body set the fields of a `Request`, if under another name."""
        names = {name: f"sampling_params_list[{stage}].{name}" for name in self._overrides(stage)}
        if stage == 0 and self.max_completion_tokens is not None:
            names.setdefault("max_tokens", "max_completion_tokens")
        if not self.voice or (self.audio and self.audio.voice):
            names["voice"] = "audio.voice" if self.audio and self.audio.voice else "speaker"
        return {**names, "speak": "modalities", "schema": "response_format"}

    async def to_request(self, service: Service, config: Config, request_id: str) -> Request:
        voice = (self.audio and self.audio.voice) or self.voice or self.speaker
        implied = self.audio or voice or any(self.sampling_params_list[1:])
        speak = "audio" in (self.modalities or (["audio"] if implied else config.default_modalities))
        thinker, talker, vocoder = map(self._sampling, range(3))
        tools = tool_fields(self.tools, self.tool_choice, self.parallel_tool_calls)
        loader = Loader(service, config.limits, sound_in_video=self.mm_processor_kwargs.use_audio_in_video)
        messages = await load_messages({f"messages[{n}]": given for n, given in enumerate(self.messages)}, loader)
        return Request(
            with_verbosity(messages, self.verbosity),
            speak=speak,
            voice=pick_voice(voice, service.info) if speak else None,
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
