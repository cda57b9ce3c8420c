"""What the served model can do, and the names that it and its voices answer to."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from ray_omni.common.errors import BadRequest, quoted
from ray_omni.pipeline.protocol.request import VOICE_OPTIONS, Request

Ability = Literal["chat", "speech", "transcription"]
#: How a caller chooses a voice: by its name, by describing it, or with a clip to clone.
VoiceSource = Literal["name", "description", "clip"]

_VERBS: dict[Ability, str] = {"chat": "chat", "speech": "read a text aloud", "transcription": "transcribe"}
#: Clients send these names by default. A pattern takes whole series, since each release of a client brings new ones.
_OPENAI_MODELS = re.compile(
    r"(gpt-([3-9]|realtime|audio|live|transcribe)[a-z0-9.-]*|(o[1-9]|chatgpt|tts-1|whisper-1)(-[a-z0-9.-]+)?)"
)
_OPENAI_VOICES = "alloy ash ballad cedar coral echo fable marin nova onyx sage shimmer verse"
#: An error lists no more voices than this, since a model can have hundreds.
_MOST_LISTED_VOICES = 20


@dataclass(frozen=True)
class ModelInfo:
    name: str
    abilities: frozenset[Ability] = frozenset()
    #: Which of "audio", "image" and "video" the model takes.
    inputs: frozenset[str] = frozenset()
    #: The first voice is the default. There is none if the model cannot speak.
    voices: tuple[str, ...] = ()
    sample_rate: int = 0
    #: The most tokens in a prompt and its answer together. It is None if the model does not chat.
    context: int | None = None
    #: How many frames a second the model wants of a video.
    video_fps: float = 2.0
    #: Whether giving the model a clip's transcript is the same as giving it the clip.
    reads_transcripts: bool = False
    #: Whether a model that transcribes can also write the speech in English.
    translates: bool = field(default=True, kw_only=True)
    #: Whether answers come from another service. Each request then costs money, and only that service counts tokens.
    is_remote: bool = field(default=False, kw_only=True)
    #: Whether a realtime session may start an answer before it is sure that the turn is over.
    drafts: bool = field(default=True, kw_only=True)
    #: The names that the model is served under, besides `name`.
    other_names: tuple[str, ...] = field(default=(), kw_only=True)
    #: More names for the voices, case-folded. None of them is a voice's own.
    voice_aliases: Mapping[str, str] = field(default_factory=dict, kw_only=True)
    voice_source: VoiceSource = field(default="name", kw_only=True)
    #: Which of `VOICE_OPTIONS` the voice honours. Two more may be listed: "sampling" stands for the temperature and
    #: its like, and "more" for a text that comes in pieces.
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
        """Refuse an option that the voice would not honour. `param` is what the caller called it."""
        if option in self.speech_options:
            return
        param = param or option
        clones = option in VOICE_OPTIONS and VOICE_OPTIONS[option].clones
        cause = "cannot clone a voice" if clones else "has no such setting"
        raise BadRequest(f"{param}: this model {cause}. Leave it out.", param)

    def voice_for(self, request: Request) -> str:
        """The voice that is to speak a request. Refuses whatever the request asks that the voice would not honour."""
        for name, option in VOICE_OPTIONS.items():
            if getattr(request, name) not in (None, *option.neutral):
                self.check_speech_option(name)
        # OpenAI's clients must name a voice, even beside a clip.
        return self.voice(None if request.ref_audio else request.voice)

    def unaliased(self, voice: str | None) -> str | None:
        """What an alias stands for, or any other name as it is. None stands for the default voice."""
        if not voice:
            return None
        folded = voice.casefold()
        if folded in map(str.casefold, self.voices):
            return voice
        if folded in self.voice_aliases:
            return self.voice_aliases[folded]
        return None if folded in _OPENAI_VOICES.split() else voice

    def voice(self, wanted: str | None) -> str:
        """The model's own name for a voice or an alias, which may be given in any letter case."""
        if not self.voices:
            raise BadRequest("This model cannot speak.", "modalities")
        wanted = self.unaliased(wanted)
        if wanted is None:
            return self.voices[0]
        for voice in self.voices:
            if voice.casefold() == wanted.casefold():
                return voice
        listed = ", ".join(self.voices[:_MOST_LISTED_VOICES])
        if len(self.voices) > _MOST_LISTED_VOICES:
            listed += ", and more that /v1/audio/voices lists"
        raise BadRequest(f"Unknown voice {quoted(wanted)}. The voices are {listed}.", "voice")
