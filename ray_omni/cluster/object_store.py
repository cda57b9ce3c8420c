"""The connector between Ray actors: msgpack for small tensors, the object store for large ones."""

import os
import warnings
from typing import Any

import ray
import torch
from torch.utils._pytree import tree_map_only

from ray_omni.pipeline.connector import InlineConnector

# torch warns that it cannot keep such an array safe. `ReadOnly` does.
warnings.filterwarnings("ignore", "The given NumPy array is not writable", module=__name__)
# Ray warns that a get blocks the event loop, even on the threads that `Channel` fetches on.
os.environ.setdefault("RAY_WARN_BLOCKING_GET_INSIDE_ASYNC", "0")


class ObjectStoreConnector(InlineConnector):
    #: A put and a get take milliseconds. The features and the hidden states of a spoken turn are smaller than this.
    inline_bytes = 1_000_000

    def store(self, data: torch.Tensor) -> ray.ObjectRef:
        # Ray reads NumPy arrays without a copy, and torch tensors with two.
        return ray.put(data.numpy())

    def fetch(self, reference: ray.ObjectRef, dtype: torch.dtype, shape: list[int]) -> torch.Tensor:
        return ReadOnly(torch.from_numpy(ray.get(reference)).view(dtype).view(shape))


class ReadOnly(torch.Tensor):
    """A tensor in the object store's memory. It and its views refuse writes; any other result is a plain tensor."""

    shared: torch.Tensor

    @staticmethod
    def __new__(cls, shared: torch.Tensor) -> "ReadOnly":
        # A view must be the same kind of tensor as its base, whichever mode it is taken in.
        with torch.inference_mode(False):
            layout = (shared.shape, shared.stride(), shared.storage_offset())
            wrapper = torch.Tensor._make_wrapper_subclass(cls, *layout, dtype=shared.dtype)
        wrapper.shared = shared
        return wrapper

    def tolist(self) -> Any:
        return self.shared.tolist()

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        storages = set()

        def refuse(tensor: ReadOnly) -> None:
            raise RuntimeError(f"{op} would write to the object store. Clone the tensor first.")

        def unwrap(tensor: ReadOnly) -> torch.Tensor:
            storages.add(tensor.shared.untyped_storage().data_ptr())
            return tensor.shared

        def wrap_view(tensor: torch.Tensor) -> torch.Tensor:
            return ReadOnly(tensor) if tensor.untyped_storage().data_ptr() in storages else tensor

        for index, parameter in enumerate(op._schema.arguments):
            if parameter.alias_info and parameter.alias_info.is_write:
                tree_map_only(cls, refuse, args[index] if index < len(args) else kwargs.get(parameter.name))
        args, kwargs = tree_map_only(cls, unwrap, (args, kwargs))
        return tree_map_only(torch.Tensor, wrap_view, op(*args, **kwargs))
