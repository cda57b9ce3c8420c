"""A request while it is in the ingress."""

import asyncio
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

from ray_omni.pipeline.control.admission import Ticket
from ray_omni.pipeline.control.attempt import Attempt
from ray_omni.pipeline.control.journal import Journal
from ray_omni.pipeline.control.tracing import RequestTrace
from ray_omni.pipeline.protocol.messages import Priority


@dataclass
class Admitted:
    #: Messages are routed by this id.
    id: str
    #: The caller's own id. It is only for logs, since it need not be unique.
    label: str
    priority: Priority
    ticket: Ticket
    trace: RequestTrace
    journal: Journal = field(default_factory=Journal)
    attempt: Attempt | None = None
    attempt_numbers: Iterator[int] = field(default_factory=lambda: itertools.count(1))
    has_started: bool = False
    #: This is set whenever the caller takes an event. A parked request waits for that, or for more input.
    caller_acted: asyncio.Event = field(default_factory=asyncio.Event)

    def pause(self, seconds: float) -> None:
        if self.attempt:
            self.attempt.pause(seconds)
