"""What a caller asks for. Each value is checked when it is built."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

import numpy as np

from ray_omni.pipeline.errors import BadRequest

MAX_STOP_STRINGS = 16
MAX_STOP_LENGTH = 256


def _require(holds: object, param: str, rule: str) -> None:
    if not holds:
        raise BadRequest(f"{param} must be {rule}.", param)


def _check_number(value: Any, param: str, low: float, high: float, *, whole: bool = False) -> None:
    if value is not None:
        is_number = isinstance(value, int if whole else int | float) and not isinstance(value, bool)
        kind = "a whole number" if whole else "a number"
        _require(is_number and low <= value <= high, param, f"{kind} from {low} to {high}")


def _is_array(value: object, rank: int, kind: type) -> bool:
    return isinstance(value, np.ndarray) and value.ndim == rank and value.size > 0 and np.issubdtype(value.dtype, kind)


def is_text(value: object) -> bool:
    """JSON can carry half of a surrogate pair, which no tokenizer accepts."""
    return isinstance(value, str) and value.encode(errors="replace").decode() == value


@dataclass(frozen=True, eq=False)
class Audio:
    """Mono floating-point samples from -1 to 1, at any rate."""

    samples: np.ndarray
    sample_rate: int

    def __post_init__(self) -> None:
        valid = _is_array(self.samples, 1, np.floating) and np.isfinite(self.samples).all()
        _require(valid, "samples", "a non-empty, one-dimensional array of finite floats")
        _check_number(self.sample_rate, "sample_rate", 1_000, 768_000, whole=True)

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.sample_rate

    @property
    def is_wordless(self) -> bool:
        """Whether it is too short for a word, or 60 dB below full scale. Speech models make words up for such audio."""
        return self.seconds < 0.15 or bool(np.ptp(self.samples) < 2e-3)


@dataclass(frozen=True, eq=False)
class Image:
    """RGB bytes, shaped (height, width, 3)."""

    pixels: np.ndarray

    def __post_init__(self) -> None:
        valid = _is_array(self.pixels, 3, np.uint8) and self.pixels.shape[-1] == 3
        _require(valid, "pixels", "a uint8 array shaped (height, width, 3)")


@dataclass(frozen=True, eq=False)
class Video:
    """Evenly spaced RGB frames, shaped (time, height, width, 3). The model hears `sound` if it is given."""

    frames: np.ndarray
    fps: float
    sound: Audio | None = None

    def __post_init__(self) -> None:
        valid = _is_array(self.frames, 4, np.uint8) and self.frames.shape[-1] == 3
        _require(valid, "frames", "a uint8 array shaped (time, height, width, 3)")
        _check_number(self.fps, "fps", 0.001, 1000)


Part = str | Audio | Image | Video


def decoded_bytes(part: Part) -> int:
    if isinstance(part, Video):
        return part.frames.nbytes + (decoded_bytes(part.sound) if part.sound else 0)
    if isinstance(part, str):
        return len(part)
    return part.samples.nbytes if isinstance(part, Audio) else part.pixels.nbytes


@dataclass(frozen=True)
class Message:
    role: Literal["system", "user", "assistant"]
    content: Part | Sequence[Part]

    def __post_init__(self) -> None:
        _require(self.role in ("system", "user", "assistant"), "role", "system, user or assistant")
        valid = isinstance(self.content, Part | Sequence) and all(
            is_text(part) or isinstance(part, Audio | Image | Video) for part in self.parts
        )
        _require(valid, "content", "valid Unicode text, Audio, Image, Video or a list of those")

    @property
    def parts(self) -> list[Part]:
        return [self.content] if isinstance(self.content, Part) else list(self.content)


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
        _check_number(self.temperature, "temperature", 0, 100)
        _check_number(self.top_p, "top_p", 0, 1)
        _check_number(self.top_k, "top_k", -1, 2**31, whole=True)
        _check_number(self.repetition_penalty, "repetition_penalty", 0.01, 100)
        _check_number(self.presence_penalty, "presence_penalty", -2, 2)
        _check_number(self.frequency_penalty, "frequency_penalty", -2, 2)
        _check_number(self.max_tokens, "max_tokens", 1, 2**31, whole=True)
        _check_number(self.seed, "seed", -(2**63), 2**64 - 1, whole=True)
        if isinstance(self.stop, str):
            object.__setattr__(self, "stop", (self.stop,))
        valid = isinstance(self.stop, Sequence) and len(self.stop) <= MAX_STOP_STRINGS
        valid = valid and all(is_text(text) and 0 < len(text) <= MAX_STOP_LENGTH for text in self.stop)
        _require(valid, "stop", f"at most {MAX_STOP_STRINGS} strings of 1 to {MAX_STOP_LENGTH} characters")
        _require(isinstance(self.stop_token_ids, Sequence), "stop_token_ids", "a list of token ids")
        for token in self.stop_token_ids:
            _check_number(token, "stop_token_ids", 0, 2**31, whole=True)
        object.__setattr__(self, "stop", tuple(self.stop))
        object.__setattr__(self, "stop_token_ids", tuple(self.stop_token_ids))
        _require(isinstance(self.ignore_eos, bool), "ignore_eos", "true or false")

    def over(self, defaults: "Sampling") -> "Sampling":
        """These settings, with `defaults` wherever one is None."""
        missing = [f.name for f in fields(self) if getattr(self, f.name) is None]
        return replace(self, **{name: getattr(defaults, name) for name in missing})


@dataclass(frozen=True)
class Request:
    messages: Sequence[Message] = ()
    speak: bool = field(default=False, kw_only=True)
    voice: str | None = field(default=None, kw_only=True)
    #: Text to give as the answer, in place of one that the model writes. `messages` may then be empty.
    say: str | None = field(default=None, kw_only=True)
    #: Seeds every stage that has no seed of its own.
    seed: int | None = field(default=None, kw_only=True)
    #: Only families read these three.
    thinker: Sampling = field(default=Sampling(), kw_only=True)
    talker: Sampling = field(default=Sampling(), kw_only=True)
    vocoder: Sampling = field(default=Sampling(), kw_only=True)
    #: A label for logs. It need not be unique: replies are routed by an id that the service makes.
    request_id: str | None = field(default=None, kw_only=True)
    timeout_s: float | None = field(default=None, kw_only=True)
    return_codes: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        valid = isinstance(self.messages, Sequence) and all(isinstance(m, Message) for m in self.messages)
        _require(valid and (self.messages or self.say is not None), "messages", "a non-empty list of messages")
        _require(self.say is None or (is_text(self.say) and self.say.strip()), "say", "non-empty text")
        _require(self.voice is None or is_text(self.voice), "voice", "a name")
        for name in (f.name for f in fields(self) if f.type is Sampling):
            _require(isinstance(getattr(self, name), Sampling), name, "a Sampling")
        _check_number(self.seed, "seed", -(2**63), 2**64 - 1, whole=True)
        _check_number(self.timeout_s, "timeout_s", 0.001, math.inf)
        if (label := self.request_id) is not None:
            valid = isinstance(label, str) and 0 < len(label) <= 128 and label.isascii() and label.isprintable()
            _require(valid, "request_id", "1 to 128 printable ASCII characters")
