"""The FastConformer encoder, on the kernels. It turns mel features into a vector for each 80 ms."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F

from ray_omni.kernels.operands import Linear, Norm
from ray_omni.models.parakeet.weights import NORM_EPS, LayerReader


def _filter_channels(shifted: Sequence[torch.Tensor], taps: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    """A depthwise convolution, from the signal as each tap sees it and a row of `taps` for each.

    torch's own would prepare and keep a program for each length of clip, so memory would grow over a long recording.
    """
    total = torch.addcmul(bias, shifted[0], taps[0])
    for signal, tap in zip(shifted[1:], taps[1:], strict=True):
        total.addcmul_(signal, tap)
    return total.contiguous()


class Subsampling:
    """Strided convolutions over the features, as if they were a picture."""

    def __init__(self, reader: LayerReader, config: Any) -> None:
        self._kernels = reader.kernels
        self._stride = config.subsampling_conv_stride
        self._size = config.subsampling_conv_kernel_size
        self._first = reader.linear("layers.0")
        self._pairs = []
        # The checkpoint numbers the activations too: the first convolution is followed by pairs, each after a ReLU.
        for number in range(2, 3 * int(math.log2(config.subsampling_factor)) - 1, 3):
            taps = reader.place(reader.tensor(f"layers.{number}.weight").flatten(1).T)
            bias = reader.place(reader.tensor(f"layers.{number}.bias"))
            self._pairs.append((taps, bias, reader.linear(f"layers.{number + 1}")))
        self._output = reader.linear("linear", gain=math.sqrt(config.hidden_size) if config.scale_input else 1)

    def __call__(self, features: torch.Tensor) -> torch.Tensor:
        """From (time, mel bins) to (frames, width)."""
        kernels = self._kernels
        patches = torch.cat(self._shifted(features.to(kernels.device, kernels.dtype)[:, :, None]), 2)
        x = kernels.linear(patches, self._first).relu_()
        for taps, bias, pointwise in self._pairs:
            x = kernels.linear(_filter_channels(self._shifted(x), taps, bias), pointwise).relu_()
        return kernels.linear(x.transpose(1, 2).flatten(1).contiguous(), self._output)

    def _shifted(self, x: torch.Tensor) -> list[torch.Tensor]:
        """What each tap of a filter sees of a picture, which is (time, bins, channels)."""
        padding = (self._size - 1) // 2
        padded = F.pad(x, (0, 0, padding, padding, padding, padding))
        patches = padded.unfold(0, self._size, self._stride).unfold(1, self._size, self._stride)
        return [patches[..., row, column] for row in range(self._size) for column in range(self._size)]


def distance_encodings(most_frames: int, width: int) -> torch.Tensor:
    """A row of sines and cosines for each distance between two frames, from the farthest back to the farthest ahead."""
    distances = torch.arange(most_frames - 1, -most_frames, -1.0)
    frequencies = 1 / 10_000 ** (torch.arange(0, width, 2) / width)
    angles = distances[:, None] * frequencies
    return torch.stack([angles.sin(), angles.cos()], 2).flatten(1)


class _RelativeAttention:
    """Attention whose score adds a term for the distance between the two frames, as in Transformer-XL."""

    def __init__(self, reader: LayerReader, heads: int, distances: torch.Tensor) -> None:
        kernels = reader.kernels
        self._kernels = kernels
        self._heads = heads
        self._qkv = reader.linear("q_proj", "k_proj", "v_proj")
        self._output = reader.linear("o_proj")
        self._content_bias = reader.place(reader.tensor("bias_u")[:, None])
        self._distance_bias = reader.place(reader.tensor("bias_v")[:, None])
        # The keys of the distances are the same for every clip, so they are computed once: (heads, distances, dim).
        projection = replace(reader, quantization=None).linear("relative_k_proj")
        keys = kernels.linear(reader.place(distances), projection)
        self._distance_keys = keys.unflatten(1, (heads, -1)).transpose(0, 1).contiguous()

    def __call__(self, x: torch.Tensor, lengths: Sequence[int], add_to: torch.Tensor) -> None:
        projected = self._kernels.linear(x, self._qkv).view(len(x), 3, self._heads, -1)
        mixed = torch.cat([self._attend(*clip.permute(1, 2, 0, 3)) for clip in projected.split(list(lengths))])
        self._kernels.linear(mixed, self._output, add_to)

    def _attend(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        """From one clip's (heads, frames, dim) to (frames, width)."""
        heads, frames, dim = query.shape
        middle = self._distance_keys.shape[1] // 2
        keys = self._distance_keys[:, middle - frames + 1 : middle + frames]
        by_distance = ((query + self._distance_bias) * dim**-0.5) @ keys.mT
        # Row i needs the columns from frames - 1 - i on, so each row of this view starts one column before the last.
        columns = 2 * frames - 1
        by_frame = by_distance.as_strided((heads, frames, frames), (frames * columns, columns - 1, 1), frames - 1)
        mixed = F.scaled_dot_product_attention(query + self._content_bias, key, value, by_frame)
        return mixed.transpose(0, 1).flatten(1).contiguous()


