"""Files to arrays. A file is recognised by its content, and measured before it is decoded."""

import io
import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import av
import numpy as np
import PIL.Image
import PIL.ImageOps

from ray_omni.media.downmix import Downmix
from ray_omni.media.fetch import read_inline
from ray_omni.media.limits import Limits
from ray_omni.pipeline.errors import BadRequest
from ray_omni.pipeline.protocol.request import Audio, Image, Video

# Playlist formats such as hls and concat are left out: they make FFmpeg open other files and URLs.
_CONTAINERS = "wav,w64,aiff,au,caf,flac,mp3,aac,ogg,amr,mov,matroska,avi,asf,flv,mpeg,mpegts,gif"
_IMAGES = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
# Tags after the last frame of an mp3, or between two joined ones, reach the decoder as bad packets.
_MAX_BAD_PACKETS = 2


def decode(kind: str, source: str | bytes, limits: Limits, fps: float, sound: bool) -> Audio | Image | Video:
    """`source` is a file's bytes, base64 or a data URL. `fps` and `sound` are for a video."""
    data = read_inline(source) if isinstance(source, str) else source
    if kind == "video":
        return decode_video(data, limits, fps, sound=sound)
    return decode_audio(data, limits) if kind == "audio" else decode_image(data, limits)


def decode_audio(data: bytes, limits: Limits) -> Audio:
    """The first sound track, mixed to mono, at its own rate."""
    with _open(data, "audio", limits) as (container, stream):
        rate = stream.codec_context.sample_rate
        if not 1_000 <= rate <= 768_000:
            raise BadRequest(f"The audio has a sample rate of {rate} Hz, which is not supported.")
        # A header can lie about the length, or leave it out. Adding up the packets costs little.
        ticks = 0
        most = min(limits.max_audio_seconds, limits.max_decoded_bytes / 4 / rate) / stream.time_base
        for packet in container.demux(stream):
            ticks += packet.duration or 0
            if ticks > most:
                _check_audio(float(ticks * stream.time_base), rate, limits)
    downmix = Downmix()
    samples = _decode_mono(data, limits, rate, downmix)
    if downmix.invert_opposed_channels():
        del samples
        samples = _decode_mono(data, limits, rate, downmix)
    if not np.isfinite(samples).all():
        raise BadRequest("The audio is damaged: it holds samples that are not numbers.")
    return Audio(samples.clip(-1, 1, out=samples), rate)


def decode_image(data: bytes, limits: Limits) -> Image:
    """The first frame, upright, with transparent areas on white."""
    try:
        image: PIL.Image.Image = PIL.Image.open(io.BytesIO(data), formats=_IMAGES)
        _check_pixels(image.width, image.height, limits)
        _check_bytes(image.width * image.height * 3, limits)
        image = PIL.ImageOps.exif_transpose(image)
        if image.mode.startswith("I"):  # Pillow would clip 16-bit grey to white, not scale it.
            image = PIL.Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            white = PIL.Image.new("RGBA", image.size, "white")
            image = PIL.Image.alpha_composite(white, image.convert("RGBA"))
        return Image(np.array(image.convert("RGB")))
    except BadRequest:
        raise
    except PIL.Image.DecompressionBombError:
        raise BadRequest("The image has too many pixels (limits.max_pixels).") from None
    except PIL.UnidentifiedImageError:
        raise BadRequest(f"The data is not an image in a known format ({', '.join(_IMAGES)}).") from None
    except Exception:  # Each of Pillow's readers fails in its own way.
        raise BadRequest("The image is damaged or cut short.") from None


def decode_video(data: bytes, limits: Limits, fps: float, *, sound: bool = False) -> Video:
    """What is on screen `fps` times a second, upright, and the sound track if one is wanted and there."""
    with _open(data, "video", limits) as (container, stream):
        width, height = stream.codec_context.width, stream.codec_context.height
        _check_pixels(width, height, limits)
        seconds = _measure_video(container, stream, limits)
        _check_complete(container, stream, seconds)
        sound = sound and bool(container.streams.audio)
    count = max(1, round(seconds * fps))
    scale = min(1, math.sqrt(limits.video_pixel_budget / max(1, count * width * height)))
    width, height = max(1, int(width * scale)), max(1, int(height * scale))
    _check_bytes(count * width * height * 3, limits)
    with _open(data, "video", limits) as (container, stream):
        kept = []
        for frame, times in _on_screen(_frames(container, stream), fps, count, limits):
            # PyAV keeps the scaler for each thread, and one with threads of its own hangs a forked child.
            pixels = frame.to_ndarray(width=width, height=height, format="rgb24", interpolation="AREA", threads=1)
            kept += [pixels] * times
            quarter_turns = round(frame.rotation / 90)
    if not kept:
        raise BadRequest("The video has no frames.")
    frames = np.stack([np.rot90(pixels, quarter_turns) for pixels in kept])
    rest = limits.model_copy(update={"max_decoded_bytes": limits.max_decoded_bytes - frames.nbytes})
    return Video(frames, fps, decode_audio(data, rest) if sound else None)


