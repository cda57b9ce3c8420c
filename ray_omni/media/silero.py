"""Silero's voice activity detector."""

import functools
from collections.abc import Iterator
from importlib.metadata import distribution
from typing import Any

import numpy as np

from ray_omni.loading.onnx import small_session

RATE = 16_000
#: It scores 512 samples at a time, and wants the 64 before them.
_FRAME = 512
_CONTEXT = 64
FRAME_S = _FRAME / RATE


class VoiceDetector:
    """Follows one signal at `RATE`."""

    def __init__(self) -> None:
        self._pending = np.zeros(_CONTEXT, np.float32)
        self._state = np.zeros((2, 1, 128), np.float32)

    def scores(self, samples: np.ndarray) -> Iterator[float]:
        """For each frame that these samples complete, the chance that it is speech."""
        self._pending = np.concatenate([self._pending, samples])
        while len(self._pending) >= _CONTEXT + _FRAME:
            frame = self._pending[None, : _CONTEXT + _FRAME]
            inputs = {"input": frame, "state": self._state, "sr": np.array(RATE)}
            score, self._state = _session("silero_vad.onnx").run(None, inputs)
            self._pending = self._pending[_FRAME:]
            yield score.item()


def score_clip(samples: np.ndarray) -> np.ndarray:
    """The scores of a whole clip at `RATE`, in one call of the model. The last frame is padded with silence."""
    padded = np.pad(samples.astype(np.float32), (_CONTEXT, -len(samples) % _FRAME))
    frames = np.lib.stride_tricks.sliding_window_view(padded, _CONTEXT + _FRAME)[::_FRAME]
    state = np.zeros((1, 1, 128), np.float32)
    inputs = {"input": np.ascontiguousarray(frames), "h": state, "c": state}
    (scores,) = _session("silero_vad_16k_sequence.onnx").run(["speech_probs"], inputs)
    return scores.reshape(-1)


@functools.cache
def _session(filename: str) -> Any:
    # Importing silero_vad would limit torch to one thread, for the whole process.
    return small_session(str(distribution("silero-vad").locate_file(f"silero_vad/data/{filename}")))
