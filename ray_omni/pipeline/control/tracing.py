"""What the coordinator tells of each request to whoever traces it."""

from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

#: The W3C trace context of the HTTP request or the WebSocket that is being served.
trace_headers: ContextVar[Mapping[str, str] | None] = ContextVar("trace_headers", default=None)


@dataclass(frozen=True)
class Visit:
    """A pool's part in one attempt. Moments are in seconds since the epoch."""

    pool: str
    replica: str
    attempt: int
    start: float
    end: float
    first_output: float | None
    #: "finished", "lost" with its replica, or "stopped" because the attempt ended.
    outcome: str
    #: Its timings that are not moments, if it finished.
    totals: Mapping[str, float]


class RequestTrace:
    """The trace of one request. This base class records nothing."""

    def __init__(self, request_id: str) -> None:
        pass

    def visited(self, visit: Visit) -> None:
        """Record a pool's part in an attempt. This may be called after `ended`."""

    def ended(self, outcome: str, timings: Mapping[str, Any]) -> None:
        pass