@contextmanager
def _open(data: bytes, kind: str, limits: Limits) -> Iterator[tuple[Any, Any]]:
    # Opening a file already decodes a frame or two, and the frame size can change later on.
    decoder = {"max_pixels": str(min(limits.max_pixels, 2**31 - 1))}
    try:
        container = av.open(
            io.BytesIO(data),
            "r",
            options=decoder,
            container_options={"format_whitelist": _CONTAINERS, "protocol_whitelist": "none"},
            metadata_errors="ignore",
        )
    except (av.FFmpegError, ValueError, OSError):
        raise BadRequest(f"The data is not {kind} in a known format, or its header is damaged.") from None
    with container:
        streams = container.streams.audio if kind == "audio" else container.streams.video
        if not streams or streams[0].codec_context is None:
            raise BadRequest(f"The file has no {kind} track in a known codec.")
        streams[0].codec_context.options = decoder
        try:
            yield container, streams[0]
        except (av.FFmpegError, ValueError, OSError, IndexError):
            raise BadRequest(f"The {kind} is damaged or cut short.") from None


def _frames(container: Any, stream: Any) -> Iterator[Any]:
    bad = 0
    for packet in container.demux(stream):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            bad += 1
            if bad > _MAX_BAD_PACKETS:
                raise


def _decode_mono(data: bytes, limits: Limits, rate: int, downmix: Downmix) -> np.ndarray:
    with _open(data, "audio", limits) as (container, stream):
        pieces, count = [], 0
        for piece in map(downmix, _channels(_frames(container, stream), rate)):
            pieces.append(piece)
            count += len(piece)
            _check_audio(count / rate, rate, limits)
        _check_complete(container, stream, count / rate)
    if not count:
        raise BadRequest("The audio is empty.")
    return np.concatenate(pieces)


def _channels(frames: Iterator[av.AudioFrame], rate: int) -> Iterator[np.ndarray]:
    # Joined recordings change their format part of the way through.
    for _, run in itertools.groupby(frames, lambda f: (f.format.name, f.layout.name, f.sample_rate)):
        resampler = av.AudioResampler("flt", rate=rate)
        for frame in itertools.chain(run, [None]):
            for converted in resampler.resample(frame):
                yield converted.to_ndarray().reshape(converted.samples, -1)


def _measure_video(container: Any, stream: Any, limits: Limits) -> float:
    """The length in seconds, from the packets alone."""
    area = stream.codec_context.width * stream.codec_context.height
    start, end, seconds = math.inf, -math.inf, 0.0
    for count, packet in enumerate((p for p in container.demux(stream) if p.size), 1):
        time = packet.dts if packet.pts is None else packet.pts
        if time is not None and not packet.is_discard:
            start, end = min(start, time), max(end, time + (packet.duration or 0))
            seconds = (end - start) * float(stream.time_base)
        _check_video(seconds, count, count * area, limits)
    return seconds


def _on_screen(frames: Iterator[Any], fps: float, count: int, limits: Limits) -> Iterator[tuple[Any, int]]:
    """Each frame that is showing at one or more of `count` ticks, and at how many."""
    shown, start, done, pixels = None, 0.0, 0, 0
    for number, frame in enumerate(frames, 1):
        pixels += frame.width * frame.height
        _check_video(0, number, pixels, limits)
        if frame.time is None:
            continue
        if shown is None:
            start = frame.time
        elif (due := min(count, math.ceil((frame.time - start) * fps - 0.01))) > done:
            yield shown, due - done
            done = due
        shown = frame
    if shown is not None and done < count:
        yield shown, count - done


def _check_complete(container: Any, stream: Any, seconds: float) -> None:
    # Other containers only estimate their length, or are still valid when cut.
    if stream.duration and container.format.name.startswith(("flac", "mov")):
        stated = float(stream.duration * stream.time_base)
        if seconds < 0.9 * stated - 0.2:
            raise BadRequest(f"The file is cut short: it holds {seconds:.1f} s of {stated:.1f} s.")


def _check_audio(seconds: float, rate: int, limits: Limits) -> None:
    if seconds > limits.max_audio_seconds:
        raise BadRequest(f"The audio is over {limits.max_audio_seconds:g} s long (limits.max_audio_seconds).")
    _check_bytes(seconds * rate * 4, limits)


def _check_video(seconds: float, frames: int, pixels: int, limits: Limits) -> None:
    if seconds > limits.max_video_seconds:
        raise BadRequest(f"The video is over {limits.max_video_seconds:g} s long (limits.max_video_seconds).")
    if frames > limits.max_video_frames:
        raise BadRequest(f"The video has over {limits.max_video_frames:,} frames (limits.max_video_frames).")
    if pixels > limits.max_video_pixels:
        raise BadRequest("The video's frames have too many pixels together (limits.max_video_pixels).")


def _check_pixels(width: int, height: int, limits: Limits) -> None:
    if width * height > limits.max_pixels:
        raise BadRequest(f"{width} x {height} is over {limits.max_pixels:,} pixels (limits.max_pixels).")


def _check_bytes(size: float, limits: Limits) -> None:
    if size > limits.max_decoded_bytes:
        raise BadRequest("The request's media are too large once decoded (limits.max_decoded_bytes).")
