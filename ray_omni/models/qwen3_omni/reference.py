"""transformers as the reference for Qwen3-Omni."""

from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import numpy as np
import torch

from ray_omni.loading.checkpoint import Checkpoint
from ray_omni.models.shared.qwen_omni.reference import Frames, QwenReference, forcing
from ray_omni.parts.verification import Choice
from ray_omni.pipeline.protocol.request import Request


class Qwen3Reference(QwenReference):
    model_class = "Qwen3OmniMoeForConditionalGeneration"
    default_voice = "Ethan"
    idle_steps = 1

    def __init__(self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(checkpoint, device, dtype)
        if self.model.has_talker:
            # The talker's positions need this for a prompt with both sound and pictures.
            self.model.talker.config.audio_config = self.model.config.thinker_config.audio_config

    @torch.no_grad()
    def waveform(self, request: Request, codes: Frames) -> np.ndarray:
        return self.model.code2wav(torch.tensor(codes, device=self._device).T[None]).flatten().float().cpu().numpy()

    def _vocoder_call(self) -> tuple[object, str]:
        return self.model.code2wav, "chunked_decode"

    def _forcing_frames(self, frames: Frames, log: list[Choice]) -> AbstractContextManager[object]:
        """While this is entered, each call of the code predictor is forced along the later codes of the next frame."""
        predictor = self.model.talker.code_predictor
        numbered = enumerate(frames)
        generate = predictor.generate

        def forced(**kwargs: Any) -> Any:
            position, frame = next(numbered, (0, list[int]()))
            return generate(**kwargs, logits_processor=forcing(frame[1:], "predictor", log, position))

        return mock.patch.object(predictor, "generate", forced)
