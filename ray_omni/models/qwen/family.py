"""What the Qwen omni families share: the thinker, and the shape of their graph."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field
from torch import nn
from transformers import AutoConfig, AutoProcessor

from ray_omni.engines.footprint import Footprint
from ray_omni.engines.prompt import SLICE_FRAMES, SLICE_PATCHES, MediaItem, Prompt
from ray_omni.engines.settings import ThinkerSettings
from ray_omni.engines.torch.decoder import FusedDecoder
from ray_omni.engines.torch.linear import projection
from ray_omni.engines.torch.text_engine import TextModel
from ray_omni.models.chat.format import ChatFormat
from ray_omni.models.chat_family import ChatFamily
from ray_omni.models.checkpoint import without_weights
from ray_omni.models.quantised import Scheme
from ray_omni.models.qwen.frontend import QwenFrontend
from ray_omni.models.qwen.prompts import MediaRules
from ray_omni.models.replica import Replica
from ray_omni.models.sizing import decoder_footprint, layer_bytes, parameters
from ray_omni.pipeline.protocol.request import Message, Sampling
from ray_omni.pipeline.settings import Settings


class QwenThinkerSettings(ThinkerSettings):
    #: Larger ones are scaled down.
    max_image_tokens: Annotated[int, Field(ge=16)] = 4096
    max_video_tokens: Annotated[int, Field(ge=64)] = 8192


class QwenFamily(ChatFamily):
    thinker_settings = QwenThinkerSettings
    thinker: QwenThinkerSettings
    #: In the checkpoint.
    vocoder_prefix: ClassVar[str]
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

    def speaking_messages(self, messages: Sequence[Message]) -> Sequence[Message]:
        """A conversation as the model needs it if its answer is to be spoken."""
        return messages

    def reading_messages(self, text: str) -> list[Message]:
        """A conversation to which `text` is the natural answer. The talker reads the question too."""
        return [Message("user", f"Read this aloud, word for word:\n{text}")]

    def max_positions(self) -> int:
        return self.config.thinker_config.text_config.max_position_embeddings

    def check_files(self) -> None:
        super().check_files()
        if self.scheme and self.speaks:
            for prefix in "thinker.model.embed_tokens.", "talker.", self.vocoder_prefix:
                self.checkpoint.check_readable(prefix)

    def check_torch_can_read(self) -> None:
        self.checkpoint.check_readable("thinker.")

    def thinker_footprint(self, replica: Replica, scheme: Scheme | None) -> Footprint:
        config, (text, head, *encoders) = self.config.thinker_config, self._thinker_modules()
        size = replica.dtype.itemsize
        layers = scheme.weight_bytes(without_weights(text), replica.dtype) if scheme else parameters(text) * size
        # vLLM splits some of the encoders too, which is not counted on.
        weights = (layers + parameters(head) * size) // replica.shards + parameters(*encoders) * size
        own = decoder_footprint(config.text_config, replica, weights, self._media_tokens, self.speaks)
        return replace(own, encoding=self._encoding_bytes(replica.dtype))

    def talker_footprint(self, talker: Callable[[], nn.Module], config: Any, replica: Replica) -> Footprint:
        text = self.config.thinker_config.text_config
        weights = (parameters(talker) + text.vocab_size * text.hidden_size) * replica.dtype.itemsize
        own = decoder_footprint(config, replica, weights, self._media_tokens)
        # A whole prompt is projected at once, from the thinker's width.
        prompt = 4 * self.max_positions() * text.hidden_size * replica.dtype.itemsize
        return replace(own, encoding=prompt)

    def text_model(self, replica: Replica) -> TextModel:
        (build_text, build_head, build_audio, build_vision), load = self._thinker_modules(), self.checkpoint.load
        text = replica.load(self.checkpoint, build_text, "thinker.model.")
        head = replica.load(self.checkpoint, build_head, "thinker.lm_head.")
        audio_encoder = load(build_audio, "thinker.audio_tower.", replica.device, replica.dtype)
        vision_encoder = load(build_vision, "thinker.visual.", replica.device, replica.dtype)

        def encode_slice(item: MediaItem) -> torch.Tensor:
            values = item.features(replica.device).to(replica.dtype)
            if item.kind == "audio":
                frames = torch.tensor([values.shape[1]], device=replica.device)
                return audio_encoder(values, feature_lens=frames).last_hidden_state[None]
            seen = vision_encoder(values, grid_thw=torch.tensor([item.grid], device=replica.device))
            return torch.stack([seen.pooler_output, *seen.get("deepstack_features", ())])

        def encode(item: MediaItem) -> torch.Tensor:
            return torch.cat(list(map(encode_slice, item.slices())), 1)

        quantization = self.thinker.quantization
        decoder = FusedDecoder(replica.kernels, text, mrope=True, quantization=quantization)
        logits = projection(replica.kernels, head, quantization=quantization)
        return TextModel(decoder, self.max_positions(), text.embed_tokens.weight, logits, encode)

    @property
    def _media_tokens(self) -> int:
        return max(self.thinker.max_image_tokens, self.thinker.max_video_tokens)

    def _thinker_modules(self) -> list[Callable[[], Any]]:
        """The builders of its text model, its head, its audio encoder and its vision encoder."""
        config, (text, audio, vision) = self.config.thinker_config, self.thinker_classes
        head = partial(nn.Linear, config.text_config.hidden_size, config.text_config.vocab_size, bias=False)
        encoders = partial(audio, config.audio_config), partial(vision, config.vision_config)
        return [partial(text, config.text_config), head, *encoders]

    def _encoding_bytes(self, dtype: torch.dtype) -> int:
        config = self.config.thinker_config
        audio, vision = config.audio_config, config.vision_config
        patches = max(self.thinker.max_image_tokens * vision.spatial_merge_size**2, SLICE_PATCHES)
        seeing = layer_bytes(patches, vision.hidden_size, vision.intermediate_size, dtype)
        # Qwen3's first convolution has these channels for half of the bins in half of the frames.
        convolving = SLICE_FRAMES * audio.num_mel_bins * getattr(audio, "downsample_hidden_size", 0) * dtype.itemsize
        hearing = convolving + layer_bytes(SLICE_FRAMES, audio.d_model, audio.encoder_ffn_dim, dtype)
        # vLLM keeps embeddings until they would fill the context.
        planes = 1 + len(getattr(vision, "deepstack_visual_indexes", ()))
        return max(seeing, hearing) + self.max_positions() * planes * config.text_config.hidden_size * dtype.itemsize
