"""The HTTP and WebSocket routes. Each is a thin layer over a `Service`."""

from ray_omni.api.app import create_app

__all__ = ["create_app"]
