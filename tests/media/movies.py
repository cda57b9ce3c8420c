"""Makes files whose tracks start late, lack packets or have wrong timestamps."""

import io
from fractions import Fraction

import av

from tests.media.files import grey, pcm16

RATE = 16_000
#: For each container, its video codec and its audio codec. Ogg has only sound here.
CODECS = {
    "mp4": ("libx264", "aac"),
    "matroska": ("libx264", "aac"),
    "webm": ("libvpx", "libopus"),
    "mpegts": ("libx264", "aac"),
    "flv": ("libx264", "aac"),
    "mpeg": ("mpeg2video", "mp2"),
    "asf": ("wmv2", "mp2"),
    "ogg": (None, "libopus"),
}
#: Each second of a picture is this much brighter than the one before.
STEP = 20


def movie(container, samples, *, sound_at=0, picture=None, retime=lambda time: time, options=None):
    """`picture` is a range of whole seconds, or None for a file that has only sound.

    `retime` is given the time of each packet of the sound. It returns the time to store, or None to lose the packet.
    """
    video_codec, audio_codec = CODECS[container]
    file = io.BytesIO()
    with av.open(file, "w", container, options=options or {}) as output:
        packets = []
        if picture:
            packets += _picture_packets(output.add_stream(video_codec, 10), picture)
        stream = output.add_stream(audio_codec, RATE, layout="mono")
        for packet in _sound_packets(stream, samples, sound_at):
            time = retime(packet.pts * packet.time_base)
            if time is not None:
                packet.pts = packet.dts = round(time / packet.time_base)
                packets.append(packet)
        output.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return file.getvalue()


def _picture_packets(stream, seconds):
    stream.width = 48
    stream.height = 32
    for tenth in range(10 * seconds.start, 10 * seconds.stop):
        frame = av.VideoFrame.from_ndarray(grey(STEP * (tenth // 10 - seconds.start) % 256), format="rgb24")
        frame.time_base = Fraction(1, 10)
        frame.pts = tenth
        yield from stream.encode(frame)
    yield from stream.encode(None)


def _sound_packets(stream, samples, start):
    frame = av.AudioFrame.from_ndarray(pcm16(samples)[None], format="s16", layout="mono")
    frame.sample_rate = RATE
    frame.time_base = Fraction(1, RATE)
    frame.pts = round(start * RATE)
    return stream.encode(frame) + stream.encode(None)


def without(start, end):
    """A `retime` that loses the packets between two times."""
    return lambda time: None if start <= time < end else time
