"""Pads a decoder's steps to the few shapes that have a graph, and makes random steps of those shapes."""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ray_omni.engines.torch.batch import Extent, counted, paged_batch
from ray_omni.engines.torch.blocks import BLOCK_SIZE, blocks_for
from ray_omni.engines.torch.decoder import Decoder
from ray_omni.engines.torch.graphs import Graphs
from ray_omni.engines.torch.kv_cache import KvCache
from ray_omni.engines.torch.transfer import upload
from ray_omni.kernels.operands import Batch

#: A row that pads a batch: one position in the null block.
_PADDING: Extent = ([0], 0, 1)
#: A row with no token.
_EMPTY: Extent = ([], 0, 0)
#: Up to this many tokens a step is bound by reading its weights, and padding costs little.
_CHEAP_TOKENS = 256
#: The longest sequence in an example of a decode step.
_EXAMPLE_LENGTH = 320


def token_buckets(most: int) -> list[int]:
    """The sizes to which steps with a prompt are padded, largest first. Large ones lie closer together."""
    doubling = [1 << bit for bit in range(4, most.bit_length())]
    between = [size * 3 // 2 for size in doubling if size >= _CHEAP_TOKENS]
    return sorted({most, *(size for size in doubling + between if size < most)}, reverse=True)


class StepShapes:
    def __init__(self, decoder: Decoder, cache: KvCache, graphs: Graphs, context: int, max_batch_tokens: int) -> None:
        self._decoder = decoder
        self._cache = cache
        self._graphs = graphs
        self._device = decoder.kernels.device
        self._context = context
        most_tokens = min(max_batch_tokens, cache.blocks * BLOCK_SIZE)
        self.prompt_buckets = token_buckets(most_tokens) if graphs.pads else []
        #: A padded step with a prompt has a row for every request, and one more for the tokens that pad it.
        self._prompt_rows = graphs.row_buckets[0] + 1
        self._prompt_width = blocks_for(max(context, most_tokens))

    def decode_batch(self, extents: Sequence[Extent]) -> Batch:
        """The batch for one token of each sequence."""
        padding = self._graphs.rows(len(extents)) - len(extents)
        return paged_batch([*extents, *[_PADDING] * padding], self._device, blocks_for(self._context))

    def prompt_batch(self, extents: Sequence[Extent]) -> Batch:
        """The batch for any number of tokens of each sequence. Tokens that pad it come last, in the null block."""
        if not self.prompt_buckets:
            return paged_batch(extents, self._device)
        tokens = sum(end - start for _, start, end in extents)
        padded = min(bucket for bucket in self.prompt_buckets if bucket >= tokens)
        rows = list(extents)
        if padding := padded - tokens:
            rows.append(([0] * blocks_for(padding), 0, padding))
        rows += [_EMPTY] * (self._prompt_rows - len(rows))
        return paged_batch(rows, self._device, self._prompt_width)._replace(max_query_len=padded)

    def example(self, rows: int, steps: int = 1) -> tuple[Any, ...]:
        """A step's inputs: sequences of random lengths, over the first few blocks of the cache."""
        longest = min(self._context, _EXAMPLE_LENGTH)
        steps = min(steps, longest)
        blocks = min(self._cache.blocks, blocks_for(longest) + rows)
        self._cache.kv[:, : blocks + 1].normal_()
        extents: list[Extent] = []
        for row in range(rows):
            end = random.randint(steps, longest)
            # Rows share their prefix and write to a block each. Those that do not fit the cache are padding.
            block_table = [*range(1, blocks_for(end)), blocks_for(longest) + row]
            extents.append((block_table, end - steps, end) if block_table[-1] <= blocks else _PADDING)
        x, positions = self._random_inputs(extents)
        x[[extent is _PADDING for extent in extents for _ in range(extent[1], extent[2])]] = 0
        return x, positions, *paged_batch(extents, self._device, blocks_for(self._context))

    def prompt_example(self, tokens: int) -> tuple[Any, ...]:
        """The inputs of a step that has two prompts, whose lengths are random."""
        blocks = range(1, blocks_for(tokens) + 1)
        first_blocks = random.randrange(len(blocks))
        first_tokens = first_blocks * BLOCK_SIZE
        extents = [(blocks[:first_blocks], 0, first_tokens), (blocks[first_blocks:], 0, tokens - first_tokens)]
        return *self._random_inputs(extents), *self.prompt_batch(extents)

    def _random_inputs(self, extents: Sequence[Extent]) -> tuple[torch.Tensor, torch.Tensor]:
        """Embeddings and encoded positions for the tokens of these sequences."""
        decoder = self._decoder
        positions = [position % self._context for _, start, end in extents for position in range(start, end)]
        x = torch.randn(len(positions), decoder.width, device=self._device, dtype=decoder.kernels.dtype)
        return x, upload(decoder.encode_positions(counted(positions)), self._device, np.float32)
