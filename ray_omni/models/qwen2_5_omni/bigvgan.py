"""Qwen2.5-Omni's BigVGAN: from a mel spectrogram to samples, channels last."""

from collections.abc import Callable
from typing import Any

import torch

from ray_omni.engines.torch.convolution import Upsample, convolution, snake, with_silence
from ray_omni.kernels import Kernels

#: Mel frames on each side of a chunk that make it equal to a one-piece decode.
CONTEXT_FRAMES = 16

_Layer = Callable[..., torch.Tensor]


def _convolution(kernels: Kernels, module: Any, activation: Any = None) -> _Layer:
    """A convolution that keeps the length, after its anti-aliased snake if it has one."""
    conv = convolution(kernels, module)
    if activation:
        weights = snake(activation.act)
        filters = torch.stack(
            [2 * activation.upsample.filter.flatten().flip(0), activation.downsample.filter.flatten()]
        )

    def apply(x: torch.Tensor, add_to: torch.Tensor | None = None) -> torch.Tensor:
        x = kernels.smooth_snake(x, weights, filters) if activation else x
        return kernels.convolution(with_silence(x, conv.reach // 2), conv, add_to)

    return apply


def _residual_block(kernels: Kernels, block: Any) -> _Layer:
    convs = [conv for pair in zip(block.convs1, block.convs2, strict=True) for conv in pair]
    layers = [_convolution(kernels, *pair) for pair in zip(convs, block.activations, strict=True)]

    def apply(x: torch.Tensor) -> torch.Tensor:
        x = x.clone()
        for first, second in zip(layers[0::2], layers[1::2], strict=True):
            second(first(x), add_to=x)
        return x

    return apply


class BigVgan:
    def __init__(self, kernels: Kernels, model: Any) -> None:
        self._normalise = model.process_mel_spectrogram
        self._first = _convolution(kernels, model.conv_pre)
        self._last = _convolution(kernels, model.conv_post, model.activation_post)
        blocks = [_residual_block(kernels, block) for block in model.resblocks]
        count = model.num_residual_blocks
        self._levels = [
            (Upsample(kernels, up, up.padding[0]), blocks[n * count : (n + 1) * count])
            for n, (up,) in enumerate(model.ups)
        ]

    def __call__(self, mel: torch.Tensor) -> torch.Tensor:
        """Samples (rows, time) for `mel` (rows, frames, bins)."""
        x = self._first(self._normalise(mel))
        for upsample, blocks in self._levels:
            x = upsample(x)
            x = sum((block(x) for block in blocks[1:]), blocks[0](x)) / len(blocks)
        return self._last(x)[..., 0].clamp(-1, 1)
