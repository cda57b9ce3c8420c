"""Finds where a sound track has no packets, so that silence can keep the rest of it at the right time."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import av
import numpy as np

from ray_omni.media.timeline import JITTER_S

#: If the timestamps come back within this many seconds of sound after a jump forward, the jump was an error.
_STRAY_S = 1


class _Gap(NamedTuple):
    #: The seconds of decoded sound before the gap.
    after: float
    #: The seconds of silence in this gap and all earlier ones.
    total: float


class Gaps:
    """Compares each frame's timestamp with the amount of sound before it.

    Small differences add up until they pass `JITTER_S`, so a clean file gets no gap and a lossy one does not drift.
    No sound is ever dropped: where timestamps overlap, the frames simply follow each other.
    """

    def __init__(self, origin: float | None) -> None:
        """`origin` is the time of the first sample to give. With None, that is the first frame's time."""
        self.origin = origin
        self._decoded = 0.0
        self._gaps: list[_Gap] = []

    @property
    def seconds(self) -> float:
        """The length of all the gaps so far."""
        return self._gaps[-1].total if self._gaps else 0.0

    def watch(self, frames: Iterable[av.AudioFrame]) -> Iterator[av.AudioFrame]:
        """Pass the frames on, and note the gaps between them."""
        for frame in frames:
            if frame.time is not None:
                self._note(frame.time)
            self._decoded += frame.samples / frame.sample_rate
            yield frame

    def fill(self, pieces: Iterable[np.ndarray], rate: int) -> Iterator[np.ndarray]:
        """The decoded samples, with silence in each gap. Call it once all the frames have been watched."""
        gaps = deque(self._gaps)
        position = 0
        silent = 0
        for piece in pieces:
            while gaps and (cut := round(gaps[0].after * rate) - position) < len(piece):
                cut = max(cut, 0)
                yield piece[:cut]
                piece = piece[cut:]
                position += cut
                missing = round(gaps.popleft().total * rate) - silent
                silent += missing
                # A long silence comes a second at a time, so that it is never held whole.
                yield from (np.zeros(min(rate, missing - done), piece.dtype) for done in range(0, missing, rate))
            position += len(piece)
            yield piece

    def _note(self, time: float) -> None:
        if self.origin is None:
            self.origin = time - self._decoded
        missing = time - self.origin - self._decoded
        while self._gaps and self._decoded - self._gaps[-1].after < _STRAY_S and missing < self.seconds - JITTER_S:
            self._gaps.pop()
        if missing > self.seconds + JITTER_S:
            self._gaps.append(_Gap(self._decoded, missing))
