"""Scores together the frames that calls have sent at the same moment."""

import asyncio

from ray_omni.media.silero import VoiceDetector, score_together


class VoiceBatch:
    def __init__(self) -> None:
        self._waiting: dict[VoiceDetector, asyncio.Future[list[float]]] = {}

    def score(self, detector: VoiceDetector) -> asyncio.Future[list[float]]:
        """The scores of the detector's complete frames. They come once every call that is ready has had its turn."""
        loop = asyncio.get_running_loop()
        if not self._waiting:
            loop.call_soon(self._run)
        self._waiting[detector] = loop.create_future()
        return self._waiting[detector]

    def _run(self) -> None:
        batch = {detector: result for detector, result in self._waiting.items() if not result.cancelled()}
        self._waiting = {}
        for result, scores in zip(batch.values(), score_together(list(batch)), strict=True):
            result.set_result(scores)
