"""The one request path, as the routes see it."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Any, Protocol

from ray_omni.pipeline.protocol.events import Event
from ray_omni.pipeline.protocol.request import Audio, Request


@dataclass(frozen=True)
class ModelInfo:
    name: str
    #: The first is the default. Empty if the model cannot speak.
    voices: tuple[str, ...]
    sample_rate: int
    #: Which of "audio", "image" and "video" a message may hold.
    inputs: frozenset[str]
    #: The most tokens in a prompt and its answer together.
    context: int
    #: How many frames a second the model wants of a video.
    video_fps: float = 2.0


class Service(Protocol):
    info: ModelInfo

    def stream(self, request: Request) -> AsyncGenerator[Event, None]:
        """Answer a request. Closing the generator aborts it in every stage."""

    async def transcribe(self, audio: Audio, language: str | None = None) -> str: ...

    async def status(self) -> dict[str, Any]: ...

    async def missing_stages(self) -> list[str]:
        """The stages that have no replica able to serve."""
