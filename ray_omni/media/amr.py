"""Decodes AMR voice notes, whose pauses FFmpeg's decoders reject.

While nobody speaks, an AMR encoder sends a short description of the background noise or an empty frame, in place of
each 20 ms of sound. Those frames become silence here. The frame types and sizes are those of RFC 4867's storage format.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import av
import numpy as np

_FRAMES_PER_SECOND = 50
#: A frame's first byte has this bit clear if the frame was damaged on its way.
_INTACT = 0b100


@dataclass(frozen=True)
class _Variant:
    rate: int
    #: The bytes in a frame of speech, with its header, for each frame type from 0.
    speech_sizes: tuple[int, ...]
    #: The same for the types that hold no speech: background noise, a lost frame, and no data.
    pause_sizes: dict[int, int]


_VARIANTS = {
    "amr_nb": _Variant(8_000, (13, 14, 16, 18, 20, 21, 27, 32), {8: 6, 15: 1}),
    "amr_wb": _Variant(16_000, (18, 24, 33, 37, 41, 47, 51, 59, 61), {9: 6, 14: 1, 15: 1}),
}


def is_amr(stream: Any) -> bool:
    context = stream.codec_context
    return context.codec.canonical_name in _VARIANTS and context.channels == 1


def decode_amr(packet: Any) -> Iterator[av.AudioFrame]:
    """The packet's frames, of which a 3GP file may store several together. Only the first has a timestamp."""
    context = packet.stream.codec_context
    variant = _VARIANTS[context.codec.canonical_name]
    pts = packet.pts
    for data, is_speech in _split(bytes(packet), variant):
        frames = context.decode(av.Packet(data)) if is_speech else [_silence(variant.rate)]
        for frame in frames:
            frame.time_base = packet.time_base
            frame.pts = pts
            pts = None
            yield frame


def _split(data: bytes, variant: _Variant) -> Iterator[tuple[bytes, bool]]:
    """Each frame's bytes, and whether they are for the decoder."""
    start = 0
    while start < len(data):
        header = data[start]
        frame_type = header >> 3 & 0b1111
        if frame_type in variant.pause_sizes:
            size = variant.pause_sizes[frame_type]
            is_speech = False
        elif frame_type < len(variant.speech_sizes):
            size = variant.speech_sizes[frame_type]
            is_speech = bool(header & _INTACT)
        else:
            raise av.InvalidDataError(0, f"AMR has no frame of type {frame_type}")
        yield data[start : start + size], is_speech
        start += size


def _silence(rate: int) -> av.AudioFrame:
    samples = np.zeros((1, rate // _FRAMES_PER_SECOND), np.float32)
    # This is the format that FFmpeg's decoders give, so one resampler runs through the whole note.
    frame = av.AudioFrame.from_ndarray(samples, format="fltp", layout="mono")
    frame.sample_rate = rate
    return frame
