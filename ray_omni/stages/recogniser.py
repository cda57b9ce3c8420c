"""What the listener stage needs of a speech recognition model."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ray_omni.media import silero
from ray_omni.stages.coverage import Clip, Draft

#: Every recogniser is given sound at the voice detector's rate.
SAMPLE_RATE = silero.RATE


@dataclass(frozen=True)
class Hints:
    """What a request says about its sound, and what it wants back."""

    #: With None, the recogniser detects the language.
    language: str | None = None
    #: Text that could have come before the speech.
    prompt: str = ""
    translate: bool = False
    #: Whether the caller wants the times of segments and words.
    timed: bool = False
    #: The language that was detected just before this sound.
    likely_language: str | None = None
    #: The only languages that may be detected. With none, any may be.
    languages: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class EncoderStep:
    """A window's input to one layer of an encoder. Windows that wait at the same layer pass through it together."""

    layer: int
    states: torch.Tensor


class Recogniser(ABC):
    #: How many windows it can transcribe at once. Each has a row, which is a number below this one.
    rows: int = 8
    #: The longest window that it takes, in seconds. The stage cuts a longer recording at its pauses.
    window_s: float = 25
    #: How much of the recording on each side of a window it is shown, as `Clip.surroundings`.
    surroundings_s: float = 0
    #: Windows are encoded together up to this many seconds of sound. A larger batch would delay the shortest of them.
    encoder_batch_s: float = 10

    def checked(self, hints: Hints) -> Hints:
        """The hints in the model's own terms. Raises `BadRequest` for any that it cannot follow."""
        return hints

    @abstractmethod
    def transcribe(self, clip: Clip, hints: Hints, row: int) -> Generator[Any, Any, Draft]:
        """Transcribe one window, as a generator, so that the stage can interleave and batch the windows' steps.

        Yield None to let other windows move. Yield an `EncoderStep` to have it passed to `encode`, or anything else
        to have it passed to `decode`, with what the other windows yielded. The generator is then sent its own result.
        """

    def encode(self, layer: int, states: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        """Pass several windows through one layer of the encoder, and return the output for each."""
        raise NotImplementedError

    def decode(self, rows: Sequence[int], inputs: Sequence[Any]) -> Sequence[Any]:
        """Take one step for several windows at once, and return a result for each."""
        raise NotImplementedError

    def stats(self) -> dict[str, Any]:
        """Anything to add to the replica's report in `/v1/status`."""
        return {}
