"""Opens sound and video files with FFmpeg, and turns its failures into refusals."""

import io
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import av

from ray_omni.common.errors import BadRequest
from ray_omni.media.limits import Limits

# Playlist formats such as hls and concat are left out: they make FFmpeg open other files and URLs.
_CONTAINERS = "wav,w64,aiff,au,caf,flac,mp3,aac,ogg,amr,mov,matroska,avi,asf,flv,mpeg,mpegts,gif"
# Tags after the last frame of an mp3, or between two joined ones, reach the decoder as bad packets.
_MAX_BAD_PACKETS = 2
#: FFmpeg keeps in memory all that it reads while it looks for the start of each track.
_MAX_PROBE_BYTES = 256 * 2**20


@contextmanager
def open_track(data: bytes | Path, kind: str, limits: Limits) -> Iterator[tuple[Any, Any]]:
    """The container, and its first track of `kind`, which is "audio" or "video"."""
    with data.open("rb") if isinstance(data, Path) else io.BytesIO(data) as file, _track(file, kind, limits) as opened:
        yield opened


@contextmanager
def _track(file: BinaryIO, kind: str, limits: Limits) -> Iterator[tuple[Any, Any]]:
    # Opening a file already decodes a frame or two, and the frame size can change later on.
    decoder = {"max_pixels": str(min(limits.max_pixels, 2**31 - 1))}
    demuxer = {
        "format_whitelist": _CONTAINERS,
        "protocol_whitelist": "none",
        # Some formats describe a track only in its packets, and by default FFmpeg gives up on one that starts late.
        "probesize": str(_MAX_PROBE_BYTES),
        "analyzeduration": str(min(round(limits.longest_seconds * av.time_base), 2**40)),
    }
    try:
        container = av.open(file, "r", options=decoder, container_options=demuxer, metadata_errors="ignore")
    except (av.FFmpegError, ValueError, OSError):
        raise BadRequest(f"The data is not {kind} in a known format, or its header is damaged.") from None
    with container:
        streams = container.streams.audio if kind == "audio" else container.streams.video
        if not streams or streams[0].codec_context is None:
            raise BadRequest(f"The file has no {kind} track in a known codec.")
        streams[0].codec_context.options = decoder
        try:
            yield container, streams[0]
        except (av.FFmpegError, ValueError, OSError, IndexError, OverflowError):
            raise BadRequest(f"The {kind} is damaged or cut short.") from None


def decode_packets(packets: Iterable[Any], decode: Callable[[Any], Iterable[Any]] = av.Packet.decode) -> Iterator[Any]:
    """The frames of one track's packets. A few bad packets are skipped."""
    bad = 0
    for packet in packets:
        try:
            yield from decode(packet)
        except av.InvalidDataError:
            bad += 1
            if bad > _MAX_BAD_PACKETS:
                raise


def check_complete(container: Any, stream: Any, seconds: float) -> None:
    """Refuse a track that ends, `seconds` after its start, well before its header says."""
    # Other containers only estimate their length, or are still valid when cut.
    if stream.duration and container.format.name.startswith(("flac", "mov")):
        stated = float(stream.duration * stream.time_base)
        if seconds < 0.9 * stated - 0.2:
            raise BadRequest(f"The file is cut short: it holds {seconds:.1f} s of {stated:.1f} s.")
