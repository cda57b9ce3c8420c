"""Samples a video's frames as a player would show them."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from ray_omni.common.errors import BadRequest
from ray_omni.media.containers import check_complete, decode_packets, open_track
from ray_omni.media.items import Video
from ray_omni.media.limits import Limits
from ray_omni.media.sound import decode_audio
from ray_omni.media.timeline import JITTER_S, Timeline


def decode_video(data: bytes, limits: Limits, fps: float, *, sound: bool = False) -> Video:
    """What is on screen `fps` times a second, and the sound track if one is wanted and there. Both start together."""
    with open_track(data, "video", limits) as (container, stream):
        limits.check_pixels(stream.codec_context.width, stream.codec_context.height)
        width, height = _size_on_screen(stream)
        limits.check_pixels(width, height)
        has_sound = bool(container.streams.audio)
        timeline = Timeline(container, limits)
    with open_track(data, "video", limits) as (container, stream):
        start, end = _measure(timeline.packets(container, stream), stream, limits)
        check_complete(container, stream, end - timeline.stated_start(stream))
    count = max(1, round((end - _first_tick(start)) * fps))
    scale = min(1, math.sqrt(limits.video_pixel_budget / max(1, count * width * height)))
    width = max(1, int(width * scale))
    height = max(1, int(height * scale))
    limits.check_decoded_bytes(count * width * height * 3)
    with open_track(data, "video", limits) as (container, stream):
        kept: list[np.ndarray] = []
        decoded = decode_packets(timeline.packets(container, stream))
        for frame, times in _on_screen(decoded, fps, count, limits):
            if not kept:
                matrix = _display_matrix(frame)
            # PyAV keeps the scaler for each thread, and one with threads of its own hangs a forked child.
            pixels = frame.to_ndarray(width=width, height=height, format="rgb24", interpolation="AREA", threads=1)
            kept += [_oriented(pixels, matrix)] * times
    if not kept:
        raise BadRequest("The video has no frames.")
    frames = np.ascontiguousarray(kept)
    rest = limits.model_copy(update={"max_decoded_bytes": limits.max_decoded_bytes - frames.nbytes})
    return Video(frames, fps, decode_audio(data, rest) if sound and has_sound else None)


def _size_on_screen(stream: Any) -> tuple[int, int]:
    """The width and the height in square pixels. One side is stretched, so that no detail is lost."""
    width = stream.codec_context.width
    height = stream.codec_context.height
    pixel_aspect = stream.sample_aspect_ratio or 1
    if pixel_aspect > 1:
        return round(width * pixel_aspect), height
    return width, round(height / pixel_aspect)


def _display_matrix(frame: Any) -> np.ndarray:
    """The 2 x 2 matrix by which a player multiplies each pixel's (x, y), to turn or mirror the picture."""
    stored = frame.side_data.get("DISPLAYMATRIX")
    if stored is None:
        return np.eye(2)
    return np.frombuffer(stored, np.int32).reshape(3, 3)[:2, :2].astype(float)


def _oriented(pixels: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """The picture in the nearest of the eight orientations that quarter turns and mirroring give."""
    swapped = matrix[::-1]
    if abs(swapped).trace() > abs(matrix).trace():
        pixels = pixels.swapaxes(0, 1)
        matrix = swapped
    if matrix[0, 0] < 0:
        pixels = pixels[:, ::-1]
    if matrix[1, 1] < 0:
        pixels = pixels[::-1]
    return pixels


def _first_tick(start: float) -> float:
    """When to take the first sample of a picture that starts at `start`.

    A picture that starts after its sound is sampled from time zero, and its first frame is held until it is due.
    """
    return start if start <= JITTER_S else 0.0


def _measure(packets: Iterable[Any], stream: Any, limits: Limits) -> tuple[float, float]:
    """When the picture starts and ends, in seconds, from the packets alone."""
    area = stream.codec_context.width * stream.codec_context.height
    tick = float(stream.time_base)
    start = math.inf
    end = 0.0
    for count, packet in enumerate((packet for packet in packets if packet.size), 1):
        time = packet.dts if packet.pts is None else packet.pts
        if time is not None and not packet.is_discard:
            start = min(start, time * tick)
            end = max(end, (time + (packet.duration or 0)) * tick)
        _check_size(end - _first_tick(start), count, count * area, limits)
    return start, end


def _on_screen(frames: Iterator[Any], fps: float, count: int, limits: Limits) -> Iterator[tuple[Any, int]]:
    """Each frame that is showing at one or more of `count` ticks, and at how many."""
    shown = None
    start = 0.0
    done = 0
    pixels = 0
    for number, frame in enumerate(frames, 1):
        pixels += frame.width * frame.height
        _check_size(0, number, pixels, limits)
        if frame.time is None:
            continue
        if shown is None:
            start = _first_tick(frame.time)
        elif (due := min(count, math.ceil((frame.time - start) * fps - 0.01))) > done:
            yield shown, due - done
            done = due
        shown = frame
    if shown is not None and done < count:
        yield shown, count - done


def _check_size(seconds: float, frames: int, pixels: int, limits: Limits) -> None:
    if seconds > limits.max_video_seconds:
        raise BadRequest(f"The video is over {limits.max_video_seconds:g} s long (limits.max_video_seconds).")
    if frames > limits.max_video_frames:
        raise BadRequest(f"The video has over {limits.max_video_frames:,} frames (limits.max_video_frames).")
    if pixels > limits.max_video_pixels:
        raise BadRequest("The video's frames have too many pixels together (limits.max_video_pixels).")
