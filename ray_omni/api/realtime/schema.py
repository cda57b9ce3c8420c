"""The settings and events that a realtime client sends."""

from functools import reduce
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import BeforeValidator, ConfigDict, Field, field_serializer, model_validator

from ray_omni.api.answer_options import Effort
from ray_omni.api.transcript import TranscriptionHints
from ray_omni.media.items import Audio
from ray_omni.media.smart_turn import SmartTurn
from ray_omni.media.turns import TurnRules
from ray_omni.schemas.body import Body, Items, VoiceName
from ray_omni.schemas.tools import Function, WireChoice

Milliseconds = Annotated[int, Field(ge=0, le=10_000)]
Identifier = Annotated[str, Field(min_length=1, max_length=128)]
#: Null turns these settings off. For any other setting, it means no change.
_SWITCHES = {"turn_detection", "transcription", "idle_timeout_ms"}
#: An update replaces these objects whole. It changes any other object key by key.
_WHOLE = {"format", "tool_choice", "chat_template_kwargs", "truncation"}


class _Eagerness(NamedTuple):
    #: The silence after which Smart Turn is asked.
    silence_s: float
    #: The turn ends if Smart Turn gives more than this chance that it is over.
    least_chance: float
    #: Otherwise it ends after this much silence, as OpenAI's turns do.
    longest_silence_s: float


_EAGERNESS = {
    "high": _Eagerness(0.2, 0.35, 2),
    "medium": _Eagerness(0.3, 0.5, 4),
    "auto": _Eagerness(0.3, 0.5, 4),
    "low": _Eagerness(0.6, 0.8, 8),
}


class WireFormat(Body):
    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] = "audio/pcm"
    rate: Literal[8_000, 16_000, 24_000, 48_000] = 24_000

    @model_validator(mode="after")
    def _g711_has_one_rate(self) -> Self:
        if self.type != "audio/pcm":
            if self.rate not in (8_000, 24_000):  # A client may change the type alone, and send PCM's rate back.
                raise ValueError("G.711 has a rate of 8000")
            self.rate = 8_000
        return self

    @property
    def name(self) -> str:
        return self.type.removeprefix("audio/")


class TurnDetection(Body):
    type: Literal["server_vad", "semantic_vad"] = "server_vad"
    threshold: Annotated[float, Field(ge=0, le=1)] = 0.5
    prefix_padding_ms: Milliseconds = 300
    silence_duration_ms: Milliseconds = 500
    eagerness: Literal["low", "medium", "high", "auto"] = "auto"
    idle_timeout_ms: Annotated[int, Field(ge=100, le=3_600_000)] | None = None
    create_response: bool = True
    interrupt_response: bool = True

    def rules(self, model: SmartTurn | None) -> TurnRules:
        """When a turn starts and ends. With no `model`, a fixed silence ends it."""
        padding_s = self.prefix_padding_ms / 1000
        if model is None:
            return TurnRules(self.threshold, padding_s, self.silence_duration_ms / 1000)
        eagerness = _EAGERNESS[self.eagerness]

        def has_finished(turn: Audio) -> bool:
            return model.finished(turn) > eagerness.least_chance

        return TurnRules(self.threshold, padding_s, eagerness.silence_s, has_finished, eagerness.longest_silence_s)


class TranscriptionSettings(TranscriptionHints):
    model: str | None = None


class InputSettings(Body):
    format: WireFormat = WireFormat()
    transcription: TranscriptionSettings | None = None
    turn_detection: TurnDetection | None = None

    @field_serializer("transcription")
    def _as_given(self, transcription: TranscriptionSettings | None) -> Any:
        """Pipecat stops at a key that it does not know."""
        return transcription.model_dump(exclude_defaults=True) if transcription else None


class OutputSettings(Body):
    format: WireFormat = WireFormat()
    voice: VoiceName | None = None
    speed: Annotated[float, Field(ge=0.25, le=4)] = 1


class AudioSettings(Body):
    input: InputSettings = InputSettings()
    output: OutputSettings = OutputSettings()


class ReasoningSettings(Body):
    effort: Effort | None = None


class TokenLimits(Body):
    post_instructions: Annotated[int, Field(ge=0, le=2**31)] | None = None


class RetentionRatio(Body):
    type: Literal["retention_ratio"] = "retention_ratio"
    retention_ratio: Annotated[float, Field(ge=0, le=1)]
    token_limits: TokenLimits | None = None


