"""The one request path, as the routes see it."""

from collections.abc import AsyncGenerator, AsyncIterable
from typing import Any, Protocol

from ray_omni.pipeline.control.admission import Admission
from ray_omni.pipeline.control.model_info import ModelInfo
from ray_omni.pipeline.protocol.events import Event
from ray_omni.pipeline.protocol.request import Request
from ray_omni.pipeline.protocol.transcription import Transcription


class Service(Protocol):
    info: ModelInfo
    admission: Admission

    def stream(self, request: Request, more: AsyncIterable[str] | None = None) -> AsyncGenerator[Event, None]:
        """Answer a request. Closing the generator aborts it in every stage.

        With `more`, the request stays open: each piece is added to its `say` as it comes.
        """

    def listen(self, request: Transcription) -> AsyncGenerator[Event, None]:
        """Each `TranscriptDelta`, then `Done`. `Started` may come anywhere before that, and tells nothing."""

    async def status(self) -> dict[str, Any]: ...

    async def missing_stages(self) -> list[str]:
        """The stages that have no replica able to serve."""
