"""Silero's voice activity detector."""

import functools
from collections.abc import Sequence
from importlib.metadata import distribution
from typing import Any

import numpy as np

from ray_omni.loading.onnx import small_session
from ray_omni.media.items import INAUDIBLE_SWING

RATE = 16_000
#: It scores 512 samples at a time, and wants the 64 before them.
_FRAME = 512
_CONTEXT = 64
FRAME_S = _FRAME / RATE
_RATE_INPUT = np.array(RATE)
#: The model is given only this many inaudible frames in a row. So it takes any long silence for one of a second.
_SCORED_SILENT_FRAMES = 32


class VoiceDetector:
    """Follows one signal at `RATE`."""

    def __init__(self) -> None:
        self.state = np.zeros((2, 128), np.float32)
        #: How many frames in a row have been too faint to hold speech.
        self.inaudible_frames = 0
        self._pending = np.zeros(_CONTEXT, np.float32)

    @property
    def missing_s(self) -> float:
        """How much more sound the next frame needs."""
        return (_CONTEXT + _FRAME - len(self._pending)) / RATE

    @property
    def has_frame(self) -> bool:
        return len(self._pending) >= _CONTEXT + _FRAME

    def add(self, samples: np.ndarray) -> None:
        self._pending = np.concatenate([self._pending, samples])

    def take_frame(self) -> np.ndarray:
        frame = self._pending[: _CONTEXT + _FRAME]
        self._pending = self._pending[_FRAME:]
        return frame


def score_together(detectors: Sequence[VoiceDetector]) -> list[list[float]]:
    """For each detector, the chance that each of its complete frames is speech. A batch halves the cost of a frame."""
    scores: dict[VoiceDetector, list[float]] = {detector: [] for detector in detectors}
    while batch := [detector for detector in detectors if detector.has_frame]:
        frames = np.array([detector.take_frame() for detector in batch])
        rows = []
        for row, (detector, swing) in enumerate(zip(batch, np.ptp(frames, axis=1).tolist(), strict=True)):
            detector.inaudible_frames = detector.inaudible_frames + 1 if swing < INAUDIBLE_SWING else 0
            if detector.inaudible_frames > _SCORED_SILENT_FRAMES:
                scores[detector].append(0)
            else:
                rows.append(row)
        audible = [batch[row] for row in rows]
        for detector, chance in zip(audible, _score_frames(audible, frames[rows]), strict=True):
            scores[detector].append(chance)
    return list(scores.values())


def _score_frames(detectors: Sequence[VoiceDetector], frames: np.ndarray) -> list[float]:
    if not detectors:
        return []
    states = np.array([detector.state for detector in detectors]).transpose(1, 0, 2)
    chances, states = _session("silero_vad.onnx").run(None, {"input": frames, "state": states, "sr": _RATE_INPUT})
    for row, detector in enumerate(detectors):
        detector.state = states[:, row]
    return chances[:, 0].tolist()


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
