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

    def sweep_if_idle(self, in_flight: int, activity: object) -> bool:
        """Collect once after each spell of work, and return whether it did.

        A cancelled call leaves cycles that pin its objects in the store, and an idle process never collects.
        """
        if in_flight or activity == self._swept_at:
            return False
        self._swept_at = activity
        gc.collect()
        return True
