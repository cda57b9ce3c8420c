"""Connectors turn messages into something that can cross to another process, and back."""

from dataclasses import dataclass, is_dataclass
from typing import Any, Protocol, get_args

import msgpack
import torch

from ray_omni.pipeline.protocol.messages import MediaItem, Prompt, StageMessage
from ray_omni.pipeline.protocol.request import Sampling

_TAG = "@"
_RECORDS = {kind.__name__: kind for kind in (*get_args(StageMessage), Prompt, MediaItem, Sampling)}


@dataclass
class Parcel:
    body: bytes
    #: Whatever stands for the large tensors. Ray frees an object only if it can see the references to it, so
    #: they travel beside the body, never inside it.
    references: list[Any]
    #: The size of the tensors behind `references`.
    referenced_bytes: int = 0


class Connector(Protocol):
    """Built with no arguments, and called from several threads. What a parcel holds is freed with the parcel."""

    def pack(self, value: Any) -> Parcel:
        """`value` is made of messages, tensors and what msgpack takes. Later changes to it do not reach the parcel."""

    def unpack(self, parcel: Parcel) -> Any:
        """Tensors come back on the host. Writing to one either raises, or changes nothing for other readers."""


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

        def encode(item: Any) -> dict[str, Any]:
            if isinstance(item, torch.Tensor):
                data = _as_bytes(item)
                tensor = {_TAG: "tensor", "dtype": str(item.dtype).removeprefix("torch."), "shape": list(item.shape)}
                if len(data) < self.inline_bytes:
                    return {**tensor, "data": data.numpy().data}
                parcel.references.append(self.store(data))
                parcel.referenced_bytes += len(data)
                return {**tensor, "reference": len(parcel.references) - 1}
            if is_dataclass(item) and type(item).__name__ in _RECORDS:
                return {_TAG: type(item).__name__, **vars(item)}
            raise TypeError(f"A connector cannot carry a {type(item).__name__}.")

        parcel.body = msgpack.packb(value, default=encode)
        return parcel

    def unpack(self, parcel: Parcel) -> Any:
        def decode(item: dict[str, Any]) -> Any:
            kind = item.pop(_TAG, None)
            if kind != "tensor":
                return _RECORDS[kind](**item) if kind else item
            dtype, shape = getattr(torch, item["dtype"]), item["shape"]
            if "reference" in item:
                return self.fetch(parcel.references[item["reference"]], dtype, shape)
            if not item["data"]:
                return torch.empty(shape, dtype=dtype)
            return torch.frombuffer(bytearray(item["data"]), dtype=dtype).view(shape)

        return msgpack.unpackb(parcel.body, object_hook=decode)


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.detach().cpu().reshape(-1)
    if type(flat) is not torch.Tensor or flat.stride() != (1,):
        flat = torch.empty(flat.shape, dtype=flat.dtype).copy_(flat)
    return flat.view(torch.uint8)
