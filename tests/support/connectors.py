"""Connectors as a user would write them."""

import os
import pickle
import zlib
from pathlib import Path
from tempfile import gettempdir

import torch

from ray_omni.pipeline.connector import InlineConnector, Parcel


def failed_starts(parent_pid):
    """Each file in this folder fails the start of one replica that has this parent."""
    return Path(gettempdir(), f"ray-omni-test-failed-starts-{parent_pid}")


class Zipped:
    """A connector from scratch."""

    def __init__(self):
        for file in failed_starts(os.getppid()).glob("*"):
            file.unlink()
            raise OSError("This start is to fail.")

    def pack(self, value):
        return Parcel(zlib.compress(pickle.dumps(value), 1), [])

    def unpack(self, parcel):
        return pickle.loads(zlib.decompress(parcel.body))


class Shelved(InlineConnector):
    """A subclass that sends large tensors its own way."""

    inline_bytes = 256

    def store(self, data):
        assert (data.dtype, data.ndim) == (torch.uint8, 1)
        return data.clone()

    def fetch(self, reference, dtype, shape):
        return reference.view(dtype).view(shape).clone()
