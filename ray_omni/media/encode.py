"""Samples to bytes, piece by piece: speed, then rate, then format."""

import asyncio
import io
import struct
from dataclasses import dataclass
from fractions import Fraction
from typing import BinaryIO

import av
import numpy as np
import soxr

PCM_RATE = 24_000
#: How long a text with no words takes to read.
PAUSE_S = 0.1
_MPEG_RATES = (8_000, 11_025, 12_000, 16_000, 22_050, 24_000, 32_000, 44_100, 48_000)
_QUICK_SAMPLES = 2**17
_NOTHING = np.zeros(0, np.float32)


@dataclass(frozen=True)
class Format:
    media_type: str
    #: FFmpeg's names. None is 16-bit PCM, which is written here.
    container: str | None = None
    codec: str = ""
    #: None keeps the model's rate.
    rate: int | None = None
    bit_rate: int = 0
    #: The only rates that it can have, if it cannot have any.
    rates: tuple[int, ...] = ()


FORMATS = {
    "wav": Format("audio/wav"),
    "pcm": Format("audio/pcm", rate=PCM_RATE),
    "pcm16": Format("audio/pcm", rate=PCM_RATE),
    "flac": Format("audio/flac", "flac", "flac"),
    "mp3": Format("audio/mpeg", "mp3", "libmp3lame", PCM_RATE, 64_000, _MPEG_RATES),
    "aac": Format("audio/aac", "adts", "aac", PCM_RATE, 64_000, _MPEG_RATES),
    "opus": Format("audio/ogg", "ogg", "libopus", PCM_RATE, 48_000, (8_000, 12_000, 16_000, 24_000, 48_000)),
    "pcmu": Format("audio/pcmu", "mulaw", "pcm_mulaw", 8_000, rates=(8_000,)),
    "pcma": Format("audio/pcma", "alaw", "pcm_alaw", 8_000, rates=(8_000,)),
}
_WAV_BY_FFMPEG = Format("audio/wav", "wav", "pcm_s16le")


def encode(samples: np.ndarray, rate: int, format: str, speed: float = 1) -> bytes:
    """A whole file, whose header states its length."""
    return Encoder(rate, format, speed, whole=True).push(samples, last=True)


class Encoder:
    """Joined, the results of `push` are one file. Its header leaves the length open, unless it is `whole`.

    A whole file comes with the last push. Until then only its encoded bytes are held.
    It has the format's usual rate, or `to_rate`, which must be one that the format can have.
    With `file`, nothing is held or returned: the bytes go there as they are made, and the header is mended at the end.
    """

    def __init__(
        self,
        rate: int,
        format: str,
        speed: float = 1,
        *,
        whole: bool = False,
        to_rate: int | None = None,
        file: BinaryIO | None = None,
    ) -> None:
        spec = _WAV_BY_FFMPEG if file and format == "wav" else FORMATS[format]
        self.rate = to_rate or spec.rate or rate
        self.speed = speed
        #: The length of what was encoded so far.
        self.seconds = 0.0
        self._tempo = _Tempo(rate, speed) if speed != 1 else None
        self._resampler = soxr.ResampleStream(rate, self.rate, 1) if rate != self.rate else None
        self._muxer = _Muxer(spec, self.rate, whole, file) if spec.container else None
        self._header_due = format == "wav"
        self._whole = whole
        self._held: list[bytes] = []
        self._rate_in = rate
        self._is_empty = True

    def end_of_reading(self) -> bytes:
        """The last push. Clients take a reading with no sound for a failure, so one with no words is a pause."""
        pause = round(PAUSE_S * self._rate_in) if self._is_empty else 0
        return self.push(np.zeros(pause), last=True)

    async def push_async(self, samples: np.ndarray) -> bytes:
        """`push` from an event loop. A few seconds of plain PCM take less time than handing them to a thread would."""
        is_plain = not (self._tempo or self._resampler or self._muxer)
        if is_plain and len(samples) <= _QUICK_SAMPLES:
            return self.push(samples)
        return await asyncio.to_thread(self.push, samples)

    def push(self, samples: np.ndarray = _NOTHING, *, last: bool = False) -> bytes:
        samples = np.ascontiguousarray(samples, np.float32)
        if len(samples):
            self._is_empty = False
        if self._tempo:
            samples = self._tempo.push(samples, last)
        if self._resampler:
            samples = self._resampler.resample_chunk(samples, last)
        self.seconds += len(samples) / self.rate
        pcm = np.rint(samples.clip(-1, 1) * 32767).astype("<i2")
        if self._muxer:
            return self._muxer.push(pcm, last)
        self._held.append(pcm.tobytes())
        if self._whole and not last:
            return b""
        pieces = self._held
        self._held = []
        if self._header_due:
            self._header_due = False
            size = sum(map(len, pieces)) if self._whole else None
            pieces.insert(0, _wav_header(self.rate, size))
        return b"".join(pieces)


