"""Python's garbage collector, tuned for a replica."""

import gc

#: Python's default, at which a collection is too short to be heard.
_THRESHOLD = 700


class Sweeper:
    """Collects garbage only when no stream would notice. Make one once the model is loaded."""

    def __init__(self) -> None:
        # Objects from start-up never become garbage, and scanning them would pause every stream.
        gc.freeze()
        gc.set_threshold(_THRESHOLD)
        self._swept_at: object = None

    def sweep_if_idle(self, in_flight: int, activity: object) -> None:
        """A cancelled call leaves cycles that pin its objects in the store, and an idle process never collects."""
        if not in_flight and activity != self._swept_at:
            self._swept_at = activity
            gc.collect()
