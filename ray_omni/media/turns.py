"""A live microphone signal, cut into turns by the client or by a voice detector."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import av
import numpy as np
import soxr

from ray_omni.common.errors import BadRequest
from ray_omni.media import silero, smart_turn
from ray_omni.media.encode import FORMATS, PCM_RATE
from ray_omni.media.items import Audio

#: A click or a knock is shorter than this, and should not interrupt an answer.
_MIN_SPEECH_S = 0.09
#: One silent frame is a pause, since the detector lags the speech by two or three.
#: The turn's audio ends there, so that work on it can begin before it is confirmed.
_PAUSE_S = 0.03
#: How much of a pause Smart Turn was trained to hear.
_JUDGED_PAUSE_S = 0.2
#: How much is kept while nobody speaks, for the padding and for a client that commits anyway.
_IDLE_S = 10
_SAMPLE_SCALE = np.float32(1 / 32768)


@dataclass(frozen=True)
class TurnRules:
    threshold: float
    padding_s: float
    silence_s: float
    #: This is asked after `silence_s`. If it says no, the turn ends only after `longest_silence_s`.
    has_finished: Callable[[Audio], bool] | None = None
    longest_silence_s: float = 0


@dataclass(frozen=True)
class Boundary:
    """A turn is "started", may be "paused", "unfinished" and "resumed" many times, and is "ended" in a pause."""

    kind: Literal["started", "paused", "unfinished", "resumed", "ended"]
    seconds: float
    #: When the speech was last heard.
    speech_end: float = 0
    #: The whole turn, if it has ended.
    audio: Audio | None = None


class InputBuffer:
    """Takes headerless "pcm", "pcmu" or "pcma". Times count from `start`."""

    def __init__(self, format: str, max_seconds: float, start: float = 0, rate: int | None = None) -> None:
        self.format = format
        self.is_speaking = False
        self._rate = rate or FORMATS[format].rate or PCM_RATE
        self._max_seconds = max_seconds
        self._pcm = bytearray()
        self._first_sample = round(start * self._rate)
        self._detector: _Detector | None = None
        #: When the detector last agreed with `is_speaking`.
        self._last_agreement = start
        #: When the current pause began, if the speaker is pausing.
        self.paused_at: float | None = None
        #: Whether Smart Turn has said that the turn goes on after this pause.
        self._is_unfinished = False
        #: When the detector last ended a turn.
        self._last_turn_end = start

    @property
    def start(self) -> float:
        return self._first_sample / self._rate

    @property
    def end(self) -> float:
        return (self._first_sample + len(self._pcm) // 2) / self._rate

    @property
    def size(self) -> int:
        return len(self._pcm)

    def seconds_of(self, data: bytes) -> float:
        bytes_per_sample = 2 if self.format == "pcm" else 1
        return len(data) / bytes_per_sample / self._rate

    def append(self, data: bytes, rules: TurnRules | None = None) -> list[Boundary]:
        """`add` and `follow` in one step, for a caller that scores no other signal."""
        detector = self.add(data, detects=rules is not None)
        if not (rules and detector):
            return []
        return self.follow(silero.score_together([detector])[0], rules)

    def add(self, data: bytes, detects: bool) -> silero.VoiceDetector | None:
        """Take more sound. With `detects`, this returns a detector whose frames' scores must be given to `follow`."""
        if self.format != "pcm" and data:
            data = _expand_g711(data, FORMATS[self.format].codec)
        if (len(self._pcm) + len(data)) // 2 > self._max_seconds * self._rate:
            raise BadRequest(f"The buffer would hold over {self._max_seconds:g} s (limits.max_audio_seconds).")
        if not detects:
            self._detector = None
        elif self._detector is None:
            self._detector = _Detector(self._rate, self.end)
            self._detector.add(self._pcm[len(self._pcm) // 2 * 2 :])  # The last message may have ended within a sample.
            self._last_agreement = self.end
            self.paused_at = None
        self._pcm += data
        if self._detector is None:
            return None
        self._detector.add(data)
        return self._detector.voice

    def follow(self, scores: list[float], rules: TurnRules) -> list[Boundary]:
        assert self._detector
        boundaries: list[Boundary] = []
        for score in scores:
            self._detector.now += silero.FRAME_S
            follow = self._follow_turn if self.is_speaking else self._wait_for_speech
            boundaries += follow(self._detector.now, score, rules)
        if not self.is_speaking:
            self._drop(self.end - min(_IDLE_S, self._max_seconds / 2))
        return boundaries

    def read(self, until: float, since: float = 0) -> Audio | None:
        first = self._count(since)
        last = self._count(until)
        return Audio(_floats(self._pcm[2 * first : 2 * last]), self._rate) if last > first else None

    def take(self) -> Audio | None:
        """Empty the buffer, and return its sound."""
        audio = self.read(self.end)
        self.clear()
        return audio

    def clear(self) -> None:
        self.is_speaking = False
        self._last_agreement = self.end
        self.paused_at = None
        self._drop(self.end)

    def take_for_commit(self) -> Audio | None:
        """Empty the buffer, and return the sound that no turn has had.

        The pause that ended the last turn is kept only to pad the next one. It holds the fading end of the last word,
        which a listener would take for another word.
        """
        if not self.is_speaking:
            self._drop(self._last_turn_end)
        return self.take()

    def _wait_for_speech(self, now: float, score: float, rules: TurnRules) -> Iterator[Boundary]:
        if score < rules.threshold:
            self._last_agreement = now
        elif now - self._last_agreement >= _MIN_SPEECH_S:
            self._drop(self._last_agreement - rules.padding_s)
            self.is_speaking = True
            self._last_agreement = now
            yield Boundary("started", self.start, now)

    def _follow_turn(self, now: float, score: float, rules: TurnRules) -> Iterator[Boundary]:
        # Speech must fall well below the threshold to count as over, or it would flicker.
        if score >= 0.7 * rules.threshold:
            if self.paused_at is not None:
                yield Boundary("resumed", now)
            self._last_agreement = now
            self.paused_at = None
            return
        silence = now - self._last_agreement
        if self.paused_at is None and silence >= min(_PAUSE_S, rules.silence_s):
            self.paused_at = now
            self._is_unfinished = False
            yield Boundary("paused", now, self._last_agreement)
        ends_after_s = rules.longest_silence_s if self._is_unfinished else rules.silence_s
        if self.paused_at is None or silence < ends_after_s:
            return
        if rules.has_finished and not self._is_unfinished:
            until = self._last_agreement + _JUDGED_PAUSE_S
            ending = self.read(until, since=until - smart_turn.HEARS_S)
            if ending and not rules.has_finished(ending):
                self._is_unfinished = True
                yield Boundary("unfinished", now)
                return
        audio = self.read(self.paused_at)
        self._drop(self.paused_at)
        if audio:
            yield Boundary("ended", now, self._last_agreement, audio)
        self.is_speaking = False
        self._last_turn_end = now
        self._last_agreement = now
        self.paused_at = None

    def _count(self, until: float) -> int:
        """How many of the held samples come before this time."""
        return min(max(0, round(until * self._rate) - self._first_sample), len(self._pcm) // 2)

    def _drop(self, until: float) -> None:
        """Remove the sound before this time."""
        count = self._count(until)
        del self._pcm[: 2 * count]
        self._first_sample += count


class _Detector:
    def __init__(self, rate: int, start: float) -> None:
        self.voice = silero.VoiceDetector()
        #: The end time of the last frame that was scored.
        self.now = start
        # The better filters hold back more sound, which would delay a barge-in.
        self._resampler = soxr.ResampleStream(rate, silero.RATE, 1, quality="QQ")
        self._bytes_per_second = 2 * rate
        self._unconverted = bytearray()

    def add(self, pcm: bytes | bytearray) -> None:
        """Sound is converted only once it completes a frame, since each conversion costs the same, long or short."""
        self._unconverted += pcm
        if len(self._unconverted) >= self.voice.missing_s * self._bytes_per_second:
            samples = _floats(self._unconverted)
            del self._unconverted[: 2 * len(samples)]
            self.voice.add(self._resampler.resample_chunk(samples))


def _floats(pcm: bytearray) -> np.ndarray:
    return np.frombuffer(pcm, "<i2", len(pcm) // 2) * _SAMPLE_SCALE


def _expand_g711(data: bytes, codec: str) -> bytes:
    decoder = av.CodecContext.create(codec, "r")
    assert isinstance(decoder, av.AudioCodecContext)
    decoder.sample_rate = 8_000
    decoder.layout = "mono"
    return b"".join(frame.to_ndarray().tobytes() for frame in decoder.decode(av.Packet(data)))
