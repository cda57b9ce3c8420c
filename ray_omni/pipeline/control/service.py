"""The one request path, as the routes see it."""

import re
from collections.abc import AsyncGenerator, AsyncIterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from ray_omni.pipeline.control.admission import Admission
from ray_omni.pipeline.errors import BadRequest, quoted
from ray_omni.pipeline.protocol.events import Event
from ray_omni.pipeline.protocol.request import Request
from ray_omni.pipeline.protocol.transcription import Transcription

Ability = Literal["chat", "speech", "transcription"]
TaskType = Literal["CustomVoice", "VoiceDesign", "Base"]
_VERBS: dict[Ability, str] = {"chat": "chat", "speech": "read a text aloud", "transcription": "transcribe"}
#: The fields that only some voices honour, each with the values that ask for nothing.
_SPEECH_OPTIONS = {
    "language": ("", "auto", "Auto"),
    "ref_audio": (),
    "ref_text": ("",),
    "x_vector_only_mode": (False,),
    "non_streaming_mode": (),
}
#: Clients send these by default. Models go by family, since each release of a client brings new ones.
_OPENAI_MODELS = re.compile(
    r"(gpt-([3-9]|realtime|audio|live|transcribe)[a-z0-9.-]*|(o[1-9]|chatgpt|tts-1|whisper-1)(-[a-z0-9.-]+)?)"
)
_OPENAI_VOICES = "alloy ash ballad cedar coral echo fable marin nova onyx sage shimmer verse"
#: A voice can have hundreds of speakers.
_MOST_LISTED_VOICES = 20


@dataclass(frozen=True)
class ModelInfo:
    name: str
    abilities: frozenset[Ability]
    #: Which of "audio", "image" and "video" it takes.
    inputs: frozenset[str] = frozenset()
    #: The first is the default. Empty if the model cannot speak.
    voices: tuple[str, ...] = ()
    sample_rate: int = 0
    #: The most tokens in a prompt and its answer together. None if the model does not chat.
    context: int | None = None
    #: How many frames a second the model wants of a video.
    video_fps: float = 2.0
    #: Whether giving it a clip's transcript is the same as giving it the clip.
    reads_transcripts: bool = False
    #: Whether a model that transcribes can also write the speech in English.
    translates: bool = field(default=True, kw_only=True)
    #: The names that it is served under, besides `name`.
    other_names: tuple[str, ...] = field(default=(), kw_only=True)
    #: More names for its voices, case-folded. None of them is a voice's own.
    voice_aliases: Mapping[str, str] = field(default_factory=dict, kw_only=True)
    #: Where its voice comes from, in vLLM-Omni's words: a name, a description or a clip.
    task_type: TaskType = field(default="CustomVoice", kw_only=True)
    #: Which of the optional fields of speech it honours. "sampling" stands for the temperature and its like,
    #: and "more" for a text that comes in pieces.
    speech_options: frozenset[str] = field(default=frozenset({"sampling"}), kw_only=True)

    @property
    def names(self) -> tuple[str, ...]:
        return self.name, *self.other_names

    def answers_to(self, name: str) -> bool:
        return name in self.names or bool(_OPENAI_MODELS.fullmatch(name))

    def refusal(self, ability: Ability) -> BadRequest:
        able = " and ".join(verb for own, verb in _VERBS.items() if own in self.abilities)
        return BadRequest(f"This model cannot {_VERBS[ability]}. It can only {able}.", "model")

    def check_speech_option(self, option: str, param: str | None = None) -> None:
        if option not in self.speech_options:
            cause = "cannot clone a voice" if option.startswith(("ref_", "x_vector")) else "has no such setting"
            raise BadRequest(f"{param or option}: this model {cause}. Leave it out.", param or option)

    def voice_for(self, request: Request) -> str:
        """Refuses what the request asks of the voice, if the model would not honour it."""
        for name, harmless in _SPEECH_OPTIONS.items():
            if getattr(request, name) not in (None, *harmless):
                self.check_speech_option(name)
        # OpenAI's clients must name a voice, even beside a clip.
        return self.voice(None if request.ref_audio else request.voice)

    def unaliased(self, voice: str | None) -> str | None:
        """What an alias stands for, or any other name as it is. OpenAI's names are aliases of None, the default."""
        folded = (voice or "").casefold()
        if folded in map(str.casefold, self.voices):
            return voice
        return self.voice_aliases.get(folded, None if folded in _OPENAI_VOICES.split() else voice or None)

    def voice(self, wanted: str | None) -> str:
        """The model's own name for a voice or an alias that is given in any letter case."""
        if not self.voices:
            raise BadRequest("This model cannot speak.", "modalities")
        wanted = self.unaliased(wanted)
        for voice in self.voices:
            if wanted is None or voice.casefold() == wanted.casefold():
                return voice
        listed = ", ".join(self.voices[:_MOST_LISTED_VOICES])
        if len(self.voices) > _MOST_LISTED_VOICES:
            listed += ", and more that /v1/audio/voices lists"
        raise BadRequest(f"Unknown voice {quoted(wanted or '')}. The voices are {listed}.", "voice")


class Service(Protocol):
    info: ModelInfo
    admission: Admission

    def stream(self, request: Request, more: AsyncIterable[str] | None = None) -> AsyncGenerator[Event, None]:
        """Answer a request. Closing the generator aborts it in every stage.

        With `more`, the request stays open: each piece is added to its `say` as it comes.
        """

    def listen(self, request: Transcription) -> AsyncGenerator[Event, None]:
        """Each `TranscriptDelta`, then `Done`. `Started` may come anywhere before that, and tells nothing."""

    async def status(self) -> dict[str, Any]: ...

    async def missing_stages(self) -> list[str]:
        """The stages that have no replica able to serve."""
