"""transformers, with its own processor, as the reference for SmolVLM."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import PIL.Image
import torch
from transformers import AutoModelForImageTextToText

from ray_omni.loading.checkpoint import Checkpoint
from ray_omni.media.items import Image
from ray_omni.models.smolvlm.pictures import processor_options
from ray_omni.parts.verification import GREEDY_ANSWER, TEXT_PROMPTS, Choice, ReferenceRun, Verification
from ray_omni.pipeline.protocol.events import Reply
from ray_omni.pipeline.protocol.request import Message, Request


class PictureVerification(Verification):
    def __init__(self, processor: Any, checkpoint: Checkpoint, most_tiles: int | None, sees: bool) -> None:
        self._processor = processor
        self._checkpoint = checkpoint
        self._options = processor_options(processor.image_processor, most_tiles)
        self._sees = sees

    def requests(self) -> dict[str, Request]:
        prompts = dict(TEXT_PROMPTS)
        if self._sees:
            pixels = np.full((240, 320, 3), 255, np.uint8)
            pixels[60:180, 100:220] = (200, 0, 0)
            prompts["image"] = [Message("user", [Image(pixels), "What is in this picture?"])]
        return {name: Request(messages, thinker=GREEDY_ANSWER) for name, messages in prompts.items()}

    @torch.no_grad()
    def follow(
        self, cases: Sequence[tuple[Request, Reply]], device: torch.device, dtype: torch.dtype
    ) -> Iterator[ReferenceRun]:
        model = self._checkpoint.pretrained_model(AutoModelForImageTextToText, dtype=dtype).to(device).eval()
        for request, reply in cases:
            inputs = self._inputs(request.messages).to(device)
            prompt = inputs["input_ids"][0].tolist()
            tokens = torch.tensor([prompt + reply.token_ids[:-1]], device=device)
            scores = model(tokens, pixel_values=inputs.get("pixel_values")).logits[0, len(prompt) - 1 :].float().cpu()
            yield ReferenceRun([Choice("thinker", at, token, scores[at]) for at, token in enumerate(reply.token_ids)])

    def _inputs(self, messages: Sequence[Message]) -> Any:
        conversation = []
        for message in messages:
            parts = [
                {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in message.parts
            ]
            conversation.append({"role": message.role, "content": parts})
        text = self._processor.apply_chat_template(conversation, add_generation_prompt=True)
        pictures = [
            PIL.Image.fromarray(part.pixels) for own in messages for part in own.parts if isinstance(part, Image)
        ]
        return self._processor(text=text, images=pictures or None, return_tensors="pt", images_kwargs=self._options)
