"""What transformers makes of a model, for `ray-omni verify` and the tests to compare with."""

from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
import torch

from ray_omni.pipeline.protocol.events import Reply
from ray_omni.pipeline.protocol.request import Request

Chooser = Literal["thinker", "talker", "predictor"]


@dataclass(frozen=True, eq=False)
class Choice:
    """A token or a code that the reference was made to choose, with the scores that it had given."""

    part: Chooser
    #: Which token, or which frame.
    position: int
    chosen: int
    scores: torch.Tensor
    #: Which code of the frame.
    group: int = 0

    @property
    def shortfall(self) -> float:
        return float(self.scores.max() - self.scores[self.chosen])


class Reference(Protocol):
    def follow(self, request: Request, reply: Reply) -> list[Choice]:
        """Run forced along the reply's tokens and codes."""

    def waveform(self, request: Request, codes: list[list[int]]) -> np.ndarray:
        """A one-piece decode, for a family whose talker samples codes."""


def decibels(signal: np.ndarray, copy: np.ndarray) -> float:
    """How far the copy's error is below the signal."""
    return float(10 * np.log10(max(signal.var(), 1e-20) / max(np.square(signal - copy).mean(), 1e-20)))
