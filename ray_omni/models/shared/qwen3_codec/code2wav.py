"""The vocoder of Qwen3-Omni and Qwen3-TTS, streamed exactly.

Every layer is causal, so a chunk needs only the last inputs of each convolution and a window of keys and values.
A request carries those as one flat vector, which makes a batch a matrix.
"""

import math
import random
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from transformers.models.qwen3_omni_moe import modeling_qwen3_omni_moe as modeling

from ray_omni.engines.torch.batch import counted, paged_batch
from ray_omni.engines.torch.blocks import BLOCK_SIZE, blocks_for
from ray_omni.engines.torch.convolution import Upsample, convolution, snake
from ray_omni.engines.torch.decoder import FusedDecoder, cache_shape
from ray_omni.engines.torch.graphs import Graphs
from ray_omni.engines.torch.linear import projection
from ray_omni.engines.torch.transfer import upload
from ray_omni.kernels import Kernels
from ray_omni.kernels.operands import Batch, Snake
from ray_omni.pipeline.protocol.stream import Stream
from ray_omni.stages.vocoder import Segment, Vocoder

#: The frames in one segment. Few sizes make for large batches and few graphs.
_SEGMENT_SIZES = (16, 8, 4, 2, 1)
BATCH_FRAMES = 256
#: The states after this many lead-ins are kept, since a voice is seldom used only once.
_KEPT_LEAD_INS = 16


class Code2WavParts(NamedTuple):
    config: Any
    #: A frame is the sum of a row for each of its codes. Each group of codes has `codebook_size` rows.
    table: torch.Tensor
    #: The layers before the transformer.
    before: Sequence[nn.Module]
    transformer: nn.Module
    #: The layers after it, which upsample.
    after: Sequence[nn.Module]
    #: Whether upsampling drops the start of a signal, which makes the first frame short.
    trims_start: bool


def frame_samples(config: Any) -> int:
    return math.prod([*config.upsample_rates, *config.upsampling_ratios])


def frames_remembered(config: Any) -> int:
    """No sample depends on a frame further back. The convolutions together reach less than one segment."""
    return config.num_hidden_layers * config.sliding_window + _SEGMENT_SIZES[0]


def _largest_segment(frames: int) -> int:
    return next(size for size in _SEGMENT_SIZES if size <= frames)


class _Memory:
    """Hands each layer what it kept from the last chunk, and collects what it keeps from this one."""

    def __init__(self, kernels: Kernels, carried: torch.Tensor, is_first: bool) -> None:
        self.kept: list[torch.Tensor] = []
        self._kernels = kernels
        self._carried = carried
        self._is_first = is_first
        self._at = 0

    def extend(self, x: torch.Tensor, steps: int, activation: Snake | None, silence_first: bool = True) -> torch.Tensor:
        """`x` (rows, time, channels), activated, with the `steps` before it in front."""
        rows, _, channels = x.shape
        before: Any = self._carried[:, self._at : self._at + steps * channels].view(rows, steps, channels)
        self._at += steps * channels
        if not steps or (self._is_first and not silence_first):
            before = None
        if activation:
            x = self._kernels.snake(x, activation, before)
        elif before is not None:
            x = torch.cat([before, x], 1)
        if steps:
            self.kept.append(x[:, -steps:].flatten(1))
        return x

    def untouched(self) -> torch.Tensor:
        """What the layers that have not run had kept."""
        return self._carried[:, self._at :]


#: Takes and gives (rows, time, channels).
_StreamingLayer = Callable[[torch.Tensor, _Memory], torch.Tensor]


