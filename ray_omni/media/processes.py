"""Runs decoders in processes of their own, where they take neither the ingress's interpreter lock nor its life."""

import asyncio
import os
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from loky import BrokenProcessPool, ProcessPoolExecutor

from ray_omni.common.errors import BadRequest, OmniError

T = TypeVar("T")

#: Each has one process, so that ending it harms one request. They are started as they are first needed.
_idle: list[ProcessPoolExecutor] = []


async def run_in_process(function: Callable[[], T]) -> T:
    process = _idle.pop() if _idle else ProcessPoolExecutor(1, initializer=_begin, initargs=(os.getpid(),))
    try:
        result = await asyncio.wrap_future(process.submit(function))
    except BadRequest:
        _idle.append(process)
        raise
    except BaseException as error:
        process.shutdown(wait=False, kill_workers=True)
        if isinstance(error, BrokenProcessPool):
            raise OmniError("The process that decodes media ended unexpectedly.") from error
        raise
    _idle.append(process)
    return result


def _begin(parent: int) -> None:
    def end_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(0)

    os.nice(5)  # Live audio comes first.
    threading.Thread(target=end_with_parent, daemon=True).start()
