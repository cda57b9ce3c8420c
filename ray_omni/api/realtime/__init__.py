"""/v1/realtime: a spoken conversation over a WebSocket."""

from ray_omni.api.realtime.session import routes

__all__ = ["routes"]
