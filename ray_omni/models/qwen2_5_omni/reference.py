"""transformers as the reference for Qwen2.5-Omni."""

from collections.abc import Sequence
from typing import Any
from unittest import mock

import numpy as np
import torch

from ray_omni.loading.checkpoint import Checkpoint
from ray_omni.models.qwen2_5_omni.system_prompt import with_trained_prompt
from ray_omni.models.shared.qwen_omni.reference import Frames, QwenReference
from ray_omni.pipeline.protocol.request import Message, Request
from ray_omni.stages.noise import noise_by_position


class Qwen25Reference(QwenReference):
    model_class = "Qwen2_5OmniForConditionalGeneration"
    default_voice = "Chelsie"
    idle_steps = 0

    def __init__(self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(checkpoint, device, dtype)
        if self.model.has_talker:
            self.model.talker.register_forward_pre_hook(_keep_mask, with_kwargs=True)
            self.model.token2wav.float()  # As generate() does.

    def inputs(self, messages: Sequence[Message]) -> dict[str, Any]:
        # The talker rejects these arguments without their prefix.
        return {
            f"thinker_{name}" if name.startswith("pixel_values") else name: value
            for name, value in super().inputs(messages).items()
        }

    @torch.no_grad()
    def waveform(self, request: Request, codes: Frames) -> np.ndarray:
        """From the noise that the request's vocoder seed gives."""
        dit = self.model.config.token2wav_config.dit_config
        speaker = request.voice or self.default_voice
        noise = noise_by_position(request.vocoder.seed, 0, dit.repeats * len(codes), dit.mel_dim)
        voice = [self.model.speaker_map[speaker][name].to(self._device).float() for name in ("cond", "ref_mel")]
        with mock.patch.object(torch, "randn", return_value=noise[None].to(self._device)):
            return self.model.token2wav(torch.tensor(codes, device=self._device).T, *voice).flatten().cpu().numpy()

    def _messages(self, request: Request) -> Sequence[Message]:
        return with_trained_prompt(request.messages) if request.speak else request.messages

    def _vocoder_call(self) -> tuple[object, str]:
        return self.model.token2wav, "forward"


def _keep_mask(talker: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """generate() drops a mask of all ones, and the talker then skips its opening codes and its positions."""
    if kwargs.get("attention_mask") is None:
        x = kwargs["input_ids"] if kwargs.get("inputs_embeds") is None else kwargs["inputs_embeds"]
        past = kwargs["cache"].get_seq_length() if kwargs.get("cache") is not None else 0
        kwargs["attention_mask"] = torch.ones(1, past + x.shape[1], dtype=torch.long, device=x.device)
    return args, kwargs
