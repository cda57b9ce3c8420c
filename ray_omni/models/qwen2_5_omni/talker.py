"""Qwen2.5-Omni's talker. Each of its inputs is the thinker's last hidden state plus the token's embedding."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers.models.qwen2_5_omni.modeling_qwen2_5_omni import Qwen2_5OmniTalkerForConditionalGeneration

from ray_omni.engines.prompt import Prompt
from ray_omni.engines.torch.decoder import Decoder, FusedDecoder
from ray_omni.engines.torch.linear import masked_head, projection
from ray_omni.engines.torch.transfer import upload
from ray_omni.loading.checkpoint import Checkpoint
from ray_omni.parts.replica import Replica
from ray_omni.pipeline.protocol.request import Sampling
from ray_omni.stages.talker import TalkerParams


class Qwen25Talker:
    def __init__(
        self,
        checkpoint: Checkpoint,
        config: Any,
        text_embeddings: torch.Tensor,
        speakers: dict[str, dict[str, Any]],
        frame_seconds: float,
        replica: Replica,
    ) -> None:
        own = config.talker_config
        thinker = config.thinker_config
        kernels = replica.kernels
        model = replica.load(checkpoint, lambda: Qwen2_5OmniTalkerForConditionalGeneration(own), "talker.")
        self.decoder: Decoder = FusedDecoder(kernels, model.model, mrope=True)
        self.context = own.max_position_embeddings
        self.frame_seconds = frame_seconds
        self.opening_frame = [own.tts_codec_start_token_id]
        self.end_token = own.tts_text_end_token_id
        self.pad_token = own.tts_text_pad_token_id
        self.stop_codes = [own.tts_codec_pad_token_id, own.tts_codec_end_token_id]
        self.prompt_codes = [own.tts_codec_mask_token_id, own.tts_codec_pad_token_id, own.tts_codec_start_token_id]
        self._kernels = kernels
        self._text_embeddings = text_embeddings
        self._codes = model.model.embed_tokens.weight
        self._pad_code = own.tts_codec_pad_token_id
        self._voice_tokens = {name: int(speaker["bos_token"]) for name, speaker in speakers.items()}
        self._media_tokens = torch.tensor(
            [thinker.audio_token_id, thinker.image_token_id, thinker.video_token_id], device=replica.device
        )
        self._narrow = projection(kernels, model.thinker_to_talker_proj)
        # The DiT has no embedding for the ids past its own.
        allowed = torch.arange(own.vocab_size) <= config.token2wav_config.dit_config.num_embeds
        allowed[self.stop_codes] = True
        self.head = masked_head(kernels, model.codec_head, allowed)

    def prompt_layout(self, prompt: Prompt) -> tuple[list[int], torch.Tensor | None]:
        return prompt.captured_positions, prompt.positions

    def prompt_inputs(self, params: TalkerParams, hidden_states: torch.Tensor | None) -> torch.Tensor:
        tokens = upload([*params.prompt.token_ids, self._voice_tokens[params.voice]], self._kernels.device)
        # A position of media has only its hidden state.
        is_media = torch.isin(tokens, self._media_tokens)
        x = self._kernels.embed(self._text_embeddings, tokens).masked_fill(is_media[:, None], 0)
        assert hidden_states is not None
        x[:-1] += hidden_states
        x[-1] += self._codes[self._pad_code]
        return self._kernels.linear(x, self._narrow)

    def speech_inputs(
        self, frames: torch.Tensor, tokens: torch.Tensor, hidden_states: torch.Tensor | None
    ) -> torch.Tensor:
        text = self._kernels.embed(self._text_embeddings, tokens)
        x = self._kernels.embed(self._codes, frames[:, 0]) + (text if hidden_states is None else hidden_states + text)
        return self._kernels.linear(x, self._narrow)

    def complete_frames(
        self, hidden: torch.Tensor, first: torch.Tensor, samplings: Sequence[Sampling], positions: Sequence[int]
    ) -> torch.Tensor:
        return first[:, None]
