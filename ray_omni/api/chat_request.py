"""The body of a chat request, and how it becomes a `Request`."""

import base64
import zlib
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from ray_omni.api.errors import blaming, renaming
from ray_omni.api.loader import Loader, MediaFile
from ray_omni.api.wire import Body, Items, VoiceName, pick_voice
from ray_omni.config import Config
from ray_omni.media.fetch import read_inline
from ray_omni.pipeline.control.service import Service
from ray_omni.pipeline.errors import BadRequest
from ray_omni.pipeline.protocol.request import Message, Part, Request, Sampling

AudioFormat = Literal["wav", "pcm16", "pcm", "mp3", "flac", "opus", "aac"]

_KINDS = {"input_audio": "audio", "audio_url": "audio", "image_url": "image", "video_url": "video"}
_MAX_TRANSCRIPT_BYTES = 2**20


def audio_id(transcript: str) -> str:
    """The id holds the transcript itself, so any replica can read it back, at any time."""
    return "audio_" + base64.urlsafe_b64encode(zlib.compress(transcript.encode())).decode().rstrip("=")


def _transcript(identifier: str, most: int) -> str:
    reader = zlib.decompressobj()
    try:
        text = reader.decompress(read_inline(identifier.removeprefix("audio_")), max(1, most)).decode()
    except (BadRequest, zlib.error, UnicodeError):
        text = ""
    if not reader.eof:
        raise BadRequest("This is not the id of an earlier answer, or the earlier answers are too long.")
    return text


class Source(Body):
    data: str = Field(validation_alias=AliasChoices("data", "url"))


Media = Annotated[Source, BeforeValidator(lambda v: {"url": v} if isinstance(v, str) else v)]


class ContentPart(Body):
    type: Literal["text", "refusal", "input_audio", "audio_url", "image_url", "video_url"]
    text: str | None = None
    refusal: str | None = None
    input_audio: Media | None = None
    audio_url: Media | None = None
    image_url: Media | None = None
    video_url: Media | None = None

    @property
    def value(self) -> str | Source:
        return getattr(self, self.type)

    @model_validator(mode="after")
    def _filled(self) -> Self:
        if self.value is None:
            raise ValueError(f"A part of type {self.type} needs the field {self.type}")
        return self


def _as_parts(content: Any) -> Any:
    parts = [content] if isinstance(content, str) else content
    if not isinstance(parts, list):
        raise ValueError("Input should be a string or a list of parts")
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]


class SpokenTurn(Body):
    id: str


class ChatMessage(Body):
    unsupported: ClassVar = {"tool_calls": (), "function_call": ()}

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[Items[ContentPart], BeforeValidator(_as_parts)] = ()
    audio: SpokenTurn | None = None

    @model_validator(mode="after")
    def _filled(self) -> Self:
        if not self.content and not self.audio:
            raise ValueError("A message needs content, or the audio.id of an earlier answer")
        return self


class SamplingBody(Body):
    unsupported: ClassVar = {
        "n": (1,),
        "best_of": (1,),
        "logprobs": (False,),
        "top_logprobs": (0,),
        "prompt_logprobs": (),
        "logit_bias": (),
        "min_p": (0,),
        "min_tokens": (0,),
        "use_beam_search": (False,),
        "bad_words": (),
        "allowed_token_ids": (),
        "structured_outputs": (),
        "include_stop_str_in_output": (False,),
    }

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    max_tokens: int | None = None
    seed: int | None = None
    stop: Annotated[Items[str], BeforeValidator(lambda v: ([v] if v else []) if isinstance(v, str) else v)] = ()
    stop_token_ids: Items[int] = ()
    ignore_eos: bool = False

    def given(self) -> dict[str, Any]:
        return self.model_dump(include=set(SamplingBody.model_fields), exclude_unset=True)


class AudioOptions(Body):
    voice: VoiceName | None = None
    format: AudioFormat = "wav"


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class ProcessorOptions(Body):
    use_audio_in_video: bool = False


class ChatBody(SamplingBody):
    unsupported: ClassVar = {
        **SamplingBody.unsupported,
        "tools": (),
        "tool_choice": ("none", "auto"),
        "functions": (),
        "function_call": ("none", "auto"),
        "response_format": ({"type": "text"},),
        "reasoning_effort": ("none",),
        "verbosity": ("medium",),
        "web_search_options": (),
        "moderation": (),
        "guided_json": (),
        "guided_regex": (),
        "guided_choice": (),
        "guided_grammar": (),
        "chat_template": (),
        "chat_template_kwargs": (),
        "add_generation_prompt": (True,),
        "continue_final_message": (False,),
        "truncate_prompt_tokens": (),
        "echo": (False,),
    }

    model: str | None = None
    messages: Items[ChatMessage]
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
        return {**names, "speak": "modalities"}

    async def to_request(self, service: Service, config: Config, request_id: str) -> Request:
        voice = (self.audio and self.audio.voice) or self.voice or self.speaker
        implied = self.audio or voice or any(self.sampling_params_list[1:])
        speak = "audio" in (self.modalities or (["audio"] if implied else config.default_modalities))
        thinker, talker, vocoder = map(self._sampling, range(3))
        return Request(
            await self._messages(service, config),
            speak=speak,
            voice=pick_voice(voice, service.info) if speak else None,
            seed=self.seed,
            thinker=thinker,
            talker=talker,
            vocoder=vocoder,
            request_id=request_id,
            timeout_s=self.timeout_s,
            return_codes=self.return_codes,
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

    async def _messages(self, service: Service, config: Config) -> list[Message]:
        files = [
            MediaFile(_KINDS[part.type], part.value.data, f"messages[{i}].content[{j}]")
            for i, message in enumerate(self.messages)
            for j, part in enumerate(message.content)
            if isinstance(part.value, Source)
        ]
        loader = Loader(service, config.limits, sound_in_video=self.mm_processor_kwargs.use_audio_in_video)
        media, messages, room = iter(await loader.load(files)), [], _MAX_TRANSCRIPT_BYTES
        for i, message in enumerate(self.messages):
            parts: list[Part] = [next(media) if isinstance(p.value, Source) else p.value for p in message.content]
            if message.audio and not any(parts):
                with blaming(f"messages[{i}].audio.id"):
                    parts = [transcript := _transcript(message.audio.id, room)]
                room -= len(transcript)
            messages.append(Message("system" if message.role == "developer" else message.role, parts))
        return messages