def _checked_truncation(value: Any) -> Any:
    """A union's own errors would name its members as if they were fields."""
    if isinstance(value, dict):
        return RetentionRatio.model_validate(value)
    if value not in ("auto", "disabled"):
        raise ValueError("Input should be 'auto', 'disabled' or an object with a retention_ratio")
    return value


class SessionSettings(Body):
    # A client of the beta protocol should learn that its settings have moved.
    model_config = ConfigDict(extra="forbid")
    unsupported: ClassVar = {"prompt": (), "include": ()}

    type: Literal["realtime", "transcription"] = "realtime"
    object: str = "realtime.session"
    id: str | None = None
    model: str | None = None
    instructions: str = ""
    output_modalities: Annotated[Items[Literal["text", "audio"]], Field(min_length=1)] = ("audio",)
    audio: AudioSettings = AudioSettings()
    #: None is the protocol's "inf".
    max_output_tokens: Annotated[
        Annotated[int, Field(ge=1, le=2**31)] | None,
        BeforeValidator(lambda v: None if v == "inf" else v, json_schema_input_type=int | Literal["inf"] | None),
    ] = None
    truncation: Annotated[Literal["auto", "disabled"] | RetentionRatio, BeforeValidator(_checked_truncation)] = "auto"
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    return_timings: bool = False
    tracing: Any = Field(None, exclude=True)
    tools: Items[Function] = ()
    tool_choice: WireChoice = "auto"
    parallel_tool_calls: bool | None = None
    reasoning: ReasoningSettings = ReasoningSettings()
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    @field_serializer("tool_choice")
    def _as_given(self, choice: WireChoice) -> Any:
        """The choice goes back in the form in which the client sent it."""
        return choice if isinstance(choice, str) else choice.model_dump(exclude_defaults=True) | {"type": choice.type}

    @property
    def answers(self) -> bool:
        return self.type == "realtime"

    @property
    def speaks(self) -> bool:
        return "audio" in self.output_modalities

    def wire(self) -> dict[str, Any]:
        """The session as a client is shown it. A transcription session has only its input settings."""
        if self.answers:
            return self.model_dump()
        shown = self.model_dump(include={"type": True, "return_timings": True, "audio": {"input"}})
        return shown | {"object": "realtime.transcription_session"}

    def changed_by(self, *updates: dict[str, Any]) -> dict[str, Any]:
        """The settings with these updates applied in turn, as a dict that is still to be validated."""
        return reduce(_merge, updates, self.model_dump())


def _merge(old: Any, new: Any) -> Any:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    merged = dict(old)
    for key, value in new.items():
        if value is None and key not in _SWITCHES:
            continue
        merged[key] = value if key in _WHOLE else _merge(old.get(key), value)
    return merged


class Content(Body):
    type: Literal["input_text", "output_text", "input_audio", "output_audio", "input_image"]
    text: str | None = None
    transcript: str | None = None
    audio: str | None = None
    image_url: str | None = None


class NewItem(Body):
    """The fields that every kind of item has."""

    type: Literal["message", "function_call", "function_call_output"] = "message"
    id: Identifier | None = None


class NewMessage(NewItem):
    role: Literal["system", "user", "assistant"]
    content: Items[Content]


class NewCall(NewItem):
    call_id: Identifier | None = None
    name: Identifier
    arguments: str = "{}"


class NewResult(NewItem):
    call_id: Identifier
    output: str = ""


class CreateItem(Body):
    item: dict[str, Any]
    previous_item_id: Identifier | None = None


class ItemReference(Body):
    item_id: Identifier


class Truncate(ItemReference):
    content_index: Literal[0] = 0
    audio_end_ms: Annotated[int, Field(ge=0, le=2**31)]


class Append(Body):
    audio: str


class UpdateSession(Body):
    session: dict[str, Any]


class ResponseOptions(Body):
    """Any other field overrides the session's setting, for one response."""

    model_config = ConfigDict(extra="allow")

    conversation: Literal["auto", "none"] = "auto"
    input: Items[dict[str, Any]] | None = None
    metadata: dict[str, str] | None = None


class CreateResponse(Body):
    response: ResponseOptions = ResponseOptions.model_validate({})


class Cancel(Body):
    response_id: Identifier | None = None


class SecretLifetime(Body):
    anchor: Literal["created_at"] = "created_at"
    seconds: Annotated[int, Field(ge=10, le=7200)] = 600


class SecretBody(Body):
    expires_after: SecretLifetime = SecretLifetime()
    session: dict[str, Any] = Field(default_factory=dict)
