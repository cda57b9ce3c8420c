"""What the Qwen omni families share: the thinker, and the shape of their graph."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any, ClassVar

import torch
from torch import nn
from transformers import AutoConfig, AutoProcessor

from ray_omni.engines.prompt import MediaItem, Prompt
from ray_omni.engines.torch.decoder import FusedDecoder
from ray_omni.engines.torch.linear import projection
from ray_omni.engines.torch.text_engine import TextModel
from ray_omni.models.chat.format import ChatFormat
from ray_omni.models.chat_family import ChatFamily
from ray_omni.models.qwen.frontend import QwenFrontend
from ray_omni.models.qwen.prompts import MediaRules
from ray_omni.models.replica import Replica
from ray_omni.pipeline.protocol.request import Message, Sampling
from ray_omni.pipeline.settings import Settings


class QwenFamily(ChatFamily):
    #: transformers' classes for the thinker's text model, audio encoder and vision encoder.
    thinker_classes: ClassVar[tuple[Any, Any, Any]]
    talker_defaults: ClassVar[Sampling]

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.config = self.checkpoint.pretrained(AutoConfig, attn_implementation="sdpa")
        self.speaks: bool = self.config.enable_audio_output

    @cached_property
    def processor(self) -> Any:
        return self.checkpoint.pretrained(AutoProcessor)

    @cached_property
    def chat(self) -> ChatFormat:
        return ChatFormat(
            self.processor.tokenizer, self.processor.chat_template, self.max_positions() - 1, typed_parts=True
        )

    def frontend(self) -> QwenFrontend:
        return QwenFrontend(self)

    @abstractmethod
    def media_rules(self) -> MediaRules: ...

    @abstractmethod
    def voices(self) -> Sequence[str]: ...

    @abstractmethod
    def frame_samples(self) -> int: ...

    @abstractmethod
    def mark_captured(self, prompt: Prompt) -> int:
        """Mark the hidden states that the talker will read, and return the length of its own prompt."""

    def reading_messages(self, text: str) -> list[Message]:
        """A conversation to which `text` is the natural answer. The talker reads the question too."""
        return [Message("user", f"Read this aloud, word for word:\n{text}")]

    def max_positions(self) -> int:
        return self.config.thinker_config.text_config.max_position_embeddings

    def text_model(self, replica: Replica) -> TextModel:
        config, load = self.config.thinker_config, self.checkpoint.load
        text_class, audio_class, vision_class = self.thinker_classes
        sizes, where = config.text_config, (replica.device, replica.dtype)
        text = replica.load(self.checkpoint, lambda: text_class(sizes), "thinker.model.")
        linear = partial(nn.Linear, sizes.hidden_size, sizes.vocab_size, bias=False)
        head = replica.load(self.checkpoint, linear, "thinker.lm_head.")
        audio_encoder = load(lambda: audio_class(config.audio_config), "thinker.audio_tower.", *where)
        vision_encoder = load(lambda: vision_class(config.vision_config), "thinker.visual.", *where)

        def encode(item: MediaItem) -> torch.Tensor:
            values = item.features(replica.device).to(replica.dtype)
            if item.kind == "audio":
                frames = torch.tensor([values.shape[1]], device=replica.device)
                return audio_encoder(values, feature_lens=frames).last_hidden_state[None]
            seen = vision_encoder(values, grid_thw=torch.tensor([item.grid], device=replica.device))
            return torch.stack([seen.pooler_output, *seen.get("deepstack_features", ())])

        quantization = self.thinker.quantization
        decoder = FusedDecoder(replica.kernels, text, mrope=True, quantization=quantization)
        logits = projection(replica.kernels, head, quantization=quantization)
        return TextModel(decoder, self.max_positions(), text.embed_tokens.weight, logits, encode)
