"""One clock for a file's sound and its picture, which reads as a player's does.

Time zero is when the first of the two tracks starts. An MPEG or Ogg stream may also be several recordings joined end
to end, each with timestamps of its own. On the timeline, each recording starts where the one before it ends.
"""

import bisect
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import av

from ray_omni.common.errors import BadRequest
from ray_omni.media.limits import Limits

#: Timestamps of a clean file are off by up to this many seconds, from rounding and from a codec's priming.
JITTER_S = 0.1
#: In a format that can be joined, a jump forward by more seconds than this in all tracks at once is a join.
_LONGEST_PAUSE_S = 10
#: A real sound track and a real picture together have far fewer packets than this.
_MAX_PACKETS_PER_SECOND = 1000


@dataclass
class _PacketRun:
    """Packets of one track whose timestamps follow on from each other. Times are in seconds, on the file's clock."""

    track: int
    first_byte: int
    last_byte: int
    #: When the run is played.
    start: float
    end: float
    #: Frames are stored in the order of decoding, so only these timestamps always rise within a recording.
    first_dts: float
    last_dts: float


class _JoinedRecording:
    """A stretch of the file in which the timestamps come from one clock."""

    def __init__(self, run: _PacketRun) -> None:
        self.first_byte = run.first_byte
        self.last_byte = run.last_byte
        self.start = run.start
        self.end = run.end
        self._last_dts = {run.track: run.last_dts}

    def take(self, run: _PacketRun) -> bool:
        """Add the next run in the file's order, and return True, unless it begins another recording."""
        goes_back = run.first_dts < self._last_dts.get(run.track, self.start - _LONGEST_PAUSE_S) - JITTER_S
        follows_on = not goes_back and run.start < self.end + _LONGEST_PAUSE_S
        if follows_on:
            self.start = min(self.start, run.start)
            self.end = max(self.end, run.end)
            self._last_dts[run.track] = run.last_dts
        elif run.first_byte >= self.last_byte:
            return False
        # A run that does not follow on gets here if the other track goes on past it. Its timestamps are damaged.
        self.last_byte = max(self.last_byte, run.last_byte)
        return True


class Timeline:
    def __init__(self, container: Any, limits: Limits) -> None:
        """This may read all of the container's packets, so open the file again to decode it."""
        pictures = [s for s in container.streams.video if not s.disposition & av.stream.Disposition.attached_pic]
        tracks = [*container.streams.audio[:1], *pictures[:1]]
        #: An album's cover does not count as a picture.
        self.has_picture = bool(pictures)
        starts = [float(track.start_time * track.time_base) for track in tracks if track.start_time is not None]
        #: Where in the file each recording after the first begins.
        self._joins: list[int] = []
        #: For each recording, the seconds to add to its timestamps.
        self._shifts = [-min(starts, default=0.0)]
        if tracks and container.format.flags & av.format.Flags.ts_discont.value:
            self._join(_recordings(_runs(_mended(container.demux(tracks)), limits)))

    def packets(self, container: Any, stream: Any) -> Iterator[Any]:
        """The track's packets, with their timestamps moved onto the timeline."""
        shifts = [round(seconds / stream.time_base) for seconds in self._shifts]
        packets = container.demux(stream)
        if self._joins:
            packets = _mended(packets)
        for byte, packet in _with_positions(packets):
            shift = shifts[bisect.bisect_right(self._joins, byte)]
            if packet.pts is not None:
                packet.pts += shift
            if packet.dts is not None:
                packet.dts += shift
            yield packet

    def stated_start(self, stream: Any) -> float:
        """The time on the timeline from which the header counts the track's length."""
        return float((stream.start_time or 0) * stream.time_base) + self._shifts[0]

    def _join(self, recordings: list[_JoinedRecording]) -> None:
        if len(recordings) < 2:
            return
        self._joins = [recording.first_byte for recording in recordings[1:]]
        self._shifts = []
        elapsed = 0.0
        for recording in recordings:
            self._shifts.append(elapsed - recording.start)
            elapsed += recording.end - recording.start


def _mended(packets: Iterable[Any]) -> Iterator[Any]:
    """FFmpeg guesses a missing timestamp from the next packet, which at a join is on another clock."""
    for packet in packets:
        if packet.pts is not None and packet.dts is not None:
            delay = packet.pts - packet.dts
            if not 0 <= delay * float(packet.time_base) <= _LONGEST_PAUSE_S:
                packet.pts = packet.dts + (packet.duration or 0)
        yield packet


def _with_positions(packets: Iterable[Any]) -> Iterator[tuple[int, Any]]:
    """Each packet with its offset in the file. Of packets that are stored together, only the first has its own."""
    positions: dict[int, int] = {}
    for packet in packets:
        if packet.pos is not None:
            positions[packet.stream_index] = packet.pos
        yield positions.get(packet.stream_index, 0), packet


def _runs(packets: Iterable[Any], limits: Limits) -> list[_PacketRun]:
    runs: list[_PacketRun] = []
    latest: dict[int, _PacketRun] = {}
    next_dts: dict[int, float] = {}
    for count, (byte, packet) in enumerate(_with_positions(packets)):
        if count > limits.longest_seconds * _MAX_PACKETS_PER_SECOND + limits.max_video_frames:
            raise BadRequest("The file is too long (limits.max_audio_seconds, limits.max_video_seconds).")
        if packet.dts is None:
            continue
        track = packet.stream_index
        tick = float(packet.time_base)
        dts = packet.dts * tick
        start = dts if packet.pts is None else packet.pts * tick
        duration = (packet.duration or 0) * tick
        if track not in latest or abs(dts - next_dts[track]) > JITTER_S:
            latest[track] = _PacketRun(track, byte, byte, start, start, dts, dts)
            runs.append(latest[track])
        run = latest[track]
        run.last_byte = byte
        run.last_dts = dts
        run.end = max(run.end, start + duration)
        next_dts[track] = dts + duration
    return runs


def _recordings(runs: list[_PacketRun]) -> list[_JoinedRecording]:
    recordings: list[_JoinedRecording] = []
    # FFmpeg holds some packets back, so at a join they do not arrive in the file's order.
    for run in sorted(runs, key=lambda run: run.first_byte):
        if not (recordings and recordings[-1].take(run)):
            recordings.append(_JoinedRecording(run))
    return recordings
