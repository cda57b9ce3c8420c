"""Does for a WebRTC client what a WebSocket client does for itself: it plays the answers, and truncates them."""

import asyncio
import base64
import json
from collections import deque
from contextlib import suppress
from typing import Any

import av
from aiortc import MediaStreamTrack, RTCDataChannel, RTCRtpSender, RTCSessionDescription
from aiortc.mediastreams import MediaStreamError

from ray_omni.api.realtime.items import new_id
from ray_omni.api.realtime.line import MicrophoneSound
from ray_omni.api.realtime.webrtc import network
from ray_omni.api.realtime.webrtc.loudspeaker import Loudspeaker, Playback
from ray_omni.common.errors import BadRequest
from ray_omni.config import WebRtcSettings
from ray_omni.media.encode import PCM_RATE

#: A caller that has not connected within this long of its offer loses its place.
_CONNECT_TIMEOUT_S = 20
#: A data channel cannot make its sender wait. So a call is ended once this much is unread, in either direction.
_MOST_UNREAD_BYTES = 16 * 2**20
#: The making of an answer waits while this much of it is unplayed.
_MOST_UNPLAYED_BYTES = 60 * 2 * PCM_RATE
#: How long the last events get to leave before the connection is closed.
_FLUSH_S = 0.2

#: The event loop holds tasks only weakly.
_closings: set[asyncio.Task[None]] = set()


