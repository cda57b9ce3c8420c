"""Serve omni models on Ray. These are the types that a Python caller sends and receives."""

from ray_omni.common.errors import BadRequest, OmniError, Overloaded, TimedOut, Unavailable
from ray_omni.media.items import Audio, Image, Video
from ray_omni.pipeline.protocol.events import (
    AudioDelta,
    CodesDelta,
    Done,
    Event,
    Reply,
    SpokenWord,
    Started,
    TextDelta,
    WordsDelta,
)
from ray_omni.pipeline.protocol.request import Message, Request, Sampling
from ray_omni.pipeline.protocol.tools import Tool, ToolCall

__all__ = [
    "Audio",
    "AudioDelta",
    "BadRequest",
    "CodesDelta",
    "Done",
    "Event",
    "Image",
    "Message",
    "OmniError",
    "Overloaded",
    "Reply",
    "Request",
    "Sampling",
    "SpokenWord",
    "Started",
    "TextDelta",
    "TimedOut",
    "Tool",
    "ToolCall",
    "Unavailable",
    "Video",
    "WordsDelta",
]
