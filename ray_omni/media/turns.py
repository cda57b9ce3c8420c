"""A live microphone signal, cut into turns by the client or by Silero's voice detector."""

import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import distribution
from typing import Any

import av
import numpy as np
import soxr

from ray_omni.media.encode import FORMATS, PCM_RATE
from ray_omni.pipeline.errors import BadRequest
from ray_omni.pipeline.protocol.request import Audio

# Silero scores 512 samples at 16 kHz, and wants the 64 before them.
_RATE, _WINDOW, _CONTEXT = 16_000, 512, 64
# A click or a knock is shorter than this, and should not interrupt an answer.
_MIN_SPEECH_S = 0.09
# How much is kept while nobody speaks, for the padding and for a client that commits anyway.
_IDLE_S = 10


@dataclass(frozen=True)
class TurnRules:
    threshold: float
    padding_s: float
    silence_s: float


@dataclass(frozen=True)
class Boundary:
    """Speech began at `seconds` or, if there is `audio`, a turn ended there."""

    seconds: float
    audio: Audio | None = None


class InputBuffer:
    """Takes headerless "pcm", "pcmu" or "pcma". Times count from `start`."""

    def __init__(self, format: str, max_seconds: float, start: float = 0) -> None:
        self.format = format
        self._rate = FORMATS[format].rate or PCM_RATE
        self._max_seconds = max_seconds
        self._pcm = bytearray()
        self._first = round(start * self._rate)
        self._detector: _Detector | None = None
        self._speaking = False
        #: When the detector last agreed with `_speaking`.
        self._agreed = start

    @property
    def end(self) -> float:
        return (self._first + len(self._pcm) // 2) / self._rate

    def append(self, data: bytes, rules: TurnRules | None = None) -> list[Boundary]:
        if self.format != "pcm" and data:
            data = _expand_g711(data, FORMATS[self.format].codec)
        if (len(self._pcm) + len(data)) // 2 > self._max_seconds * self._rate:
            raise BadRequest(f"The buffer would hold over {self._max_seconds:g} s (limits.max_audio_seconds).")
        if rules is None:
            self._detector = None
        elif self._detector is None:
            self._detector, self._agreed = _Detector(self._rate, self.end), self.end
        seen = len(self._pcm) // 2 * 2  # A message may end in the middle of a sample.
        self._pcm += data
        if rules is None or self._detector is None:
            return []
        boundaries = list(self._follow(self._detector.scores(_floats(self._pcm[seen:])), rules))
        if not self._speaking:
            self._cut(self.end - min(_IDLE_S, self._max_seconds / 2))
        return boundaries

    def take(self) -> Audio | None:
        """Everything that is held."""
        self._speaking, self._agreed = False, self.end
        return self._cut(self.end)

    def _follow(self, scores: Iterator[tuple[float, float]], rules: TurnRules) -> Iterator[Boundary]:
        for now, score in scores:
            # Speech must fall well below the threshold to count as over, or it would flicker.
            if (score >= rules.threshold * (0.7 if self._speaking else 1)) == self._speaking:
                self._agreed = now
            elif now - self._agreed >= (rules.silence_s if self._speaking else _MIN_SPEECH_S):
                if not self._speaking:
                    self._cut(self._agreed - rules.padding_s)
                    yield Boundary(self._first / self._rate)
                elif audio := self._cut(now):
                    yield Boundary(now, audio)
                self._speaking, self._agreed = not self._speaking, now

    def _cut(self, until: float) -> Audio | None:
        count = min(max(0, round(until * self._rate) - self._first), len(self._pcm) // 2)
        samples = _floats(self._pcm[: 2 * count])
        del self._pcm[: 2 * count]
        self._first += count
        return Audio(samples, self._rate) if count else None


class _Detector:
    def __init__(self, rate: int, start: float) -> None:
        # The better filters hold back more sound, which would delay a barge-in.
        self._resampler = soxr.ResampleStream(rate, _RATE, 1, quality="QQ")
        self._pending = np.zeros(_CONTEXT, np.float32)
        self._state = np.zeros((2, 1, 128), np.float32)
        self._now = start

    def scores(self, samples: np.ndarray) -> Iterator[tuple[float, float]]:
        """The end time of each complete window, and the chance that it is speech."""
        self._pending = np.concatenate([self._pending, self._resampler.resample_chunk(samples)])
        while len(self._pending) >= _CONTEXT + _WINDOW:
            window = self._pending[None, : _CONTEXT + _WINDOW]
            score, self._state = _silero().run(None, {"input": window, "state": self._state, "sr": np.array(_RATE)})
            self._pending = self._pending[_WINDOW:]
            self._now += _WINDOW / _RATE
            yield self._now, score.item()


@functools.cache
def _silero() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # It must be set before the import.
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    # Importing silero_vad would load torch and limit it to one thread, for the whole process.
    path = distribution("silero-vad").locate_file("silero_vad/data/silero_vad.onnx")
    return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


def _floats(pcm: bytearray) -> np.ndarray:
    return np.frombuffer(pcm, "<i2", len(pcm) // 2).astype(np.float32) / 32768


def _expand_g711(data: bytes, codec: str) -> bytes:
    decoder = av.CodecContext.create(codec, "r")
    assert isinstance(decoder, av.AudioCodecContext)
    decoder.sample_rate, decoder.layout = 8_000, "mono"
    return b"".join(frame.to_ndarray().tobytes() for frame in decoder.decode(av.Packet(data)))
