"""Decoded sound, pictures and video. Each is checked when it is built."""

import os
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ray_omni.common.checks import check_number, require

#: Sound that spans less than this from peak to peak is 60 dB below full scale, and holds no word.
INAUDIBLE_SWING = 2e-3


def _is_array(value: object, rank: int, kind: type) -> bool:
    return isinstance(value, np.ndarray) and value.ndim == rank and value.size > 0 and np.issubdtype(value.dtype, kind)


@dataclass(frozen=True, eq=False)
class Audio:
    """Mono floating-point samples from -1 to 1, at any rate."""

    kind: ClassVar[str] = "audio"
    samples: np.ndarray
    sample_rate: int

    def __post_init__(self) -> None:
        valid = _is_array(self.samples, 1, np.floating) and np.isfinite(self.samples).all()
        require(valid, "samples", "a non-empty, one-dimensional array of finite floats")
        check_number(self.sample_rate, "sample_rate", 1_000, 768_000, whole=True)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Audio":
        """The sound of any file that FFmpeg reads, mixed down to mono."""
        # The import is late because it loads FFmpeg, which most users of this type never need.
        from ray_omni.media.files import load_audio

        return load_audio(path)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file in the format that its extension names."""
        from ray_omni.media.files import save_audio

        save_audio(self, path)

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.sample_rate

    @property
    def is_wordless(self) -> bool:
        """Whether it is too short for a word, or 60 dB below full scale. Speech models make words up for such audio."""
        return self.seconds < 0.15 or bool(np.ptp(self.samples) < INAUDIBLE_SWING)


@dataclass(frozen=True, eq=False)
class Image:
    """RGB bytes, shaped (height, width, 3)."""

    kind: ClassVar[str] = "image"
    pixels: np.ndarray

    def __post_init__(self) -> None:
        valid = _is_array(self.pixels, 3, np.uint8) and self.pixels.shape[-1] == 3
        require(valid, "pixels", "a uint8 array shaped (height, width, 3)")


@dataclass(frozen=True, eq=False)
class Video:
    """Evenly spaced RGB frames, shaped (time, height, width, 3). The model hears `sound` if it is given."""

    kind: ClassVar[str] = "video"
    frames: np.ndarray
    fps: float
    sound: Audio | None = None

    def __post_init__(self) -> None:
        valid = _is_array(self.frames, 4, np.uint8) and self.frames.shape[-1] == 3
        require(valid, "frames", "a uint8 array shaped (time, height, width, 3)")
        check_number(self.fps, "fps", 0.001, 1000)
