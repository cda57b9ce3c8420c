"""Lets a caller pause its own request in every stage, so that something more urgent has the processors."""

from collections.abc import Callable
from contextvars import ContextVar


class Brake:
    def __init__(self) -> None:
        #: Pauses the request for some seconds. The coordinator sets this as it admits the request.
        self.pause: Callable[[float], None] = lambda seconds: None


#: The brake of the requests that the current task makes, if it wants one.
brake: ContextVar[Brake | None] = ContextVar("brake", default=None)
