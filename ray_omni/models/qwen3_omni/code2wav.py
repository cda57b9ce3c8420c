"""Qwen3-Omni's vocoder, streamed exactly.

Every layer is causal, so a chunk needs only the last inputs of each convolution and a window of keys and values.
A request carries those as one flat vector, which makes a batch a matrix.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from transformers.models.qwen3_omni_moe import modeling_qwen3_omni_moe as modeling

from ray_omni.engines.torch.attention import additive_mask, attend
from ray_omni.engines.torch.decoder import FusedDecoder
from ray_omni.engines.torch.graphs import Graphs, pad_rows
from ray_omni.engines.torch.signal import convolution, snake
from ray_omni.engines.vocoder import Cut
from ray_omni.pipeline.stream import Stream

#: The frames in one cut. Few sizes make for large batches and few graphs.
_CUT_SIZES = (16, 8, 4, 2, 1)


class _Memory:
    """Hands each layer what it kept from the last chunk, and collects what it keeps from this one."""

    def __init__(self, carried: torch.Tensor | None) -> None:
        self.kept: list[torch.Tensor] = []
        self._carried, self._at = carried, 0

    def extend(self, x: torch.Tensor, steps: int, *, silence_first: bool = True) -> torch.Tensor:
        """`x` (rows, time, ...) with the `steps` before it in front."""
        shape = (x.shape[0], steps, *x.shape[2:])
        if self._carried is not None:
            size = math.prod(shape[1:])
            x = torch.cat([self._carried[:, self._at : self._at + size].view(shape), x], 1)
            self._at += size
        elif silence_first:
            x = torch.cat([x.new_zeros(shape), x], 1)
        self.kept.append(x[:, -steps:].flatten(1))
        return x


#: Takes and gives (rows, time, channels).
_Layer = Callable[[torch.Tensor, _Memory], torch.Tensor]


def _streaming(module: Any) -> _Layer:
    if isinstance(module, modeling.Qwen3OmniMoeCausalConvNet):
        conv, reach = convolution(module.conv), module.padding
        return lambda x, memory: conv(memory.extend(x, reach) if reach else x)
    if isinstance(module, modeling.Qwen3OmniMoeCausalTransConvNet):
        # Neighbouring columns overlap, and the model drops the half that has no neighbour.
        overlap = module.left_pad
        spread = convolution(module.conv, padding=overlap)
        return lambda x, memory: spread(memory.extend(x, 1, silence_first=False) if overlap else x)
    if isinstance(module, modeling.Qwen3OmniMoeSnakeBeta):
        activation = snake(module)
        return lambda x, memory: activation(x)
    if isinstance(module, modeling.Qwen3OmniMoeConvNeXtBlock):
        depthwise = _streaming(module.dwconv)
        pointwise = nn.Sequential(module.norm, module.pwconv1, module.act, module.pwconv2)
        gain = module.gamma
        return lambda x, memory: torch.addcmul(x, gain, pointwise(depthwise(x, memory)))
    if isinstance(module, modeling.Qwen3OmniMoeCode2WavDecoderResidualUnit):
        branch = _streaming([module.act1, module.conv1, module.act2, module.conv2])
        return lambda x, memory: branch(x, memory).add_(x)
    children = module.block if isinstance(module, modeling.Qwen3OmniMoeCode2WavDecoderBlock) else module
    layers = [_streaming(child) for child in children]

    def chain(x: torch.Tensor, memory: _Memory) -> torch.Tensor:
        for layer in layers:
            x = layer(x, memory)
        return x

    return chain


class Code2Wav:
    def __init__(self, model: Any, sample_rate: int, graphs: Graphs) -> None:
        for layer in model.pre_transformer.layers:
            # Folded into the weights, the layer scales leave an ordinary Llama layer.
            layer.self_attn.o_proj.weight.mul_(layer.self_attn_layer_scale.scale[:, None])
            layer.mlp.down_proj.weight.mul_(layer.mlp_layer_scale.scale[:, None])
        self.sample_rate = sample_rate
        self._transformer = FusedDecoder(model.pre_transformer)
        self.batch_frames = 32 if self._transformer.device.type == "cpu" else 256
        self._config = model.config
        self._table, self._offsets = model.code_embedding.weight, model.code_offset.flatten()
        self._upsample = _streaming([model.upsample, model.decoder])
        self._graphs = graphs
        shapes = [(rows, 1, True) for rows in graphs.row_buckets]
        shapes += [(r, size, False) for r in graphs.row_buckets for size in _CUT_SIZES if r * size <= self.batch_frames]
        self._step = graphs.compile("vocoder", self.step, shapes, self.example)

    def next_cut(self, codes: Stream, start: int, hurry: bool) -> tuple[int, Hashable] | None:
        # One frame for the earliest sound; then chunks grow as the listener's buffer allows.
        size = next(size for size in _CUT_SIZES if size <= codes.length - start) if start else 1
        if size < _CUT_SIZES[0] and start and not hurry and not codes.complete:
            return None
        return start + size, (size, start == 0)

    def decode(self, cuts: Sequence[Cut]) -> list[tuple[torch.Tensor, Any]]:
        device, rows = self._transformer.device, self._graphs.rows(len(cuts))
        frames = torch.tensor([cut.codes.read(cut.start, cut.end) for cut in cuts], device=device)
        starts = torch.tensor([cut.start for cut in cuts], device=device)
        carried = pad_rows(torch.stack([cut.carried for cut in cuts]), rows) if cuts[0].start else None
        samples, kept = self._step(pad_rows(frames, rows), pad_rows(starts, rows), carried)
        # Copies, so that one slow request does not keep its whole batch's state alive.
        return list(zip(samples[: len(cuts)].cpu(), [row.clone() for row in kept[: len(cuts)]], strict=True))

    def step(
        self, frames: torch.Tensor, starts: torch.Tensor, carried: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Samples for `frames` (rows, time, codes) that begin at frames `starts`, and what to carry on."""
        rows, steps, _ = frames.shape
        memory, window = _Memory(carried), self._config.sliding_window
        positions = starts[:, None] + torch.arange(steps, device=frames.device)
        key_positions = starts[:, None, None] + torch.arange(1 - window, steps, device=frames.device)
        back = positions[..., None] - key_positions
        mask = additive_mask((back >= 0) & (back < window) & (key_positions >= 0), self._transformer.dtype)

        def slide(
            layer: int, query: torch.Tensor, kv: torch.Tensor, scale: float, window: int | None = None
        ) -> torch.Tensor:
            return attend(query, memory.extend(kv.unflatten(0, (rows, steps)), mask.shape[2] - steps), mask, scale)

        x = F.embedding(frames + self._offsets, self._table).mean(2).flatten(0, 1)
        x = self._transformer(x, positions.view(1, -1), slide)[0].view(rows, steps, -1)
        return self._upsample(x, memory)[..., 0].clamp(-1, 1).float(), torch.cat(memory.kept, 1)

    @cached_property
    def _carried_size(self) -> int:
        return self.step(*self.example(1, 1, first=True))[1].shape[1]

    def example(self, rows: int, steps: int, first: bool) -> tuple[Any, ...]:
        device, config = self._transformer.device, self._config
        frames = torch.randint(config.codebook_size, (rows, steps, config.num_quantizers), device=device)
        if first:
            return frames, torch.zeros(rows, dtype=torch.long, device=device), None
        carried = torch.randn(rows, self._carried_size, device=device, dtype=self._transformer.dtype)
        return frames, torch.randint(1, 200, (rows,), device=device), carried
