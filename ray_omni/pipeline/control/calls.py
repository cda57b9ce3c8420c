"""The live calls of one ingress: how many it takes, and how much memory they may hold together."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ray_omni.common.errors import Overloaded
from ray_omni.pipeline.settings import Flow


@dataclass(eq=False)
class CallPlace:
    #: What the call costs the ingress, in calls over a WebSocket.
    weight: int
    #: Gives the bytes of sound and of conversation that the call holds. The session sets this.
    held_bytes: Callable[[], int] = lambda: 0


class OpenCalls:
    def __init__(self, flow: Flow) -> None:
        #: If the config sets no limit, the realtime route measures one. It stays 0 for a model that takes no calls.
        self.limit = flow.max_calls or 0
        self._max_bytes = flow.max_call_bytes
        self._places: set[CallPlace] = set()

    def __len__(self) -> int:
        return len(self._places)

    @property
    def load(self) -> float:
        """The share of the limit that is taken."""
        return self._weight / self.limit if self.limit else 0

    @property
    def held_bytes(self) -> int:
        return sum(place.held_bytes() for place in self._places)

    def is_over_budget(self, own_bytes: int, adding: int = 0) -> bool:
        """Whether a call that holds `own_bytes` must take no more.

        Half of the budget is kept for calls within their equal shares of that half, so no call can crowd those out.
        """
        half = self._max_bytes / 2
        return own_bytes + adding > half / max(self.limit, 1) and self.held_bytes + adding > half

    @contextmanager
    def admit(self, weight: int = 1) -> Iterator[CallPlace]:
        if self._places and self._weight + weight > self.limit:
            raise Overloaded("This server has as many calls as it can carry (flow.max_calls). Try again shortly.")
        place = CallPlace(weight)
        self._places.add(place)
        try:
            yield place
        finally:
            self._places.remove(place)

    @property
    def _weight(self) -> int:
        return sum(place.weight for place in self._places)
