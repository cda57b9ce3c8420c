"""A connector that hangs a stage's step when a test asks it to. A short request can then be caught midway."""

import os
import time
from contextlib import contextmanager
from pathlib import Path
from tempfile import gettempdir

from ray_omni.cluster.object_store import ObjectStoreConnector
from ray_omni.pipeline.protocol.messages import Chunk

#: The `args` of a deployment that has this connector.
HANGING = {"connector": "tests.support.hanging:HangingConnector"}


@contextmanager
def hanging(pid, stream, items):
    """Until this ends, the replica hangs rather than send more than `items` of a stream. It gives a test for that."""
    order, hung = _files(pid)
    hung.write_text(f"{stream} {items}")
    hung.rename(order)  # The replica must never read half of the order.
    try:
        yield hung.exists
    finally:
        order.unlink(missing_ok=True)
        hung.unlink(missing_ok=True)


def _files(pid):
    return [Path(gettempdir(), f"ray-omni-test-{name}-{pid}") for name in ("hang", "hung")]


class HangingConnector(ObjectStoreConnector):
    #: The tiny models' tensors are small, and the tests need them in the object store.
    inline_bytes = 100_000

    def pack(self, value):
        order, hung = _files(os.getpid())
        if order.exists():
            stream, items = order.read_text().split()
            chunks = [message for _, message in value if isinstance(message, Chunk) and message.stream == stream]
            if any(chunk.offset + len(chunk.items) > int(items) for chunk in chunks):
                order.rename(hung)
                while hung.exists():
                    time.sleep(0.05)
        return super().pack(value)
