"""The frontend and the thinker, which differ little between the Qwen omni families."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import nn
from transformers import AutoConfig, AutoProcessor

from ray_omni.engines.torch.decoder import FusedDecoder
from ray_omni.engines.torch.linear import projection
from ray_omni.engines.torch.text_engine import TextModel
from ray_omni.models.chat import ChatFormat
from ray_omni.models.checkpoint import Checkpoint
from ray_omni.models.family import Family, Replica
from ray_omni.models.qwen.prompts import MediaRules, PromptWriter
from ray_omni.pipeline.control.service import ModelInfo
from ray_omni.pipeline.protocol.messages import MediaItem, Prompt
from ray_omni.pipeline.protocol.request import Message

if TYPE_CHECKING:
    from ray_omni.pipeline.settings import Settings

SAMPLE_RATE = 24_000


class QwenFamily(Family):
    #: transformers' classes for the thinker's text model, audio encoder and vision encoder.
    thinker_classes: ClassVar[tuple[Any, Any, Any]]

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        super().__init__(checkpoint, settings)
        self.config = AutoConfig.from_pretrained(checkpoint.name, attn_implementation="sdpa")
        processor = AutoProcessor.from_pretrained(checkpoint.name)
        self.chat = ChatFormat(processor.tokenizer, processor.chat_template, typed_parts=True)
        self._writer = PromptWriter(processor, self.chat, self.config.thinker_config, self.media_rules())
        self.defaults = {"thinker": self.thinker_defaults()}
        self.info = ModelInfo(
            settings.model,
            tuple(self.voices()) if "talker" in self.stages else (),
            SAMPLE_RATE,
            frozenset({"audio", "image", "video"}),
            self.config.thinker_config.text_config.max_position_embeddings - 1,
        )

    @classmethod
    def stages_of(cls, checkpoint: Checkpoint) -> tuple[str, ...]:
        speaks = checkpoint.json("config.json").get("enable_audio_output", True)
        return ("thinker", "talker", "vocoder") if speaks else ("thinker",)

    @abstractmethod
    def media_rules(self) -> MediaRules: ...

    @abstractmethod
    def voices(self) -> Sequence[str]: ...

    @abstractmethod
    def plan_handoff(self, prompt: Prompt) -> None:
        """Fill in what the talker will want of this prompt."""

    def prompt(self, messages: Sequence[Message], speak: bool) -> Prompt:
        prompt = self._writer.write(messages)
        if speak:
            self.plan_handoff(prompt)
        return prompt

    def reading_messages(self, text: str) -> list[Message]:
        return [Message("user", f"Read this aloud, word for word:\n{text}")]

    def text_model(self, replica: Replica) -> TextModel:
        config, load = self.config.thinker_config, self.checkpoint.load
        text_class, audio_class, vision_class = self.thinker_classes
        words, where = config.text_config, (replica.device, replica.dtype)
        text = replica.load(self.checkpoint, lambda: text_class(words), "thinker.model.")
        linear = partial(nn.Linear, words.hidden_size, words.vocab_size, bias=False)
        head = replica.load(self.checkpoint, linear, "thinker.lm_head.")
        ears = load(lambda: audio_class(config.audio_config), "thinker.audio_tower.", *where)
        eyes = load(lambda: vision_class(config.vision_config), "thinker.visual.", *where)

        def encode(item: MediaItem) -> torch.Tensor:
            values = item.values.to(*where, copy=True)
            if item.kind == "audio":
                frames = torch.tensor([values.shape[1]], device=replica.device)
                return ears(values, feature_lens=frames).last_hidden_state[None]
            seen = eyes(values, grid_thw=torch.tensor([item.grid], device=replica.device))
            return torch.stack([seen.pooler_output, *seen.get("deepstack_features", ())])

        quantization = self.settings.stages.thinker.quantization
        decoder = FusedDecoder(replica.kernels, text, mrope=True, quantization=quantization)
        logits = projection(replica.kernels, head, quantization=quantization)
        return TextModel(decoder, words.max_position_embeddings, text.embed_tokens.weight, logits, encode)


def word_table(checkpoint: Checkpoint, config: Any, replica: Replica) -> torch.Tensor:
    """The talker's copy of the thinker's embeddings, so that a token id can stand for its row."""
    words = config.thinker_config.text_config
    table = partial(nn.Embedding, words.vocab_size, words.hidden_size)
    return replica.load(checkpoint, table, "thinker.model.embed_tokens.").weight
