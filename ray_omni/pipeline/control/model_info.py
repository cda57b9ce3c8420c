"""What the served model can do, and the names that it and its voices answer to."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from ray_omni.common.errors import BadRequest, quoted
from ray_omni.media.voice_folder import VoiceFolder
from ray_omni.pipeline.control.voice_mix import is_mix, parse_mix, write_mix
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
    #: The voices that the model always has. There is none if it cannot speak. See `voice_names`.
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
    #: Whether a model that transcribes can be shown text that came before the speech.
    takes_transcription_prompt: bool = field(default=True, kw_only=True)
    #: Whether answers come from another service. Each request then costs money, and only that service counts tokens.
    is_remote: bool = field(default=False, kw_only=True)
    #: Whether a realtime session may start an answer before it is sure that the turn is over.
    drafts: bool = field(default=True, kw_only=True)
    #: The names that the model is served under, besides `name`.
    other_names: tuple[str, ...] = field(default=(), kw_only=True)
    #: More names for the voices, case-folded. None of them is a voice's own.
    voice_aliases: Mapping[str, str] = field(default_factory=dict, kw_only=True)
    voice_source: VoiceSource = field(default="name", kw_only=True)
    #: Where the clips of a model that clones voices are kept. It can change at any time.
    voice_folder: VoiceFolder | None = field(default=None, kw_only=True)
    #: Whether a request may name a weighted mix of the voices.
    mixes_voices: bool = field(default=False, kw_only=True)
    #: Which of `VOICE_OPTIONS` the voice honours. Three more may be listed: "sampling" stands for the temperature
    #: and its like, "more" for a text that comes in pieces, and "word_times" for telling when each word is said.
    speech_options: frozenset[str] = field(default=frozenset({"sampling"}), kw_only=True)

    @property
    def names(self) -> tuple[str, ...]:
        return self.name, *self.other_names

    def voice_names(self) -> list[str]:
        """The voices that a request can name now. The first is the default."""
        return (self.voice_folder and self.voice_folder.names()) or list(self.voices)

    def answers_to(self, name: str) -> bool:
        return name in self.names or bool(_OPENAI_MODELS.fullmatch(name))

    def refusal(self, ability: Ability) -> BadRequest:
        able = " and ".join(verb for own, verb in _VERBS.items() if own in self.abilities)
        return BadRequest(f"This model cannot {_VERBS[ability]}. It can only {able}.", "model")

    def check_transcription_prompt(self, prompt: str) -> None:
        if prompt.strip() and not self.takes_transcription_prompt:
            raise BadRequest("This model transcribes from sound alone. Leave out prompt and keywords.", "prompt")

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
        if folded in map(str.casefold, self.voice_names()):
            return voice
        if folded in self.voice_aliases:
            return self.voice_aliases[folded]
        return None if folded in _OPENAI_VOICES.split() else voice

    def voice(self, wanted: str | None) -> str:
        """The model's own name for a voice, an alias or a mix, which may be given in any letter case."""
        if not self.voices:
            raise BadRequest("This model cannot speak.", "modalities")
        wanted = self.unaliased(wanted)
        voices = self.voice_names()
        if wanted is None:
            return voices[0]
        for voice in voices:
            if voice.casefold() == wanted.casefold():
                return voice
        if self.mixes_voices and is_mix(wanted):
            single = replace(self, mixes_voices=False)
            return write_mix([(single.voice(name), weight) for name, weight in parse_mix(wanted)])
        listed = ", ".join(voices[:_MOST_LISTED_VOICES])
        if len(voices) > _MOST_LISTED_VOICES:
            listed += ", and more that /v1/audio/voices lists"
        raise BadRequest(f"Unknown voice {quoted(wanted)}. The voices are {listed}.", "voice")
