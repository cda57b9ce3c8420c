"""transformers as the reference for a chat model."""

from collections.abc import Iterator, Sequence

import torch
from transformers import AutoModelForCausalLM

from ray_omni.loading.checkpoint import Checkpoint
from ray_omni.parts.verification import GREEDY_ANSWER, TEXT_PROMPTS, Choice, ReferenceRun, Verification
from ray_omni.pipeline.protocol.events import Reply
from ray_omni.pipeline.protocol.request import Request
from ray_omni.text.chat.tokenizer import load_chat_tokenizer


class ChatVerification(Verification):
    """It takes text prompts with no penalties, so one pass over a prompt and its answer gives every score."""

    def __init__(self, checkpoint: Checkpoint, suppressed_tokens: list[int]) -> None:
        self._checkpoint = checkpoint
        self._suppressed_tokens = suppressed_tokens

    def requests(self) -> dict[str, Request]:
        return {name: Request(messages, thinker=GREEDY_ANSWER) for name, messages in TEXT_PROMPTS.items()}

    @torch.no_grad()
    def follow(
        self, cases: Sequence[tuple[Request, Reply]], device: torch.device, dtype: torch.dtype
    ) -> Iterator[ReferenceRun]:
        tokenizer = load_chat_tokenizer(self._checkpoint)
        model = self._checkpoint.pretrained_model(AutoModelForCausalLM, dtype=dtype).to(device).eval()
        for request, reply in cases:
            conversation = [{"role": message.role, "content": message.content} for message in request.messages]
            prompt = tokenizer.apply_chat_template(conversation, add_generation_prompt=True)["input_ids"]
            tokens = torch.tensor([prompt + reply.token_ids[:-1]], device=device)
            scores = model(tokens).logits[0, len(prompt) - 1 :].float().cpu()
            scores[:, self._suppressed_tokens] = -torch.inf
            choices = [Choice("thinker", at, token, scores[at]) for at, token in enumerate(reply.token_ids)]
            yield ReferenceRun(choices)
