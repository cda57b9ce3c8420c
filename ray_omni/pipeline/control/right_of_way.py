"""Holds back bulk work in every stage while a call waits for its answer.

A stage puts its own calls first by itself. But stages on a CPU share cores, so a file in one stage slows a call in
another, and only the ingress sees both.
"""

import asyncio
from collections.abc import Collection

from ray_omni.pipeline.control.admitted import Admitted

_PERIOD_S = 0.15
#: Each notice outlasts the next period, and the gap between two requests of one turn.
_NOTICE_S = 0.4
#: A call with this much speech left to play can share the cores.
_ENOUGH_SOUND_S = 2.0


class RightOfWay:
    def __init__(self, requests: Collection[Admitted]) -> None:
        """`requests` is a live view of those in the ingress."""
        self._requests = requests
        self._task: asyncio.Task[None] | None = None

    def claim(self) -> None:
        """Call it when a call's request has arrived."""
        if not self._task or self._task.done():
            self._task = asyncio.create_task(self._hold_back_bulk())

    async def _hold_back_bulk(self) -> None:
        while calls := [request for request in self._requests if request.priority == "call"]:
            if any(call.journal.seconds_left_to_play < _ENOUGH_SOUND_S for call in calls):
                for request in self._requests:
                    if request.priority == "bulk" and request.attempt:
                        request.attempt.make_way(_NOTICE_S)
            await asyncio.sleep(_PERIOD_S)
