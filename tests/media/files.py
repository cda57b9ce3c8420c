"""Makes media files as recorders and cameras write them."""

import io
from fractions import Fraction

import av
import numpy as np
import PIL.Image

# Name: container, codec.
LOSSLESS = {
    "wav16": ("wav", "pcm_s16le"),
    "wav24": ("wav", "pcm_s24le"),
    "wav32": ("wav", "pcm_s32le"),
    "float": ("wav", "pcm_f32le"),
    "flac": ("flac", "flac"),
    "alac": ("ipod", "alac"),
}
LOSSY = {
    "wav8": ("wav", "pcm_u8"),
    "mp3": ("mp3", "libmp3lame"),
    "ogg": ("ogg", "libopus"),
    "m4a": ("ipod", "aac"),
    "webm": ("webm", "libopus"),
}


class Unseekable(io.BytesIO):
    """What a browser's recorder writes to: the header never learns the length."""

    def seekable(self):
        return False


def tone(seconds, rate, hertz=440):
    return (0.5 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)).astype(np.float32)


def pitch(samples, rate):
    return np.abs(np.fft.rfft(samples)).argmax() * rate / len(samples)


def pcm16(samples):
    return np.rint(samples * 32767).astype("<i2")


def _write_sound(output, stream, samples, rate):
    channels = np.atleast_2d(samples)
    layout = ["mono", "stereo"][len(channels) - 1]
    frame = av.AudioFrame.from_ndarray(pcm16(channels.T).reshape(1, -1).copy(), format="s16", layout=layout)
    frame.sample_rate, frame.time_base, frame.pts = rate, Fraction(1, rate), 0
    output.mux(stream.encode(frame))
    output.mux(stream.encode(None))


def audio_file(samples, rate, kind="wav16", *, stored_rate=None, live=False):
    """`samples` is shaped (time,) or (channels, time)."""
    container, codec = (LOSSLESS | LOSSY)[kind]
    file = Unseekable() if live or kind == "webm" else io.BytesIO()
    with av.open(file, "w", container) as output:
        stored_rate = 48_000 if codec == "libopus" else stored_rate or rate
        stream = output.add_stream(codec, stored_rate, layout="stereo" if samples.ndim == 2 else "mono")
        _write_sound(output, stream, samples, rate)
    return file.getvalue()


def image_file(image, format="PNG", **options):
    file = io.BytesIO()
    (image if isinstance(image, PIL.Image.Image) else PIL.Image.fromarray(image)).save(file, format, **options)
    return file.getvalue()


def video_file(frames, times, *, sound=None, container="mp4", rotation=0):
    """Frame i appears at times[i] seconds, and the last one lasts a tenth of a second."""
    file = Unseekable() if container == "webm" else io.BytesIO()
    with av.open(file, "w", container) as output:
        stream = output.add_stream("libvpx" if container == "webm" else "libx264", 10, options={"bf": "0"})
        stream.height, stream.width = frames[0].shape[:2]
        if rotation:
            stream.set_display_rotation(rotation)
        if sound is not None:
            _write_sound(output, output.add_stream("aac", 16_000, layout="mono"), sound, 16_000)
        for pixels, time in zip(frames, times, strict=True):
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts, frame.time_base = round(time * 10), Fraction(1, 10)
            output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    return file.getvalue()


def grey(level, height=32, width=48):
    return np.full((height, width, 3), level, np.uint8)


def play(data):
    """FFmpeg's own view of a file: its format, codec, rate and samples."""
    with av.open(io.BytesIO(data)) as container:
        stream, floats = container.streams.audio[0], av.AudioResampler("flt")
        pieces = [out.to_ndarray()[0] for frame in container.decode(stream) for out in floats.resample(frame)]
        return container.format.name, stream.codec.canonical_name, stream.rate, np.concatenate(pieces)
