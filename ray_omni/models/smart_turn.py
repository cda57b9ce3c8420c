"""Smart Turn: tells from a speaker's last seconds whether they have finished."""

import asyncio
import logging
from pathlib import Path
from typing import Any

import numpy as np

from ray_omni.models.checkpoint import Checkpoint
from ray_omni.models.planning import at_rate
from ray_omni.models.silero import small_session
from ray_omni.pipeline.protocol.request import Audio

logger = logging.getLogger("ray_omni")

HEARS_S = 8
_RATE = 16_000
_HUB_FILE = "smart-turn-v3.2-cpu.onnx"


class SmartTurn:
    def __init__(self, path: Path) -> None:
        from transformers import WhisperFeatureExtractor

        self._features = WhisperFeatureExtractor(chunk_length=HEARS_S)
        self._session = small_session(str(path))
        self.finished(Audio(np.zeros(_RATE), _RATE))  # Another model's file fails here, and not in a session.

    def finished(self, turn: Audio) -> float:
        """The chance that the turn, which ends in a short pause, is over."""
        samples = at_rate(turn, _RATE).numpy()[-HEARS_S * _RATE :]
        samples = np.pad(samples, (HEARS_S * _RATE - len(samples), 0))
        features = self._features(samples, sampling_rate=_RATE, do_normalize=True, return_tensors="np")
        return self._session.run(None, {"input_features": features.input_features})[0].item()


class TurnModel:
    """Smart Turn from a hub id or an .onnx file, if it can be had. Nothing but `semantic_vad` waits for it."""

    def __init__(self, source: str | None, revision: str | None = None) -> None:
        self._source, self._revision = source, revision
        self._loading: asyncio.Future[SmartTurn | None] | None = None
        self._state = "Smart Turn is not loaded yet."

    def load(self) -> "asyncio.Future[SmartTurn | None]":
        self._loading = self._loading or asyncio.ensure_future(asyncio.to_thread(self._load))
        return asyncio.shield(self._loading)

    def status(self) -> dict[str, Any]:
        return {"turn_detection": {"model": self._source, "semantic_vad": self._state}}

    def _load(self) -> SmartTurn | None:
        stand_in = "A silence timer stands in for Smart Turn"
        if self._source is None:
            self._state = f"{stand_in}, since turn_model is null."
            return None
        try:
            is_file = self._source.endswith(".onnx")
            path = Path(self._source) if is_file else Checkpoint(self._source, self._revision).path(_HUB_FILE)
            model = SmartTurn(path.expanduser())
        except Exception as error:
            self._state = f"{stand_in}, which could not be loaded. Set turn_model to its .onnx file."
            logger.warning("semantic_vad: %s (%s)", self._state, str(error).removeprefix("model: "))
            return None
        self._state = "Smart Turn ends turns."
        return model
