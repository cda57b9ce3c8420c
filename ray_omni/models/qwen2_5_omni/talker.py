"""Qwen2.5-Omni's talker. Each row that it reads is the thinker's last hidden state plus the token's embedding."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from transformers.models.qwen2_5_omni.modeling_qwen2_5_omni import Qwen2_5OmniTalkerForConditionalGeneration

from ray_omni.engines.torch.decoder import Decoder, FusedDecoder
from ray_omni.engines.torch.linear import projection
from ray_omni.models.checkpoint import Checkpoint
from ray_omni.models.family import Site
from ray_omni.pipeline.messages import Job, Prompt
from ray_omni.pipeline.request import Sampling


class Qwen25Talker:
    def __init__(
        self,
        checkpoint: Checkpoint,
        config: Any,
        words: nn.Embedding,
        speakers: dict[str, dict[str, Any]],
        frame_seconds: float,
        site: Site,
    ) -> None:
        own, thinker = config.talker_config, config.thinker_config
        model = checkpoint.load(
            lambda: Qwen2_5OmniTalkerForConditionalGeneration(own), "talker.", site.device, site.dtype
        )
        self.decoder: Decoder = FusedDecoder(model.model, multi_axis=True)
        self.context = own.max_position_embeddings
        self.frame_seconds = frame_seconds
        self.opening_frame = [own.tts_codec_start_token_id]
        self.end_token, self.pad_token = own.tts_text_end_token_id, own.tts_text_pad_token_id
        self.stop_codes = [own.tts_codec_pad_token_id, own.tts_codec_end_token_id]
        self.prompt_codes = [own.tts_codec_mask_token_id, own.tts_codec_pad_token_id, own.tts_codec_start_token_id]
        self._words, self._codes = words, model.model.embed_tokens
        self._pad_code = own.tts_codec_pad_token_id
        self._voice_tokens = {name: int(speaker["bos_token"]) for name, speaker in speakers.items()}
        self._media_tokens = torch.tensor(
            [thinker.audio_token_id, thinker.image_token_id, thinker.video_token_id], device=site.device
        )
        self._narrow, self._head = projection(model.thinker_to_talker_proj), projection(model.codec_head)
        # The DiT has no embedding for the ids past its own.
        self._ruled_out = torch.zeros(own.vocab_size, device=site.device)
        self._ruled_out[config.token2wav_config.dit_config.num_embeds + 1 :] = -torch.inf
        self._ruled_out[self.stop_codes] = 0

    def prompt_layout(self, prompt: Prompt) -> tuple[list[int], torch.Tensor | None]:
        return prompt.row_positions, prompt.positions

    def prompt_inputs(self, job: Job, rows: torch.Tensor | None) -> torch.Tensor:
        tokens = torch.tensor([*job.prompt.token_ids, self._voice_tokens[job.voice]], device=self.decoder.device)
        x = self._words(tokens).masked_fill(torch.isin(tokens, self._media_tokens)[:, None], 0)
        x[:-1] += rows
        x[-1] += self._codes.weight[self._pad_code]
        return self._narrow(x)

    def speech_inputs(self, frames: torch.Tensor, tokens: torch.Tensor, rows: torch.Tensor | None) -> torch.Tensor:
        text = self._words(tokens) if rows is None else rows + self._words(tokens)
        return self._narrow(self._codes(frames[:, 0]) + text)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return self._head(hidden).float() + self._ruled_out

    def complete_frames(
        self, hidden: torch.Tensor, first: torch.Tensor, samplings: Sequence[Sampling], positions: Sequence[int]
    ) -> torch.Tensor:
        return first[:, None]
