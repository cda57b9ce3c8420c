"""A GPU that only takes time, and the record of when it was busy."""

import json
import threading
import time
from pathlib import Path
from typing import Any


class PacedDevice:
    """It does what it is given in order, while the host goes on. Times are on the wall clock."""

    def __init__(self, log: Path) -> None:
        #: When all that it has been given will be done.
        self.free_at = 0.0
        self._log = log.open("a", buffering=1)
        self._lock = threading.Lock()

    def launch(self, seconds: float) -> float:
        """Queue some work, and return when it will be done."""
        with self._lock:
            start = max(time.time(), self.free_at)
            self.free_at = start + seconds
            self.note("busy", start, self.free_at)
            return self.free_at

    def note(self, *fields: Any) -> None:
        self._log.write(json.dumps(fields) + "\n")


def wait_until(moment: float) -> None:
    time.sleep(max(moment - time.time(), 0))


class DeviceLog:
    """What one stage's device wrote."""

    def __init__(self, log: Path) -> None:
        records = [json.loads(line) for line in log.read_text().splitlines()]
        self._busy = [fields for kind, *fields in records if kind == "busy"]
        #: For each request's id, when the stage took it and when it first gave output.
        self.visits = {fields[0]: fields[1:] for kind, *fields in records if kind == "visit"}

    def busy_between(self, start: float, end: float) -> float:
        return sum(max(min(stop, end) - max(begin, start), 0) for begin, stop in self._busy)