class _ConvolutionModule:
    """A gated projection, a filter along time for each channel, and another projection."""

    def __init__(self, reader: LayerReader) -> None:
        self._kernels = reader.kernels
        self._gated = reader.linear("pointwise_conv1")
        self._output = reader.linear("pointwise_conv2")
        # The batch norm after the filter is fixed, so it is folded into the filter.
        gain = reader.tensor("norm.weight") * (reader.tensor("norm.running_var") + NORM_EPS).rsqrt()
        shift = -reader.tensor("norm.running_mean")
        if (bias := reader.bias("depthwise_conv")) is not None:
            shift = shift + bias
        self._taps = reader.place(reader.tensor("depthwise_conv.weight").flatten(1).T * gain)
        self._bias = reader.place(shift * gain + reader.tensor("norm.bias"))

    def __call__(self, x: torch.Tensor, lengths: Sequence[int], add_to: torch.Tensor) -> None:
        gated = F.glu(self._kernels.linear(x, self._gated))
        filtered = torch.cat([self._filter(clip) for clip in gated.split(list(lengths))])
        self._kernels.linear(F.silu(filtered), self._output, add_to)

    def _filter(self, clip: torch.Tensor) -> torch.Tensor:
        padding = len(self._taps) // 2
        shifted = F.pad(clip, (0, 0, padding, padding)).unfold(0, len(self._taps), 1).unbind(2)
        return _filter_channels(shifted, self._taps, self._bias)


class _FeedForward:
    """A conformer block has two of these, and adds half of the output of each."""

    def __init__(self, reader: LayerReader, name: str) -> None:
        self._kernels = reader.kernels
        self._norm: Norm = reader.norm(f"norm_{name}")
        self._up: Linear = reader.linear(f"{name}.linear1")
        self._down: Linear = reader.linear(f"{name}.linear2", gain=0.5)

    def add_to(self, x: torch.Tensor) -> None:
        kernels = self._kernels
        hidden = kernels.linear(kernels.layer_norm(x, self._norm), self._up, silu=True)
        kernels.linear(hidden, self._down, x)


class ConformerBlock:
    def __init__(self, reader: LayerReader, heads: int, distances: torch.Tensor) -> None:
        self._kernels = reader.kernels
        self._first_feed_forward = _FeedForward(reader, "feed_forward1")
        self._attention_norm = reader.norm("norm_self_att")
        self._attention = _RelativeAttention(reader.under("self_attn"), heads, distances)
        self._convolution_norm = reader.norm("norm_conv")
        self._convolution = _ConvolutionModule(reader.under("conv"))
        self._second_feed_forward = _FeedForward(reader, "feed_forward2")
        self._output_norm = reader.norm("norm_out")

    def __call__(self, clips: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        """Each clip is (frames, width). They lie end to end, with no padding, so the weights are read once for all."""
        layer_norm = self._kernels.layer_norm
        lengths = [len(clip) for clip in clips]
        x = torch.cat(list(clips))
        self._first_feed_forward.add_to(x)
        self._attention(layer_norm(x, self._attention_norm), lengths, add_to=x)
        self._convolution(layer_norm(x, self._convolution_norm), lengths, add_to=x)
        self._second_feed_forward.add_to(x)
        return layer_norm(x, self._output_norm).split(lengths)