def _wav_header(rate: int, size: int | None) -> bytes:
    """The `wave` module cannot leave the length open, which readers know as all ones."""
    total, data = (0xFFFFFFFF, 0xFFFFFFFF) if size is None else (size + 36, size)
    layout = struct.pack("<IHHIIHH", 16, 1, 1, rate, rate * 2, 2, 16)
    return struct.pack("<4sI8s20s4sI", b"RIFF", total, b"WAVEfmt ", layout, b"data", data)


def _frame(samples: np.ndarray, format: str, rate: int, position: int) -> av.AudioFrame:
    frame = av.AudioFrame.from_ndarray(samples[None], format=format, layout="mono")
    frame.sample_rate = rate
    frame.time_base = Fraction(1, rate)
    frame.pts = position
    return frame


class _Unseekable(io.BytesIO):
    """Tells FFmpeg that it cannot go back to what was already sent."""

    def seekable(self) -> bool:
        return False


class _Muxer:
    def __init__(self, spec: Format, rate: int, whole: bool, file: BinaryIO | None) -> None:
        self._buffer = io.BytesIO() if whole or file else _Unseekable()
        # Ogg would otherwise hold back a second of sound, and pick a random serial number.
        options = {"flush_packets": "1", "page_duration": "100000", "fflags": "+bitexact"}
        self._container = av.open(file or self._buffer, "w", spec.container, container_options=options)
        stream = self._container.add_stream(spec.codec, rate, layout="mono", bit_rate=spec.bit_rate)
        assert isinstance(stream, av.AudioStream)
        self._stream = stream
        self._rate = rate
        self._position = 0

    def push(self, pcm: np.ndarray, last: bool) -> bytes:
        if len(pcm):
            self._container.mux(self._stream.encode(_frame(pcm, "s16", self._rate, self._position)))
            self._position += len(pcm)
        if last:
            self._container.mux(self._stream.encode(None))
            self._container.close()
        elif self._buffer.seekable():
            return b""
        data = self._buffer.getvalue()
        self._buffer.seek(0)
        self._buffer.truncate()
        return data


class _Tempo:
    """Changes speed and keeps pitch."""

    def __init__(self, rate: int, speed: float) -> None:
        self._graph = av.filter.Graph()
        source = self._graph.add_abuffer(sample_rate=rate, format="flt", layout="mono", time_base=Fraction(1, rate))
        # One atempo filter is clean only from half to double speed.
        factors = [speed] if 0.5 <= speed <= 2 else [speed**0.5] * 2
        filters = [self._graph.add("atempo", str(factor)) for factor in factors]
        self._graph.link_nodes(source, *filters, self._graph.add("abuffersink")).configure()
        self._rate = rate
        self._position = 0

    def push(self, samples: np.ndarray, last: bool) -> np.ndarray:
        if len(samples):
            self._graph.push(_frame(samples, "flt", self._rate, self._position))
            self._position += len(samples)
        if last:
            self._graph.push(None)
        pieces = [_NOTHING]
        while True:
            try:
                pieces.append(self._graph.pull().to_ndarray()[0])
            except (av.BlockingIOError, av.EOFError):
                return np.concatenate(pieces)
