"""Plays a call's answers at the pace of speech, and so knows exactly how much of each the caller was sent."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from fractions import Fraction

import av
import numpy as np
from aiortc import MediaStreamTrack

from ray_omni.media.encode import PCM_RATE

_FRAME_SAMPLES = PCM_RATE // 50
_FRAME_BYTES = 2 * _FRAME_SAMPLES
#: Speech needs no more than this, in bits a second. aiortc's own encoder would spend three times as much, in stereo.
_BIT_RATE = 32_000
#: If the event loop stalls for longer, the lost time is not made up, since the caller would get it in a burst.
_MOST_LATE_S = 0.2


@dataclass
class Playback:
    """The sound of one answer."""

    response_id: str
    item_id: str
    unplayed: bytearray = field(default_factory=bytearray)
    played_bytes: int = 0
    #: Whether all of its sound has been made.
    is_whole: bool = False

    @property
    def played_ms(self) -> int:
        return 1000 * self.played_bytes // (2 * PCM_RATE)


class Loudspeaker(MediaStreamTrack):
    kind = "audio"

    def __init__(self, tell: Callable[[str, str], None]) -> None:
        """`tell` is given "started" or "stopped", and the id of the response."""
        super().__init__()
        #: The answer that is playing, and those that wait for it to end.
        self.queue: deque[Playback] = deque()
        self._tell = tell
        self._samples_sent = 0
        self._next_frame_at = 0.0
        self._opus = _opus_encoder()

    async def recv(self) -> av.Packet:
        """The next 20 ms, once it is due. aiortc sends a packet as it is, with no hop to a thread."""
        now = time.monotonic()
        if self._next_frame_at < now - _MOST_LATE_S:
            self._next_frame_at = now
        await asyncio.sleep(self._next_frame_at - now)
        self._next_frame_at += _FRAME_SAMPLES / PCM_RATE

        samples = np.frombuffer(self._next_sound().ljust(_FRAME_BYTES, b"\0"), "<i2")
        frame = av.AudioFrame.from_ndarray(samples[None], format="s16", layout="mono")
        frame.sample_rate = PCM_RATE
        frame.pts = self._samples_sent
        (packet,) = self._opus.encode(frame)
        packet.pts = self._samples_sent
        packet.time_base = Fraction(1, PCM_RATE)
        self._samples_sent += _FRAME_SAMPLES
        return packet

    def _next_sound(self) -> bytes:
        if not self.queue:
            return b""
        playback = self.queue[0]
        if len(playback.unplayed) < _FRAME_BYTES and not playback.is_whole:
            return b""
        sound = bytes(playback.unplayed[:_FRAME_BYTES])
        del playback.unplayed[:_FRAME_BYTES]
        if sound and not playback.played_bytes:
            self._tell("started", playback.response_id)
        playback.played_bytes += len(sound)
        if playback.is_whole and not playback.unplayed:
            self.queue.popleft()
            if playback.played_bytes:
                self._tell("stopped", playback.response_id)
        return sound


def _opus_encoder() -> av.AudioCodecContext:
    opus = av.CodecContext.create("libopus", "w")
    assert isinstance(opus, av.AudioCodecContext)
    opus.sample_rate = PCM_RATE
    opus.format = "s16"
    opus.layout = "mono"
    opus.bit_rate = _BIT_RATE
    opus.time_base = Fraction(1, PCM_RATE)
    opus.options = {"application": "voip", "compression_level": "3"}
    return opus
