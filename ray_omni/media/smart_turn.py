"""Smart Turn: tells from a speaker's last seconds whether they have finished."""

import asyncio
import logging
import time
from pathlib import Path
from typing import Any

import numpy as np

from ray_omni.loading.checkpoint import Checkpoint
from ray_omni.loading.onnx import small_session
from ray_omni.media.items import Audio
from ray_omni.media.resample import at_rate

logger = logging.getLogger("ray_omni")

HEARS_S = 8
_RATE = 16_000
_HUB_FILE = "smart-turn-v3.2-cpu.onnx"
#: How long after loading began a session still waits for it, since a hub may never answer.
_PATIENCE_S = 15
_STAND_IN = "A silence timer stands in for Smart Turn"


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
        self._source = source
        self._revision = revision
        self._loading: asyncio.Future[SmartTurn | None] | None = None
        self._deadline = 0.0
        self._state = f"{_STAND_IN} until it is loaded." if source else f"{_STAND_IN}, since turn_model is null."

    def load(self) -> "asyncio.Future[SmartTurn | None]":
        """Start loading the model in the background. Later calls do nothing."""
        if self._loading is None:
            self._loading = asyncio.ensure_future(asyncio.to_thread(self._load))
            self._deadline = time.monotonic() + _PATIENCE_S
        return self._loading

    async def get(self) -> SmartTurn | None:
        """The model, or None if it is not loaded in time or cannot be."""
        loading = self.load()
        if not loading.done():
            await asyncio.wait([loading], timeout=max(0, self._deadline - time.monotonic()))
        return loading.result() if loading.done() else None

    def status(self) -> dict[str, Any]:
        is_loaded = bool(self._loading and self._loading.done() and self._loading.result())
        return {"turn_detection": {"model": self._source, "is_loaded": is_loaded, "semantic_vad": self._state}}

    def _load(self) -> SmartTurn | None:
        if not self._source:
            return None
        try:
            is_file = self._source.endswith(".onnx")
            path = Path(self._source) if is_file else Checkpoint(self._source, self._revision).path(_HUB_FILE)
            model = SmartTurn(path.expanduser())
        except Exception as error:
            self._state = f"{_STAND_IN}, which could not be loaded. Set turn_model to its .onnx file."
            logger.warning("semantic_vad: %s (%s)", self._state, str(error).removeprefix("model: "))
            return None
        self._state = "Smart Turn ends turns."
        return model
