"""Pickled messages over a private socket pair. Tensor memory is sent as it is, beside the pickle."""

import io
import pickle
import socket
import struct
from dataclasses import replace
from typing import Any

import torch

from ray_omni.engines.base import Output


class Outputs(list[Output]):
    """Pickles a step's hidden states as one tensor, since a tensor for each request would cost milliseconds a step."""

    def __reduce__(self) -> tuple:
        hidden_states = [output.hidden_states for output in self if output.hidden_states is not None]
        joined = torch.cat(hidden_states) if hidden_states else torch.empty(0)
        counts = [0 if output.hidden_states is None else len(output.hidden_states) for output in self]
        return _outputs, ([replace(output, hidden_states=None) for output in self], counts, joined)


def _outputs(outputs: list[Output], counts: list[int], hidden_states: torch.Tensor) -> list[Output]:
    parts = hidden_states.split(counts) if outputs else ()
    for output, part in zip(outputs, parts, strict=True):
        output.hidden_states = part if len(part) else None
    return outputs


def _tensor(data: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.from_numpy(data).view(dtype).view(shape) if len(data) else torch.empty(shape, dtype=dtype)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        plain = value
        if type(value) is not torch.Tensor or not value.is_contiguous():
            plain = torch.empty(value.shape, dtype=value.dtype)
            plain.copy_(value)
        data = plain.detach().as_strided((plain.numel(),), (1,)).view(torch.uint8).numpy()
        return _tensor, (data, plain.dtype, tuple(plain.shape))


class Pipe:
    """Both directions raise ConnectionError once the other end is gone."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._socket.setblocking(True)

    def send(self, message: Any) -> None:
        """Send the number of parts, then each one's size, and then the pickle and the tensors' memory."""
        body = io.BytesIO()
        buffers: list[pickle.PickleBuffer] = []
        _Pickler(body, protocol=5, buffer_callback=buffers.append).dump(message)
        parts = [body.getbuffer(), *(buffer.raw() for buffer in buffers)]
        self._socket.sendall(struct.pack(f"{len(parts) + 1}Q", len(parts), *map(len, parts)))
        for part in parts:
            self._socket.sendall(part)

    def receive(self) -> Any:
        (count,) = struct.unpack("Q", self._read(8))
        sizes = struct.unpack(f"{count}Q", self._read(8 * count))
        body, *buffers = map(self._read, sizes)
        return pickle.loads(body, buffers=buffers)

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            if not (count := self._socket.recv_into(rest)):
                raise ConnectionError("the other end closed")
            rest = rest[count:]
        return data

    def close(self) -> None:
        self._socket.close()
