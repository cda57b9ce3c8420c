"""Connectors as a user would write them."""

import pickle
import zlib

import torch

from ray_omni.pipeline.connector import InlineConnector, Parcel


class Zipped:
    """A connector from scratch."""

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
