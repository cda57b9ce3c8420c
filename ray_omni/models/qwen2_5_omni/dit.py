"""Qwen2.5-Omni's DiT: from codes and noise to a mel spectrogram, for a batch of windows."""

import math
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F

from ray_omni.engines.torch.linear import projection
from ray_omni.kernels import Kernels

#: The published sampler has this many time points, which are denser at the start.
_TIMES = 10
#: The strength of its classifier-free guidance.
_GUIDANCE = 0.5


class _DitBlock:
    def __init__(self, kernels: Kernels, block: Any, times: torch.Tensor) -> None:
        attention = block.attn
        #: How many blocks of frames this layer's attention sees before its own, and after it.
        self.reach = (block.look_backward_block, block.look_ahead_block)
        self._kernels = kernels
        self._heads = attention.heads
        self._qkv = projection(kernels, attention.to_q, attention.to_k, attention.to_v)
        self._out = projection(kernels, attention.to_out[0])
        self._widen = projection(kernels, block.ff.ff[0])
        self._narrow = projection(kernels, block.ff.ff[-1])
        # The time points are fixed, so the shifts, scales and gates are too.
        modulation = block.attn_norm.linear(F.silu(times)).unflatten(1, (6, -1))
        modulation[:, [1, 4]] += 1
        self._modulation = [row.unbind() for row in modulation]

    def __call__(
        self, x: torch.Tensor, time: int, rotation: torch.Tensor, size: int, mask: torch.Tensor
    ) -> torch.Tensor:
        shift, scale, gate, shift_after, scale_after, gate_after = self._modulation[time]
        rows, length, width = x.shape
        linear = self._kernels.linear
        normed = F.layer_norm(x, (width,), scale, shift, 1e-6)
        qkv = linear(normed, self._qkv).view(rows, length, 3, self._heads, -1)
        # Only the first head is rotated, in neighbouring pairs.
        torch.view_as_complex(qkv[:, :, :2, 0].unflatten(-1, (-1, 2))).mul_(rotation)
        # Most layers look only within a block, which is then a sequence of its own.
        sequence_length = length if any(self.reach) else size
        query, key, value = qkv.view(-1, sequence_length, *qkv.shape[2:]).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2).reshape(rows * length, -1)
        x.addcmul_(gate, linear(mixed, self._out).view_as(x))
        wide = linear(F.layer_norm(x, (width,), scale_after, shift_after, 1e-6), self._widen)
        return x.addcmul_(gate_after, linear(F.gelu(wide, approximate="tanh"), self._narrow))


class Dit:
    def __init__(self, kernels: Kernels, model: Any) -> None:
        self.block_size = model.block_size
        self.repeats = model.repeats
        self.mel_bins = model.mel_dim
        self.device = model.proj_out.weight.device
        steps = [1 - math.cos(math.pi / 2 * n / (_TIMES - 1)) for n in range(_TIMES)]
        self._steps = [end - start for start, end in pairwise(steps)]
        # The solver evaluates the network at each third of a step.
        thirds = [start + (end - start) * third / 3 for start, end in pairwise(steps) for third in range(3)]
        times = model.time_embed(torch.tensor([*thirds, steps[-1]], device=self.device))
        blocks = model.transformer_blocks
        self._blocks = [_DitBlock(kernels, blocks.pop(0), times) for _ in range(len(blocks))]
        scale, shift = model.norm_out.linear(F.silu(times)).chunk(2, 1)
        self._final = list(zip(1 + scale, shift, strict=True))
        self._to_mel = model.proj_out
        self._code_table = model.text_embed.codec_embed
        self._speaker_encoder = model.input_embed.spk_encoder
        config = model.config
        mix = model.input_embed.proj
        sizes = [config.mel_dim, config.enc_dim, config.emb_dim, config.enc_emb_dim]
        self._from_mel, self._from_sample, self._from_code, self._from_speaker = (
            part.contiguous() for part in mix.weight.split(sizes, 1)
        )
        self._bias = mix.bias
        self._frequencies = model.rotary_embed.inv_freq

    def voice(self, speaker: torch.Tensor, sample_mel: torch.Tensor) -> torch.Tensor:
        """What a voice adds to every input: with guidance, and without."""
        speaker = speaker.to(self.device).float()
        sample_mel = sample_mel.to(self.device).float()
        sample = self._speaker_encoder(torch.cat([sample_mel, torch.zeros_like(sample_mel)]))
        speakers = torch.cat([speaker, torch.zeros_like(speaker)])
        return F.linear(sample, self._from_sample, self._bias) + F.linear(speakers, self._from_speaker)

    def solve(
        self, codes: torch.Tensor, noise: torch.Tensor, voices: torch.Tensor, lengths: torch.Tensor
    ) -> tuple[torch.Tensor]:
        """Mel (rows, frames, bins) for windows of whole blocks, of which the first `lengths` frames are real."""
        rows, frames, _ = noise.shape
        spoken = F.linear(self._code_table(torch.cat([codes, torch.zeros_like(codes)])), self._from_code)
        condition = spoken.repeat_interleave(self.repeats, 1) + voices.transpose(0, 1).reshape(2 * rows, 1, -1)
        index = torch.arange(frames, device=noise.device)
        angles = index[:, None, None] * self._frequencies
        rotation = torch.polar(torch.ones_like(angles), angles)
        masks = {block.reach: self._mask(block.reach, index, lengths.repeat(2)) for block in self._blocks}

        def velocity(time: int, mel: torch.Tensor) -> torch.Tensor:
            x = F.linear(mel, self._from_mel).repeat(2, 1, 1).add_(condition)
            for block in self._blocks:
                x = block(x, time, rotation, self.block_size, masks[block.reach])
            guided, free = F.layer_norm(x, x.shape[-1:], *self._final[time], 1e-6).chunk(2)
            return self._to_mel(torch.lerp(guided, free, -_GUIDANCE))

        mel = noise
        for number, step in enumerate(self._steps):  # This is Runge-Kutta, by the 3/8 rule.
            k1 = velocity(3 * number, mel)
            k2 = velocity(3 * number + 1, mel.add(k1, alpha=step / 3))
            k3 = velocity(3 * number + 2, mel.add(k2.sub(k1, alpha=1 / 3), alpha=step))
            k4 = velocity(3 * number + 3, mel.add(k1 - k2 + k3, alpha=step))
            mel = mel.add((k1 + k4).add_(k2 + k3, alpha=3), alpha=step / 8)
        return (mel,)

    def _mask(self, reach: tuple[int, int], index: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        # A block that is all padding attends to its own first frame, which no real frame can reach.
        real = index < lengths[:, None]
        if not any(reach):
            allowed = (real | (index % self.block_size == 0)).view(-1, 1, self.block_size)
        else:
            ahead = index // self.block_size - index[:, None] // self.block_size
            allowed = (ahead >= -reach[0]) & (ahead <= reach[1]) & (real[:, None] | ~real[..., None])
        return torch.where(allowed, 0.0, -torch.inf)[:, None]
