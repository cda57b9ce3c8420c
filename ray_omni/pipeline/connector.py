"""Connectors turn messages into something that can cross to another process, and back."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from msgspec import msgpack

#: The msgpack extension type of a tensor. It holds a dtype, a shape, and the bytes or the number of a reference.
_TENSOR = 1
_tensor_decoder = msgpack.Decoder(tuple[str, list[int], bytearray | int])


@dataclass
class Parcel:
    body: bytes
    #: Whatever stands for the large tensors. Ray frees an object only if it can see the references to it, so
    #: they travel beside the body, never inside it.
    references: list[Any]
    #: The size of the tensors behind `references`.
    referenced_bytes: int = 0


class Connector(Protocol):
    """It is built with no arguments, and called from several threads.

    What a parcel holds is freed with the parcel.
    """

    def pack(self, value: Any) -> Parcel:
        """`value` is made of dataclasses, tensors and what msgpack takes. Later changes do not reach the parcel."""

    def unpack(self, parcel: Parcel) -> Any:
        """A dataclass may come back as a dict of its fields.

        Tensors come back on the host. Writing to one either raises, or changes nothing for other readers.
        """


class InlineConnector:
    """Everything as msgpack. A subclass sends tensors of `inline_bytes` or more another way."""

    inline_bytes: float = float("inf")

    def store(self, data: torch.Tensor) -> Any:
        """Keep a flat uint8 tensor, and return a reference to it."""
        raise NotImplementedError

    def fetch(self, reference: Any, dtype: torch.dtype, shape: list[int]) -> torch.Tensor:
        raise NotImplementedError

    def pack(self, value: Any) -> Parcel:
        parcel = Parcel(b"", [])

        def encode(item: Any) -> Any:
            if not isinstance(item, torch.Tensor):
                return _as_builtin(item)
            data = _as_bytes(item)
            content: Any = data.numpy().data
            if len(data) >= self.inline_bytes:
                content = len(parcel.references)
                parcel.references.append(self.store(data))
                parcel.referenced_bytes += len(data)
            dtype = str(item.dtype).removeprefix("torch.")
            return msgpack.Ext(_TENSOR, msgpack.encode((dtype, item.shape, content)))

        parcel.body = msgpack.encode(value, enc_hook=encode)
        return parcel

    def unpack(self, parcel: Parcel) -> Any:
        def decode(code: int, data: memoryview) -> torch.Tensor:
            name, shape, content = _tensor_decoder.decode(data)
            dtype = getattr(torch, name)
            if isinstance(content, int):
                return self.fetch(parcel.references[content], dtype, shape)
            if not content:  # `frombuffer` refuses an empty buffer.
                return torch.empty(shape, dtype=dtype)
            return torch.frombuffer(content, dtype=dtype).view(shape)

        return msgpack.decode(parcel.body, ext_hook=decode)


def _as_builtin(item: Any) -> Any:
    """A caller may give a subclass, such as NumPy's float64 or str_, wherever a number or a text is asked for."""
    for kind in (float, int, str):
        if isinstance(item, kind):
            return kind(item)
    raise TypeError(f"A connector cannot carry a {type(item).__name__}.")


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.detach().cpu().reshape(-1)
    # A subclass, such as a tensor in the object store, and a strided view cannot be seen as bytes without a copy.
    if type(flat) is not torch.Tensor or flat.stride() != (1,):
        flat = torch.empty(flat.shape, dtype=flat.dtype).copy_(flat)
    return flat.view(torch.uint8)
