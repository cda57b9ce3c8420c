"""The Qwen3 models' code predictor: the other codes of each frame of a batch, as one fixed-shape step."""

import secrets
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from ray_omni.engines.torch.batch import counted, paged_batch
from ray_omni.engines.torch.blocks import blocks_for
from ray_omni.engines.torch.decoder import FusedDecoder, cache_shape
from ray_omni.engines.torch.graphs import Graphs, pad_rows
from ray_omni.engines.torch.linear import projection
from ray_omni.engines.torch.sampler import is_greedy, plan_draws
from ray_omni.engines.torch.transfer import upload
from ray_omni.kernels.operands import Batch, Draws
from ray_omni.pipeline.protocol.request import Sampling

#: The last ids of the codec vocabulary are control codes.
CONTROL_CODES = 1024
#: How the makers sample the codes, unless a checkpoint says otherwise.
_PUBLISHED = Sampling(temperature=1, top_k=50, top_p=0.8)


@lru_cache(maxsize=1024)
def predictor_sampling(greedy: bool, seed: int | None, usual: Sampling = _PUBLISHED) -> Sampling:
    """The usual settings, unless the talker is greedy."""
    return replace(usual, temperature=0 if greedy else usual.temperature, seed=seed)


class _Passes(NamedTuple):
    """All that is the same for every frame of a batch of one size."""

    cache: Sequence[torch.Tensor]
    #: The rotation and the batch of each pass. The first has two positions: the talker's state and the first code.
    passes: list[tuple[torch.Tensor, Batch]]
    second_positions: torch.Tensor


class CodePredictor:
    def __init__(self, model: Any, first_table: torch.Tensor, graphs: Graphs, sampling: Sampling = _PUBLISHED) -> None:
        self._graphs = graphs
        self._kernels = graphs.kernels
        self._sampling = sampling
        self._decoder = FusedDecoder(self._kernels, model.model)
        self._heads = [projection(self._kernels, head) for head in model.lm_head]
        self._vocabulary = self._heads[0].outputs
        is_narrower = first_table.shape[1] != self._decoder.width
        self._narrow = projection(self._kernels, model.small_to_mtp_projection) if is_narrower else None
        # All groups share one table. Each group is followed by a row of zeros that stands for "no code".
        tables = [first_table, *(table.weight for table in model.model.codec_embedding)]
        self._table = torch.cat([F.pad(table, (0, 0, 0, 1)) for table in tables])
        sizes = [len(table) + 1 for table in tables]
        self._tables = self._table.split(sizes)
        self._offsets = upload([0, *accumulate(sizes[:-1])], self._kernels.device)
        # Graphs point into these, so they are kept for good.
        self._layout = cache(self._plan_passes)
        self._cache = cache(self._make_cache)
        shapes = [(rows,) for rows in graphs.row_buckets]
        self._step = graphs.compile("code predictor", self.step, shapes, self.example, kernels_only=True)

    def lone_code(self, code: int | None) -> list[int]:
        """A frame that has only a first code, or none. The other groups get their row of zeros."""
        first = len(self._tables[0]) - 1 if code is None else code
        return [first] + [self._vocabulary] * len(self._heads)

    def embed(self, frames: torch.Tensor) -> torch.Tensor:
        return self._kernels.embed(self._table, (frames + self._offsets).contiguous())

    def __call__(
        self, hidden: torch.Tensor, first: torch.Tensor, samplings: Sequence[Sampling], positions: Sequence[int]
    ) -> torch.Tensor:
        count = len(samplings)
        rows = self._graphs.rows(len(samplings))
        own = [predictor_sampling(is_greedy(sampling), sampling.seed, self._sampling) for sampling in samplings]
        padding = rows - count
        draws = plan_draws(own + own[:1] * padding, [*positions, *[0] * padding], self._vocabulary, hidden.device)
        opening = torch.cat([hidden, self._kernels.embed(self._tables[0], first)], 1)
        (others,) = self._step(pad_rows(opening, rows), *draws)
        return torch.cat([first[:, None], others.T[:count]], 1)

    def step(self, opening: torch.Tensor, *draws: torch.Tensor) -> tuple[torch.Tensor]:
        """From the two opening inputs of each row, side by side, to the codes after the first: (groups, rows)."""
        kernels = self._kernels
        rows = opening.shape[0]
        layout = self._layout(rows)
        codes = kernels.empty(len(self._heads), rows, dtype=torch.int64)
        for number, (head, (rotation, batch)) in enumerate(zip(self._heads, layout.passes, strict=True)):
            is_first_pass = number == 0
            x = opening.view(2 * rows, -1) if is_first_pass else kernels.embed(self._tables[number], codes[number - 1])
            if self._narrow:
                x = kernels.linear(x, self._narrow)
            self._decoder.run_layers(x, rotation, layout.cache, batch)
            if is_first_pass:
                # This picks each row's second position. A kernel does it, so that a CPU can record the step.
                x = kernels.embed(x, layout.second_positions)
            kernels.sample(self._decoder.logits(x, head), Draws(*draws), None, codes[number], number + 1)
        return (codes,)

    def example(self, rows: int) -> tuple[Any, ...]:
        device = self._kernels.device
        samplings = [predictor_sampling(row % 4 == 3, secrets.randbits(32), self._sampling) for row in range(rows)]
        opening = torch.randn(rows, 2 * self._table.shape[1], device=device, dtype=self._kernels.dtype)
        return opening, *plan_draws(samplings, range(rows), self._vocabulary, device)

    def _plan_passes(self, rows: int) -> _Passes:
        device = self._kernels.device
        blocks = blocks_for(len(self._tables))
        passes = []
        for end in range(2, len(self._tables) + 1):
            start = 0 if end == 2 else end - 1
            rotation = self._decoder.encode_positions(counted([*range(start, end)] * rows))
            extents = [(range(row * blocks, (row + 1) * blocks), start, end) for row in range(rows)]
            passes.append((upload(rotation, device, np.float32), paged_batch(extents, device)))
        # Batch sizes up to the same power of two share a cache.
        shared = self._cache(blocks << (rows - 1).bit_length())
        return _Passes(shared, passes, upload(range(1, 2 * rows, 2), device))

    def _make_cache(self, blocks: int) -> Sequence[torch.Tensor]:
        shape = cache_shape(self._decoder, blocks)
        return torch.zeros(shape, device=self._kernels.device, dtype=self._kernels.dtype).unbind()
