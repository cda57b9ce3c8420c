"""Kernels that are built on the user's machine, and so are compared with their torch versions before they serve."""

import inspect
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any, ClassVar

import torch

from ray_omni.kernels.operands import BLOCK_SIZE
from ray_omni.kernels.reference import Kernels

#: The arguments that an operation changes, by name.
_WRITTEN = {
    "rotate_and_store": ("cache",),
    "project_qkv": ("cache",),
    "attend_and_project": ("add_to",),
    "gated_mlp": ("x",),
    "experts": ("add_to",),
    "sample": ("history", "out"),
}
#: The largest error that is allowed, relative to the largest value. Rounding gives less, and one wrong term far more.
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}


class CheckedKernels(Kernels):
    """They keep the torch version's layout of weights and caches, so that each can give way to it alone."""

    operations: ClassVar[tuple[str, ...]]

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self._reference = Kernels(device, dtype)
        self._passed: set[Any] = set()

    def warm_up(self, work: Callable[[], object]) -> None:
        """While `work` runs, each call with new shapes runs both versions. A kernel that differs is replaced."""
        # An attribute of the instance hides the class's method of that name.
        vars(self).update({name: partial(self._compare, name) for name in self.operations})
        try:
            work()
        finally:
            for name in self.operations:
                del vars(self)[name]
                if f"{name} kernel" in self.fallbacks:
                    vars(self)[name] = getattr(self._reference, name)

    def _compare(self, name: str, *args: Any, **kwargs: Any) -> torch.Tensor:
        tuned = getattr(type(self), name)
        plain = getattr(self._reference, name)
        given = inspect.signature(plain).bind(*args, **kwargs).arguments
        if f"{name} kernel" in self.fallbacks:
            return plain(**given)
        shapes = (name, _shapes(tuple(given.values())))
        if shapes in self._passed:
            return tuned(self, **given)
        if "cache" in _WRITTEN.get(name, ()):  # There is no room for a copy of a whole cache.
            given["cache"] = given["cache"][: int(given["slot_mapping"].max()) // BLOCK_SIZE + 1]
        written = [key for key in _WRITTEN.get(name, ()) if given[key] is not None]
        trial = given | {key: given[key].clone() for key in written}
        expected = plain(**given)
        try:
            _assert_close(tuned(self, **trial), expected)
            for key in written:
                _assert_close(trial[key], given[key])
            self._passed.add(shapes)
        except Exception as error:
            self.report_fallback(f"{name} kernel", error)
        return expected


def _shapes(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.shape, value.dtype
    if is_dataclass(value):
        value = tuple(getattr(value, field.name) for field in fields(value))
    return tuple(map(_shapes, value)) if isinstance(value, tuple) else value


def _assert_close(actual: torch.Tensor, expected: torch.Tensor) -> None:
    bound = _TOLERANCES.get(expected.dtype, 0) * float(expected.nan_to_num(0, 0, 0).abs().max())
    torch.testing.assert_close(actual, expected, rtol=0, atol=bound, equal_nan=True)
