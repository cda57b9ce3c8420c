"""A replica's background duties."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

logger = logging.getLogger("ray_omni")


async def repeat(period_s: float, duty: Callable[[], Awaitable[None]]) -> None:
    """A duty that fails is logged, once for each run of failures, and tried again: nothing awaits this task."""
    failing = False
    while True:
        await asyncio.sleep(period_s)
        try:
            await duty()
            failing = False
        except Exception:
            if not failing:
                logger.exception("%s failed, and will be tried again.", duty.__qualname__)
            failing = True
