"""Decodes a file's sound track to mono samples."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av
import numpy as np

from ray_omni.common.errors import BadRequest
from ray_omni.media.amr import decode_amr, is_amr
from ray_omni.media.containers import check_complete, decode_packets, open_track
from ray_omni.media.downmix import Downmix
from ray_omni.media.gaps import Gaps
from ray_omni.media.items import Audio
from ray_omni.media.limits import Limits
from ray_omni.media.timeline import Timeline

#: These formats store when each packet is to be played. For the others, FFmpeg only estimates it.
_TIMED_FORMATS = {"mov", "matroska", "avi", "asf", "flv", "mpeg", "mpegts", "ogg"}
#: One timestamp can claim a gap of any length, so this holds even for a caller who has lifted the limits.
_MAX_SILENT_SAMPLES = 2**27


def decode_audio(data: bytes, limits: Limits) -> Audio:
    """The whole of a `SoundTrack`."""
    track = SoundTrack(data, limits)
    pieces = list(track.scan())
    if track.has_opposed_channels:
        del pieces
        pieces = list(track.scan())
    return Audio(np.concatenate(list(track.gaps.fill(pieces, track.rate))), track.rate)


class SoundTrack:
    """A file's first sound track, mixed to mono, at its own rate.

    Missing packets become silence. So does the time before the sound starts, if the file has a picture.
    """

    #: A finished `scan` sets these.
    gaps: Gaps
    seconds: float
    has_opposed_channels: bool

    def __init__(self, source: bytes | Path, limits: Limits) -> None:
        self._source = source
        self._limits = limits
        self._downmix = Downmix()
        with open_track(source, "audio", limits) as (container, stream):
            self.rate: int = stream.codec_context.sample_rate
            if not 1_000 <= self.rate <= 768_000:
                raise BadRequest(f"The audio has a sample rate of {self.rate} Hz, which is not supported.")
            _check_packets(container, stream, self.rate, limits)
        with open_track(source, "audio", limits) as (container, _):
            self._timeline = Timeline(container, limits)

    def stream(self) -> Iterator[np.ndarray]:
        """The sound in short pieces, in constant memory. A first pass checks the whole file, and finds its gaps."""
        for _ in self.scan():
            pass
        return self.gaps.fill(self.scan(), self.rate)

    def scan(self) -> Iterator[np.ndarray]:
        """Decode the samples that the file holds, without its gaps. A later scan turns over any opposed channel."""
        rate = self.rate
        limits = self._limits
        timeline = self._timeline
        with open_track(self._source, "audio", limits) as (container, stream):
            packets = timeline.packets(container, stream)
            frames = decode_packets(packets, decode_amr) if is_amr(stream) else decode_packets(packets)
            gaps = Gaps(origin=0.0 if timeline.has_picture else None)
            if container.format.name.partition(",")[0] in _TIMED_FORMATS:
                frames = gaps.watch(frames)
            count = 0
            for piece in map(self._downmix, _channels(frames, rate)):
                count += len(piece)
                _check_length(count / rate, rate, limits)
                if not np.isfinite(piece).all():
                    raise BadRequest("The audio is damaged: it holds samples that are not numbers.")
                yield piece.clip(-1, 1, out=piece)
            seconds = count / rate + gaps.seconds
            lead = 0.0 if gaps.origin is None else timeline.stated_start(stream) - gaps.origin
            check_complete(container, stream, seconds - lead)
        if not count:
            raise BadRequest("The audio is empty.")
        _check_length(seconds, rate, limits)
        if gaps.seconds * rate > _MAX_SILENT_SAMPLES:
            raise BadRequest(f"The audio is damaged: its timestamps leave {gaps.seconds:,.0f} s with no sound.")
        self.gaps = gaps
        self.seconds = seconds
        self.has_opposed_channels = self._downmix.invert_opposed_channels()


def _check_packets(container: Any, stream: Any, rate: int, limits: Limits) -> None:
    """A header can lie about the length, or leave it out. Adding up the packets costs little."""
    ticks = 0
    most = min(limits.max_audio_seconds, limits.max_decoded_bytes / 4 / rate) / stream.time_base
    for packet in container.demux(stream):
        ticks += packet.duration or 0
        if ticks > most:
            _check_length(float(ticks * stream.time_base), rate, limits)


def _channels(frames: Iterator[av.AudioFrame], rate: int) -> Iterator[np.ndarray]:
    # Joined recordings change their format part of the way through.
    for _, run in itertools.groupby(frames, lambda f: (f.format.name, f.layout.name, f.sample_rate)):
        resampler = av.AudioResampler("flt", rate=rate)
        for frame in itertools.chain(run, [None]):
            for converted in resampler.resample(frame):
                yield converted.to_ndarray().reshape(converted.samples, -1)


def _check_length(seconds: float, rate: int, limits: Limits) -> None:
    if seconds > limits.max_audio_seconds:
        raise BadRequest(f"The audio is over {limits.max_audio_seconds:g} s long (limits.max_audio_seconds).")
    limits.check_decoded_bytes(seconds * rate * 4)
