"""Decides when a stage may work on bulk requests, such as files and long readings, while calls need it."""

import time

#: While calls need the stage, bulk work waits this long at a time. A usual turn has its first sound sooner.
_WAIT_S = 2.0
#: It then runs for this long, so that it still finishes if the calls never let up.
_SLICE_S = 0.25


class BulkGate:
    def __init__(self) -> None:
        self._make_way_until = 0.0
        #: When the next slice may start. It is None while no call needs the stage.
        self._next_slice: float | None = None
        self._slice_ends = 0.0

    def make_way(self, seconds: float) -> None:
        """A call needs this stage's cores for another stage."""
        self._make_way_until = time.monotonic() + seconds

    def is_open(self, has_urgent_call: bool) -> bool:
        """Whether the next step may have bulk work in it."""
        now = time.monotonic()
        if not has_urgent_call and now >= self._make_way_until:
            self._next_slice = None
            return True
        if self._next_slice is None:
            self._next_slice = now + _WAIT_S
        elif now >= self._next_slice:
            self._slice_ends = now + _SLICE_S
            self._next_slice = self._slice_ends + _WAIT_S
        return now < self._slice_ends