class RtcLine:
    def __init__(self, settings: WebRtcSettings) -> None:
        self.has_hung_up = False
        self._settings = settings
        self._peer = network.peer_connection(settings)
        self._loudspeaker = Loudspeaker(self._tell_of_playback)
        self._channel: RTCDataChannel | None = None
        self._listening: asyncio.Task[None] | None = None
        self._inbox: deque[bytes | MicrophoneSound] = deque()
        self._unread_bytes = 0
        #: This is set when the inbox gains a message, the data channel opens, or the line ends.
        self._changed = asyncio.Event()
        self._has_ended = False
        #: Whether the session's settings let speech interrupt an answer.
        self._speech_interrupts = True
        self._peer.on("datachannel", self._use_channel)
        self._peer.on("track", self._use_microphone)
        self._peer.on("connectionstatechange", self._check_connection)

    async def answer(self, offer: bytes, arrived_at: str) -> str:
        """The SDP answer. `arrived_at` is the address of ours that the offer was sent to."""
        peer = self._peer
        opus = [codec for codec in RTCRtpSender.getCapabilities("audio").codecs if codec.mimeType == "audio/opus"]
        peer.addTransceiver(self._loudspeaker).setCodecPreferences(opus)
        try:
            screened = network.screened_offer(offer, self._settings)
            await peer.setRemoteDescription(RTCSessionDescription(screened, "offer"))
            answer = await peer.createAnswer()
        except BadRequest:
            raise
        except Exception:  # aiortc raises many kinds for an offer that lacks something.
            raise BadRequest("sdp: the offer cannot be answered. It needs Opus, ICE and DTLS.", "sdp") from None
        network.listen_only_on(peer, str(self._settings.bind_address or arrived_at))
        await peer.setLocalDescription(answer)
        return network.public_answer(peer.localDescription.sdp, self._settings)

    async def opened(self) -> bool:
        """Wait for the caller to connect and to open its data channel. It is False if the caller never does."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_CONNECT_TIMEOUT_S):
                while not (self._channel or self._has_ended):
                    await self._next_change()
        return self._channel is not None

    async def receive(self) -> bytes | MicrophoneSound | None:
        while not (self._inbox or self._has_ended):
            await self._next_change()
        if self._has_ended:
            return None
        message = self._inbox.popleft()
        self._unread_bytes -= _size(message)
        return message

    async def send(self, event: dict[str, Any]) -> None:
        kind = event["type"]
        if kind == "response.output_audio.delta":
            await self._play(event["item_id"], base64.b64decode(event["delta"]))
            return
        self._send_on_channel(event)
        queue = self._loudspeaker.queue
        if kind in ("session.created", "session.updated"):
            detection = event["session"]["audio"]["input"]["turn_detection"]
            self._speech_interrupts = bool(detection and detection["interrupt_response"])
        elif kind == "response.content_part.added" and event["part"]["type"] == "audio":
            queue.append(Playback(event["response_id"], event["item_id"]))
        elif kind == "response.output_audio.done" and (playback := self._find(event["item_id"])):
            playback.is_whole = True
        elif kind == "output_audio_buffer.cleared":
            self._stop_playing()
        elif kind == "input_audio_buffer.speech_started" and self._speech_interrupts and queue:
            self._tell_of_playback("cleared", queue[0].response_id)
            self._stop_playing()

    async def close(self, code: int) -> None:
        await asyncio.sleep(_FLUSH_S)
        self.end()

    def end(self) -> None:
        if self._has_ended:
            return
        self._has_ended = True
        self._changed.set()
        self._inbox.clear()
        self._loudspeaker.queue.clear()
        if self._listening:
            self._listening.cancel()
        closing = asyncio.create_task(self._peer.close())
        _closings.add(closing)
        closing.add_done_callback(_closings.discard)

    async def _play(self, item_id: str, sound: bytes) -> None:
        """Sound that comes after its answer was cut is dropped."""
        if playback := self._find(item_id):
            playback.unplayed += sound
            await asyncio.sleep(max(len(playback.unplayed) - _MOST_UNPLAYED_BYTES, 0) / (2 * PCM_RATE))

    def _find(self, item_id: str) -> Playback | None:
        return next((playback for playback in self._loudspeaker.queue if playback.item_id == item_id), None)

    def _stop_playing(self) -> None:
        """Cut each unfinished answer at its last sample that was sent. The session reads that before any more sound."""
        while self._loudspeaker.queue:
            playback = self._loudspeaker.queue.pop()
            cut = {"item_id": playback.item_id, "audio_end_ms": playback.played_ms}
            event = json.dumps({"type": "conversation.item.truncate", **cut}).encode()
            self._inbox.appendleft(event)
            self._unread_bytes += len(event)
        self._changed.set()

    def _tell_of_playback(self, step: str, response_id: str) -> None:
        event = {"type": f"output_audio_buffer.{step}", "event_id": new_id("event"), "response_id": response_id}
        self._send_on_channel(event)

    def _send_on_channel(self, event: dict[str, Any]) -> None:
        if self._channel and self._channel.readyState == "open":
            self._channel.send(json.dumps(event))
            if self._channel.bufferedAmount > _MOST_UNREAD_BYTES:
                self.end()

    def _use_channel(self, channel: RTCDataChannel) -> None:
        if self._channel:
            channel.close()
            return
        self._channel = channel
        channel.on("message", lambda message: self._take(message.encode() if isinstance(message, str) else message))
        channel.on("close", self._channel_closed)
        self._changed.set()

    def _channel_closed(self) -> None:
        # A lost connection closes the channel too, but only after the connection itself has failed.
        self.has_hung_up = not self._has_ended and self._peer.connectionState == "connected"
        self.end()

    def _check_connection(self) -> None:
        if self._peer.connectionState in ("failed", "closed"):
            self.end()

    def _use_microphone(self, track: MediaStreamTrack) -> None:
        self._listening = self._listening or asyncio.create_task(self._listen(track))

    async def _listen(self, track: MediaStreamTrack) -> None:
        resampler = av.AudioResampler("s16", "mono", PCM_RATE)
        with suppress(MediaStreamError):
            while True:
                decoded = await track.recv()
                assert isinstance(decoded, av.AudioFrame)
                decoded.pts = None  # Lost packets leave gaps in the times, which the resampler would refuse.
                for frame in resampler.resample(decoded):
                    self._take(MicrophoneSound(frame.to_ndarray().tobytes()))

    def _take(self, message: bytes | MicrophoneSound) -> None:
        self._inbox.append(message)
        self._unread_bytes += _size(message)
        self._changed.set()
        if self._unread_bytes > _MOST_UNREAD_BYTES:
            self.end()

    async def _next_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()


def _size(message: bytes | MicrophoneSound) -> int:
    return len(message.data if isinstance(message, MicrophoneSound) else message)
