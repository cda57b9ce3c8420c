"""A call over WebRTC, with aiortc: Opus both ways, and the events on a data channel."""

from ray_omni.api.realtime.webrtc.line import RtcLine

__all__ = ["RtcLine"]
