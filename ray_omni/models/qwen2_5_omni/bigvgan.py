"""Qwen2.5-Omni's BigVGAN: from a mel spectrogram to samples, channels last."""

from typing import Any

import torch
import torch.nn.functional as F

from ray_omni.engines.torch.signal import Filter, convolution, snake

#: Mel frames on each side of a chunk that make it equal to a one-piece decode.
CONTEXT_FRAMES = 16


def _hold_edges(x: torch.Tensor, before: int, after: int) -> torch.Tensor:
    return torch.cat([x[:, :1].expand(-1, before, -1), x, x[:, -1:].expand(-1, after, -1)], 1)


def _depthwise(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return F.conv2d(x[:, None].permute(0, 3, 1, 2), weight, groups=weight.shape[0]).permute(0, 2, 3, 1)[:, 0]


class _SmoothSnake:
    """Snake at twice the rate, between two low-pass filters. Even and odd samples are kept apart throughout."""

    def __init__(self, module: Any) -> None:
        channels = len(module.act.alpha)
        self._snake = snake(module.act)
        up, down = 2 * module.upsample.filter.flatten().flip(0), module.downsample.filter.flatten()
        phases = (up[0::2], up[1::2], down[1::2], down[0::2])
        self._up_even, self._up_odd, self._down_even, self._down_odd = (
            taps.expand(channels, 1, 1, -1).contiguous() for taps in phases
        )

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        even = self._snake(_depthwise(_hold_edges(x, 3, 2), self._up_even))
        odd = self._snake(_depthwise(_hold_edges(x, 2, 3), self._up_odd))
        first, last = even[:, :1], odd[:, -1:]
        even = torch.cat([first.expand(-1, 2, -1), even, last.expand(-1, 3, -1)], 1)
        odd = torch.cat([first.expand(-1, 3, -1), odd, last.expand(-1, 2, -1)], 1)
        return _depthwise(even, self._down_even).add_(_depthwise(odd, self._down_odd))


def _residual_block(block: Any) -> Filter:
    smooth = [_SmoothSnake(activation) for activation in block.activations]
    firsts, seconds = map(convolution, block.convs1), map(convolution, block.convs2)
    units = list(zip(smooth[0::2], firsts, smooth[1::2], seconds, strict=True))

    def apply(x: torch.Tensor) -> torch.Tensor:
        for before, first, between, second in units:
            x = second(between(first(before(x)))).add_(x)
        return x

    return apply


class BigVgan:
    def __init__(self, model: Any) -> None:
        self._normalise = model.process_mel_spectrogram
        self._first, self._last = convolution(model.conv_pre), convolution(model.conv_post)
        self._last_snake = _SmoothSnake(model.activation_post)
        blocks, count = [_residual_block(block) for block in model.resblocks], model.num_residual_blocks
        self._levels = [(convolution(up[0]), blocks[n * count : (n + 1) * count]) for n, up in enumerate(model.ups)]

    def __call__(self, mel: torch.Tensor) -> torch.Tensor:
        """Samples (rows, time) for `mel` (rows, frames, bins)."""
        x = self._first(self._normalise(mel))
        for upsample, blocks in self._levels:
            x = upsample(x)
            x = sum((block(x) for block in blocks[1:]), blocks[0](x)) / len(blocks)
        return self._last(self._last_snake(x))[..., 0].clamp(-1, 1)
