"""/v1/realtime: a spoken conversation over a WebSocket or WebRTC."""

from ray_omni.api.realtime.endpoints import routes

__all__ = ["routes"]