class _Convolutions:
    """The layers on one side of the transformer. Each snake runs together with the convolution that it feeds."""

    def __init__(self, kernels: Kernels, modules: Sequence[Any]) -> None:
        #: How many values the layers keep between chunks.
        self.memory_size = 0
        self._kernels = kernels
        self.run = self._chain(modules)

    def _chain(self, modules: Sequence[Any]) -> _StreamingLayer:
        layers = []
        activation = None
        for module in modules:
            if isinstance(module, modeling.Qwen3OmniMoeSnakeBeta):
                activation = snake(module)
            else:
                layers.append(self._layer(module, activation))
                activation = None

        def chain(x: torch.Tensor, memory: _Memory) -> torch.Tensor:
            for layer in layers:
                x = layer(x, memory)
            return x

        return chain

    def _layer(self, module: Any, activation: Snake | None) -> _StreamingLayer:
        kernels = self._kernels
        if isinstance(module, nn.Linear):
            linear = projection(kernels, module)
            return lambda x, memory: kernels.linear(x, linear)
        if isinstance(module, modeling.Qwen3OmniMoeCausalConvNet):
            conv = convolution(kernels, module.conv)
            self.memory_size += conv.reach * module.conv.in_channels
            return lambda x, memory: kernels.convolution(memory.extend(x, conv.reach, activation), conv)
        if isinstance(module, modeling.Qwen3OmniMoeCausalTransConvNet):
            # Neighbouring columns overlap, and the model drops the half that has no neighbour.
            upsample = Upsample(kernels, module.conv, module.left_pad)
            steps = int(module.left_pad > 0)
            self.memory_size += steps * module.conv.in_channels
            return lambda x, memory: upsample(memory.extend(x, steps, activation, silence_first=False))
        if isinstance(module, modeling.Qwen3OmniMoeCode2WavDecoderResidualUnit):
            wide = self._layer(module.conv1, snake(module.act1))
            between = snake(module.act2)
            narrow = convolution(kernels, module.conv2.conv)
            return lambda x, memory: kernels.convolution(kernels.snake(wide(x, memory), between), narrow, x)
        if isinstance(module, modeling.Qwen3OmniMoeConvNeXtBlock):
            return self._conv_next(module)
        if isinstance(module, modeling.Qwen3OmniMoeCode2WavDecoderBlock):
            return self._chain(module.block)
        return self._chain(module)

    def _conv_next(self, module: Any) -> _StreamingLayer:
        kernels = self._kernels
        reach = module.dwconv.padding
        depthwise = module.dwconv.conv.to(kernels.dtype)
        norm = module.norm.to(kernels.dtype)
        taps = depthwise.weight[:, 0].T.contiguous()
        widen = projection(kernels, module.pwconv1)
        narrow = projection(kernels, module.pwconv2, gain=module.gamma)
        self.memory_size += reach * depthwise.in_channels

        def apply(x: torch.Tensor, memory: _Memory) -> torch.Tensor:
            windows = memory.extend(x, reach, None).unfold(1, len(taps), 1).mT
            mixed = norm((windows * taps).sum(2).add_(depthwise.bias)).contiguous()
            return kernels.linear(F.gelu(kernels.linear(mixed, widen)), narrow, x)

        return apply


