import numpy as np
import torch

from ray_omni.models.checkpoint import Checkpoint
from ray_omni.models.reference import Choice
from ray_omni.pipeline.protocol.events import Reply
from ray_omni.pipeline.protocol.request import Request


class ChatReference:
    """The thinker alone, for text prompts with no penalties."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, suppressed: list[int]) -> None:
        from transformers import AutoModelForCausalLM

        from ray_omni.models.chat.tokenizer import load_chat_tokenizer

        self._suppressed = suppressed
        self._tokenizer = load_chat_tokenizer(checkpoint)
        self._model = checkpoint.pretrained_model(AutoModelForCausalLM, dtype=dtype).to(device).eval()

    @torch.no_grad()
    def follow(self, request: Request, reply: Reply) -> list[Choice]:
        conversation = [{"role": message.role, "content": message.content} for message in request.messages]
        prompt = self._tokenizer.apply_chat_template(conversation, add_generation_prompt=True)["input_ids"]
        tokens = torch.tensor([prompt + reply.token_ids[:-1]], device=self._model.device)
        scores = self._model(tokens).logits[0, len(prompt) - 1 :].float().cpu()
        scores[:, self._suppressed] = -torch.inf
        return [Choice("thinker", position, token, scores[position]) for position, token in enumerate(reply.token_ids)]

    def waveform(self, request: Request, codes: list[list[int]]) -> np.ndarray:
        raise NotImplementedError("Piper has no codes.")
