"""A request to write speech down, and what comes back."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from ray_omni.common.checks import is_list_of, is_text
from ray_omni.common.errors import BadRequest
from ray_omni.media.items import Audio
from ray_omni.pipeline.protocol.events import TextDelta

#: Of a longer prompt, a model would read only the end anyway.
_PROMPT_CHARACTERS = 4096


@dataclass(frozen=True)
class Transcription:
    audio: Audio
    #: With None or "auto", the model detects the language.
    language: str | None = None
    #: Text that could have come before the speech. It shows the model names, spellings and a style.
    prompt: str = ""
    #: Write it in English, whatever is spoken.
    translate: bool = False
    times: Literal["segment", "word"] | None = None
    request_id: str | None = None
    #: The code of the language that was detected just before this audio. It sways the detection, and forces nothing.
    likely_language: str | None = field(default=None, kw_only=True)
    #: If `language` is not given, the model chooses only among these. With none, it chooses among all that it knows.
    languages: Sequence[str] = field(default=(), kw_only=True)

    def __post_init__(self) -> None:
        if not isinstance(self.audio, Audio):
            raise BadRequest(f"Expected a ray_omni.Audio, not a {type(self.audio).__name__}.", "audio")
        for name, text in ("language", self.language or ""), ("prompt", self.prompt):
            if not is_text(text):
                raise BadRequest(f"{name} must be valid Unicode text.", name)
        object.__setattr__(self, "prompt", self.prompt.strip()[-_PROMPT_CHARACTERS:])
        if not is_list_of(self.languages, str) or not all(map(is_text, self.languages)):
            raise BadRequest("languages must be a list of valid Unicode texts.", "languages")
        object.__setattr__(self, "language", given_language(self.language))
        object.__setattr__(self, "languages", tuple(filter(given_language, self.languages)))


def given_language(language: str | None) -> str | None:
    """The language that a caller named, or None if the caller leaves it to the model."""
    return None if (language or "").strip().lower() in ("", "auto") else language


@dataclass(frozen=True)
class Word:
    #: With its punctuation, and the space before it if it has one.
    text: str
    start: float
    end: float
    tokens: list[int]


@dataclass(frozen=True)
class TranscriptSegment:
    """About one sentence. Times are seconds from the start of the recording."""

    text: str
    start: float
    end: float
    words: list[Word] = field(default_factory=list)
    avg_logprob: float = 0.0
    no_speech_prob: float = 0.0


@dataclass(frozen=True)
class TranscriptDelta(TextDelta):
    """More of a transcript. Joined and stripped, the texts are the whole."""

    #: The code of the language that is spoken, if the model tells it.
    language: str | None = None
    #: If times were asked for. One that starts where the last one did continues it.
    segments: list[TranscriptSegment] = field(default_factory=list)


def join(parts: Sequence[TranscriptDelta]) -> TranscriptDelta:
    """The parts as one. Its language is the one that most of its text is in."""
    lengths: Counter[str | None] = Counter()
    for part in parts:
        lengths[part.language] += len(part.text)
    return TranscriptDelta(
        "".join(part.text for part in parts),
        [token for part in parts for token in part.token_ids],
        max(lengths, key=lengths.__getitem__, default=None),
        [segment for part in parts for segment in part.segments],
    )