class Code2Wav(Vocoder):
    lookback = 0

    def __init__(self, parts: Code2WavParts, sample_rate: int, graphs: Graphs) -> None:
        self.sample_rate = sample_rate
        self.frame_samples = frame_samples(parts.config)
        self._graphs = graphs
        self._kernels = graphs.kernels
        self._config = parts.config
        self.batch_frames = BATCH_FRAMES
        if self._kernels.device.type == "cpu":
            # A frame costs about a thousand multiplications for each of these, and a long step keeps newcomers waiting.
            self.batch_frames = min(max(2**18 // self._config.decoder_dim**2, _SEGMENT_SIZES[0]), BATCH_FRAMES)
        self._transformer = FusedDecoder(self._kernels, parts.transformer)
        self._table = parts.table
        self._trims_start = parts.trims_start
        self._before = _Convolutions(self._kernels, parts.before)
        self._after = _Convolutions(self._kernels, parts.after)
        #: Keys and values lie in a ring of blocks, with room for a window and the longest segment.
        self._ring = blocks_for(self._config.sliding_window - 1 + _SEGMENT_SIZES[0])
        self._ring_size = math.prod(cache_shape(self._transformer, self._ring))
        memory_size = self._before.memory_size + self._after.memory_size
        #: The state of a request before its first frame.
        self._silence = self._kernels.empty(self._ring_size + memory_size).zero_()
        self._state_after = lru_cache(_KEPT_LEAD_INS)(self._replay_lead_in if graphs.pads else self._compute_lead_in)
        # A shape is the rows, the frames of each, and whether they are first frames that come out short.
        sizes = product(graphs.row_buckets, _SEGMENT_SIZES)
        shapes = [(rows, size, False) for rows, size in sizes if rows * size <= self.batch_frames]
        if parts.trims_start:
            shapes += [(rows, 1, True) for rows in graphs.row_buckets]
        self._step = graphs.compile("vocoder", self.step, shapes, self.example)

    def next_segment(self, codes: Stream, start: int, hurry: bool) -> tuple[int, Hashable] | None:
        """The first segment is one frame, for the earliest sound. Later ones grow as the playback buffer allows."""
        if start == 0:
            return 1, (1, True)
        size = _largest_segment(codes.length - start)
        can_wait_for_more = not hurry and not codes.complete
        if size < _SEGMENT_SIZES[0] and can_wait_for_more:
            return None
        return start + size, (size, False)

    def decode(self, segments: Sequence[Segment]) -> list[tuple[torch.Tensor, Any]]:
        padding = self._graphs.rows(len(segments)) - len(segments)
        padded = [*segments, *[segments[-1]] * padding]
        frames = np.array([segment.codes.read(segment.start, segment.end) for segment in padded])
        carried = torch.stack([self._state_before(segment) for segment in padded])
        starts = [len(segment.lead_in) + segment.start for segment in padded]
        samples, kept = self._step(*self._inputs(frames, starts, carried))
        # Each row is copied, so that one slow request does not keep its whole batch's state alive.
        states = [row.clone() for row in kept[: len(segments)]] if len(padded) > 1 else [kept[0]]
        return list(zip(samples[: len(segments)].cpu(), states, strict=True))

    def step(self, *inputs: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """Samples for the frames of each row, and what to carry on. It takes what `_attend` does."""
        x, rings, memory = self._attend(*inputs)
        samples = self._after.run(x, memory)
        return samples[..., 0].clamp(-1, 1).float(), torch.cat([rings, *memory.kept], 1)

    def rehearse(self) -> int:
        size = _SEGMENT_SIZES[0]
        rows = min(self.batch_frames // size, self._graphs.row_buckets[0])
        self._step(*self.example(rows, size, False))[0].cpu()
        return rows * size

    def example(self, rows: int, steps: int, is_first: bool) -> tuple[Any, ...]:
        frames = np.random.randint(self._config.codebook_size, size=(rows, steps, self._config.num_quantizers))
        carried = self._kernels.empty(rows, len(self._silence)).normal_()
        return self._inputs(frames, [0 if is_first else random.randint(1, 300) for _ in range(rows)], carried)

    def _attend(
        self, codes: torch.Tensor, carried: torch.Tensor, is_first: bool, rotation: torch.Tensor, *batch: Any
    ) -> tuple[torch.Tensor, torch.Tensor, _Memory]:
        """Up to the end of the transformer: its output, its keys and values, and the convolutions' memory."""
        rows = carried.shape[0]
        rings = carried[:, : self._ring_size].contiguous()
        blocks = rings.view(-1, *cache_shape(self._transformer, 0)[2:])
        cache = [blocks[layer * self._ring :] for layer in range(self._transformer.kv_shape[0])]
        memory = _Memory(self._kernels, carried[:, self._ring_size :], is_first)
        x = self._before.run(self._kernels.embed(self._table, codes).unflatten(0, (rows, -1)), memory)
        x, _ = self._transformer(x.flatten(0, 1), rotation, cache, Batch(*batch))
        return x.view(rows, -1, x.shape[1]), rings, memory

    def _state_before(self, segment: Segment) -> torch.Tensor:
        if segment.carried is not None:
            return segment.carried
        return self._state_after(tuple(map(tuple, segment.lead_in)))

    def _replay_lead_in(self, frames: tuple[tuple[int, ...], ...]) -> torch.Tensor:
        """The state after frames that nobody hears, through the graphs of ordinary segments."""
        carried = self._silence[None]
        start = 0
        while start < len(frames):
            end = start + _largest_segment(len(frames) - start)
            _, carried = self._step(*self._inputs(np.array([frames[start:end]]), [start], carried))
            start = end
        return carried[0]

    def _compute_lead_in(self, frames: tuple[tuple[int, ...], ...]) -> torch.Tensor:
        """The same with no graphs, where it pays to run the costly convolutions on the last segment alone."""
        carried = self._silence[None].clone()
        edges = [0, *reversed(range(len(frames), 0, -_SEGMENT_SIZES[0]))]
        for start, end in pairwise(edges):
            x, rings, memory = self._attend(*self._inputs(np.array([frames[start:end]]), [start], carried))
            if end == len(frames):
                self._after.run(x, memory)
            carried = torch.cat([rings, *memory.kept, memory.untouched()], 1)
        return carried[0]

    def _inputs(self, frames: np.ndarray, starts: list[int], carried: torch.Tensor) -> tuple[Any, ...]:
        """The inputs of `step`, for `frames` (rows, time, codes) that begin at frames `starts`."""
        _, steps, groups = frames.shape
        device = self._kernels.device
        extents = []
        turn = self._ring * BLOCK_SIZE
        blocks_per_row = self._ring * self._transformer.kv_shape[0]
        for row, start in enumerate(starts):
            # The block table lists the ring three times. Positions wrap to fit, so its width is fixed.
            start = min(start, turn + start % turn)
            extents.append(([row * blocks_per_row + n for n in range(self._ring)] * 3, start, start + steps))
        codes = frames.reshape(-1, groups) + np.arange(groups) * self._config.codebook_size
        rotation = self._transformer.encode_positions(counted(np.add.outer(starts, range(steps))))
        batch = paged_batch(extents, device)
        is_first = self._trims_start and not starts[0]
        return upload(codes, device), carried, is_first, upload(rotation, device, np.float32), *batch
