"""A connector that hangs a stage's step once, when a test asks it to."""

import os
import threading
from pathlib import Path
from tempfile import gettempdir

from ray_omni.cluster.object_store import ObjectStoreConnector


def trigger(pid):
    return Path(gettempdir(), f"ray-omni-test-hang-{pid}")


class HangingConnector(ObjectStoreConnector):
    def pack(self, value):
        if trigger(os.getpid()).exists():
            trigger(os.getpid()).unlink()
            threading.Event().wait()
        return super().pack(value)
