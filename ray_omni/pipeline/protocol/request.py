"""What a caller asks for. Each value is checked when it is built."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, NamedTuple

from ray_omni.common.checks import check_number, is_json_object, is_list_of, is_text, require
from ray_omni.media.items import Audio, Image, Video
from ray_omni.pipeline.protocol.tools import MAX_TOOLS, Tool, ToolCall, ToolChoice

MAX_STOP_STRINGS = 16
MAX_STOP_LENGTH = 256
MAX_LOGPROBS = 20


Part = str | Audio | Image | Video


def decoded_bytes(part: Part) -> int:
    if isinstance(part, Video):
        return part.frames.nbytes + (decoded_bytes(part.sound) if part.sound else 0)
    if isinstance(part, str):
        return len(part)
    return part.samples.nbytes if isinstance(part, Audio) else part.pixels.nbytes


@dataclass(frozen=True)
class Message:
    role: Literal["system", "user", "assistant", "tool"]
    content: Part | Sequence[Part]
    #: The calls that the assistant made after its content.
    tool_calls: Sequence[ToolCall] = field(default=(), kw_only=True)
    #: What the assistant thought before its content.
    reasoning: str = field(default="", kw_only=True)
    #: In a tool's message, the call whose result this is.
    tool_call_id: str | None = field(default=None, kw_only=True)
    #: Who is speaking, to tell participants with one role apart. For a tool, the function's name.
    name: str | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        require(self.role in ("system", "user", "assistant", "tool"), "role", "system, user, assistant or tool")
        valid = is_list_of(self.tool_calls, ToolCall) and (self.role == "assistant" or not self.tool_calls)
        require(valid, "tool_calls", "a list of ToolCall, in a message of the assistant")
        require(is_text(self.reasoning), "reasoning", "text")
        require(self.name is None or is_text(self.name), "name", "text")
        require(self.role != "tool" or is_text(self.tool_call_id), "tool_call_id", "the id of a call")
        valid = isinstance(self.content, Part | Sequence) and all(
            is_text(part) or isinstance(part, Audio | Image | Video) for part in self.parts
        )
        require(valid, "content", "valid Unicode text, Audio, Image, Video or a list of those")

    @property
    def parts(self) -> list[Part]:
        return [self.content] if isinstance(self.content, Part) else list(self.content)


def media_in(messages: Sequence[Message]) -> list[tuple[str, Audio | Image | Video]]:
    """Each part that is not text, with its place in the request."""
    return [
        (f"messages[{message_index}].content[{part_index}]", part)
        for message_index, message in enumerate(messages)
        for part_index, part in enumerate(message.parts)
        if not isinstance(part, str)
    ]


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How one stage picks its output. None means the model's default. A frame of speech counts as a token."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    max_tokens: int | None = None
    seed: int | None = None
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False

    def __post_init__(self) -> None:
        check_number(self.temperature, "temperature", 0, 100)
        check_number(self.top_p, "top_p", 0, 1)
        check_number(self.top_k, "top_k", -1, 2**31, whole=True)
        check_number(self.repetition_penalty, "repetition_penalty", 0.01, 100)
        check_number(self.presence_penalty, "presence_penalty", -2, 2)
        check_number(self.frequency_penalty, "frequency_penalty", -2, 2)
        check_number(self.max_tokens, "max_tokens", 1, 2**31, whole=True)
        check_number(self.seed, "seed", -(2**63), 2**64 - 1, whole=True)
        if isinstance(self.stop, str):
            object.__setattr__(self, "stop", (self.stop,))
        valid = isinstance(self.stop, Sequence) and len(self.stop) <= MAX_STOP_STRINGS
        valid = valid and all(is_text(text) and 0 < len(text) <= MAX_STOP_LENGTH for text in self.stop)
        require(valid, "stop", f"at most {MAX_STOP_STRINGS} strings of 1 to {MAX_STOP_LENGTH} characters")
        require(isinstance(self.stop_token_ids, Sequence), "stop_token_ids", "a list of token ids")
        for token in self.stop_token_ids:
            check_number(token, "stop_token_ids", 0, 2**31, whole=True)
        object.__setattr__(self, "stop", tuple(self.stop))
        object.__setattr__(self, "stop_token_ids", tuple(self.stop_token_ids))
        require(isinstance(self.ignore_eos, bool), "ignore_eos", "true or false")

    def over(self, defaults: "Sampling") -> "Sampling":
        """These settings, with `defaults` wherever one is None."""
        missing = [own.name for own in fields(self) if getattr(self, own.name) is None]
        return replace(self, **{name: getattr(defaults, name) for name in missing})


class VoiceOption(NamedTuple):
    """Describes a field of a `Request` that only some voices honour. The others refuse it."""

    #: The values, besides None, that ask for nothing.
    neutral: tuple[Any, ...]
    #: Whether the field is about cloning a voice.
    clones: bool


def _voice_option(*neutral: Any, clones: bool = False) -> dict[type, VoiceOption]:
    return {VoiceOption: VoiceOption(neutral, clones)}


@dataclass(frozen=True)
class Request:
    messages: Sequence[Message] = ()
    speak: bool = field(default=False, kw_only=True)
    voice: str | None = field(default=None, kw_only=True)
    #: Text to give as the answer, in place of one that the model writes. `messages` may then be empty.
    say: str | None = field(default=None, kw_only=True)
    #: Whether fenced blocks of code in `say` are read aloud. Otherwise each is announced and skipped.
    read_code: bool = field(default=False, kw_only=True)
    #: Seeds every stage that has no seed of its own.
    seed: int | None = field(default=None, kw_only=True)
    #: How each stage samples. The pipeline passes these on, and only the models read them.
    thinker: Sampling = field(default=Sampling(), kw_only=True)
    talker: Sampling = field(default=Sampling(), kw_only=True)
    vocoder: Sampling = field(default=Sampling(), kw_only=True)
    #: A label for logs. It need not be unique: replies are routed by an id that the service makes.
    request_id: str | None = field(default=None, kw_only=True)
    timeout_s: float | None = field(default=None, kw_only=True)
    return_codes: bool = field(default=False, kw_only=True)
    #: Tell when each word is said, if the voice knows.
    return_word_times: bool = field(default=False, kw_only=True)
    tools: Sequence[Tool] = field(default=(), kw_only=True)
    tool_choice: ToolChoice = field(default="auto", kw_only=True)
    parallel_tool_calls: bool = field(default=True, kw_only=True)
    #: A JSON Schema that the answer's text is held to.
    schema: Mapping[str, Any] | None = field(default=None, kw_only=True)
    #: Variables for the model's chat template, such as `enable_thinking`.
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict, kw_only=True)
    #: Return each token's log-probability, and those of this many of the likeliest in its place.
    logprobs: int | None = field(default=None, kw_only=True)
    #: The language of the speech, by its English name or its code. None leaves it to the model.
    language: str | None = field(default=None, kw_only=True, metadata=_voice_option("", "auto", "Auto"))
    #: How to speak, or a description of the voice. A voice that cannot follow them ignores them.
    instructions: str | None = field(default=None, kw_only=True)
    #: A clip whose voice is cloned in place of `voice`.
    ref_audio: Audio | None = field(default=None, kw_only=True, metadata=_voice_option(clones=True))
    #: What is said in `ref_audio`.
    ref_text: str | None = field(default=None, kw_only=True, metadata=_voice_option("", clones=True))
    #: Clone from the clip's speaker embedding alone, which needs no transcript.
    x_vector_only_mode: bool = field(default=False, kw_only=True, metadata=_voice_option(False, clones=True))
    #: Whether the model reads all of a passage before it speaks. None leaves it to the model.
    non_streaming_mode: bool | None = field(default=None, kw_only=True, metadata=_voice_option())

    def __post_init__(self) -> None:
        valid = is_list_of(self.messages, Message)
        require(valid and (self.messages or self.say is not None), "messages", "a non-empty list of messages")
        require(self.say is None or (is_text(self.say) and self.say.strip()), "say", "non-empty text")
        require(self.voice is None or is_text(self.voice), "voice", "a name")
        for own in fields(self):
            if own.type is Sampling:
                require(isinstance(getattr(self, own.name), Sampling), own.name, "a Sampling")
        check_number(self.seed, "seed", -(2**63), 2**64 - 1, whole=True)
        check_number(self.timeout_s, "timeout_s", 0.001, math.inf)
        if (label := self.request_id) is not None:
            valid = isinstance(label, str) and 0 < len(label) <= 128 and label.isascii() and label.isprintable()
            require(valid, "request_id", "1 to 128 printable ASCII characters")
        self._check_tools()
        require(self.schema is None or is_json_object(self.schema), "schema", "a JSON Schema object")
        require(is_json_object(self.chat_template_kwargs), "chat_template_kwargs", "a JSON object")
        check_number(self.logprobs, "logprobs", 0, MAX_LOGPROBS, whole=True)
        for name in ("language", "instructions", "ref_text"):
            require(getattr(self, name) is None or is_text(getattr(self, name)), name, "text")
        require(isinstance(self.ref_audio, Audio | None), "ref_audio", "an Audio")
        for name in ("read_code", "x_vector_only_mode", "non_streaming_mode"):
            require(isinstance(getattr(self, name), bool | None), name, "true or false")

    def _check_tools(self) -> None:
        tools = self.tools
        choice = self.tool_choice
        require(is_list_of(tools, Tool) and len(tools) <= MAX_TOOLS, "tools", f"a list of at most {MAX_TOOLS} tools")
        require(len({tool.name for tool in tools}) == len(tools), "tools", "a list in which no name is repeated")
        valid = choice in ("auto", "none") or choice in tools or (choice == "required" and bool(tools))
        require(valid, "tool_choice", '"auto", "none" or, if there are tools, "required" or one of them')


VOICE_OPTIONS: Mapping[str, VoiceOption] = {
    own.name: own.metadata[VoiceOption] for own in fields(Request) if VoiceOption in own.metadata
}
