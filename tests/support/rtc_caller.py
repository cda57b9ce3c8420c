"""A WebRTC client on loopback, with aiortc. It asks no STUN server."""

import asyncio
import json
import time
from fractions import Fraction

import av
import numpy as np
from aiortc import MediaStreamTrack, RTCSessionDescription

from ray_omni.api.realtime.webrtc import network
from ray_omni.config import WebRtcSettings

RATE = 48_000
FRAME = 960


class Microphone(MediaStreamTrack):
    """Sends what is queued, and otherwise a faint hiss."""

    kind = "audio"

    def __init__(self):
        super().__init__()
        self.queued = np.zeros(0)
        self._samples = 0
        self._start = None

    async def recv(self):
        self._start = self._start or time.monotonic()
        await asyncio.sleep(self._start + self._samples / RATE - time.monotonic())
        samples, self.queued = self.queued[:FRAME], self.queued[FRAME:]
        samples = np.pad(samples, (0, FRAME - len(samples))) + np.random.normal(0, 2e-4, FRAME)
        frame = av.AudioFrame.from_ndarray((samples * 32000).astype("<i2")[None], format="s16", layout="mono")
        frame.sample_rate, frame.pts, frame.time_base = RATE, self._samples, Fraction(1, RATE)
        self._samples += FRAME
        return frame


class RtcCaller:
    async def __aenter__(self):
        self.peer = network.peer_connection(WebRtcSettings())
        self.microphone = Microphone()
        self.events, self.heard, self._inbox, self._tasks = [], [], asyncio.Queue(), []
        self.peer.addTrack(self.microphone)
        self.channel = self.peer.createDataChannel("oai-events")
        self.channel.on("message", lambda text: self._inbox.put_nowait(json.loads(text)))
        self.peer.on("track", lambda track: self._tasks.append(asyncio.create_task(self._listen(track))))
        offer = await self.peer.createOffer()
        network.listen_only_on(self.peer, "127.0.0.1")
        await self.peer.setLocalDescription(offer)
        self.offer = self.peer.localDescription.sdp
        return self

    async def __aexit__(self, *_):
        for task in self._tasks:
            task.cancel()
        await self.peer.close()

    async def accept(self, answer):
        await self.peer.setRemoteDescription(RTCSessionDescription(answer, "answer"))
        return await self.until("session.created")

    def send(self, type, **fields):
        self.channel.send(json.dumps({"type": type, **fields}))

    async def until(self, type):
        async with asyncio.timeout(60):
            while True:
                self.events.append(event := await self._inbox.get())
                if event["type"] == type:
                    return event
                assert event["type"] != "error", event

    async def _listen(self, track):
        while True:
            self.heard.append((await track.recv()).to_ndarray()[0, ::2] / 32768)
