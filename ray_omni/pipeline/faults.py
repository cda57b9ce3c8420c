"""Keeping one request's fault its own."""

import logging
import traceback
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from ray_omni.common.errors import OmniError, OutOfMemory

logger = logging.getLogger("ray_omni")
T = TypeVar("T")


def isolate(batch: Sequence[T], run: Callable[[Sequence[T]], object], fail: Callable[[T, Exception], None]) -> None:
    """Run a batch, and if it raises, each member alone. `run` must change nothing until it cannot fail."""
    if not batch:
        return
    try:
        run(batch)
        return
    except Exception as error:
        if len(batch) == 1:
            fail(batch[0], error)
            return
    # Outside the handler, so that the failed batch's tensors are freed first.
    for member in batch:
        isolate([member], run, fail)


def public_error(error: BaseException, where: str, request_id: str) -> OmniError:
    """The error as a client may see it."""
    if isinstance(error, OmniError):
        return error
    # The frames but not the message, which may quote the prompt.
    frames = "".join(traceback.format_tb(error.__traceback__))
    logger.error("request %s: %s in the %s\n%s", request_id, type(error).__name__, where, frames)
    logger.debug("request %s: %s", request_id, error)
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return OutOfMemory(f"The {where} ran out of memory for this request.")
    return OmniError(f"The {where} failed on this request.")
