"""One step of a decoder over many sequences: embeddings in, hidden states out. Thinkers and talkers share it."""

import time
from collections.abc import Sequence
from itertools import accumulate, product
from typing import Protocol

import torch

from ray_omni.engines.torch.attention import Group, PagedAttention
from ray_omni.engines.torch.blocks import BLOCK_SIZE, blocks_for
from ray_omni.engines.torch.decoder import Decoder
from ray_omni.engines.torch.graphs import Graphs, pad_rows
from ray_omni.engines.torch.kv_cache import KvCache
from ray_omni.engines.torch.scheduler import Scheduler, Seq, Span
from ray_omni.pipeline.errors import NumericalError
from ray_omni.pipeline.faults import isolate
from ray_omni.pipeline.settings import Pool

#: The table widths that have graphs. Longer sequences run eagerly.
_BLOCK_BUCKETS = (256, 128, 64, 32, 16)
#: Attention pads a group to its longest member. Past this many wasted blocks, a new group is cheaper.
_PADDING_BLOCKS = {"cpu": 128}
_ACCELERATOR_PADDING_BLOCKS = 8192


class Driver(Protocol):
    """The owner of the sequences."""

    def embed(self, spans: Sequence[Span]) -> tuple[torch.Tensor, Sequence[torch.Tensor]]:
        """The spans' inputs, one after another, and the decoder's `boosts`."""

    def choose(self, spans: Sequence[Span], hidden: torch.Tensor) -> Sequence[list[int] | None]:
        """What each span samples from its last hidden state, or None if it is not its turn. Changes nothing."""

    def advance(self, seq: Seq, chosen: list[int] | None) -> None: ...

    def fail(self, seq: Seq, error: Exception) -> None: ...


class Runner:
    def __init__(self, decoder: Decoder, pool: Pool, context: int, graphs: Graphs, tap: int | None = None) -> None:
        self.decoder = decoder
        self.cache = KvCache(decoder, pool, context, keep_rows=tap is not None)
        self.scheduler = Scheduler(self.cache.blocks, pool.max_batch_tokens, pool.prefix_caching)
        self.context = min(context, self.cache.blocks * BLOCK_SIZE)
        self.graphs = graphs
        self._tap = tap
        self._padding = _PADDING_BLOCKS.get(decoder.device.type, _ACCELERATOR_PADDING_BLOCKS)
        shapes = product(graphs.row_buckets, _BLOCK_BUCKETS)
        self._decode = graphs.compile("decode step", self.decode_step, shapes, self.decode_example)

    def step(self, runnable: Sequence[Seq], driver: Driver) -> None:
        spans, fresh_blocks = self.scheduler.schedule(runnable)
        self.cache.clear(fresh_blocks)
        # Single steps first and by length, so that each attention group is one run of tokens.
        spans.sort(key=lambda span: (span.end - span.start, span.end))
        isolate(spans, lambda some: self._run(some, driver), lambda span, error: driver.fail(span.seq, error))
        if runnable and not spans:
            time.sleep(0.002)  # All wait for blocks that a stalled sequence will soon lose.

    def stats(self) -> dict[str, int]:
        scheduler = self.scheduler
        return {
            "kv_blocks_used": scheduler.pool.used,
            "kv_blocks_total": scheduler.pool.total,
            "computed_tokens": scheduler.computed_tokens,
            "cached_tokens": scheduler.cached_tokens,
            "preemptions": scheduler.preemptions,
            "graph_replays": self.graphs.replayed,
        }

    def decode_step(
        self, x: torch.Tensor, positions: torch.Tensor, table: torch.Tensor, indices: torch.Tensor
    ) -> tuple[torch.Tensor]:
        """One token for each row, in fixed shapes."""
        return (self._forward(x, positions.T, [Group(table, indices)], ()),)

    def decode_example(self, rows: int, blocks: int) -> tuple[torch.Tensor, ...]:
        device, owners = self.decoder.device, min(rows, self.cache.blocks)
        self.cache.kv[:, 1 : owners + 1].normal_()
        x = torch.randn(owners, self.decoder.width, device=device, dtype=self.decoder.dtype)
        table = torch.arange(1, owners + 1, device=device)[:, None].repeat(1, blocks)
        indices = torch.randint(blocks * BLOCK_SIZE, (owners, 1), device=device)
        return tuple(pad_rows(part, rows) for part in (x, indices.float().repeat(1, 3), table, indices))

    def _run(self, spans: Sequence[Span], driver: Driver) -> None:
        for seq, start, _ in spans:
            if seq.computed < start:
                self.cache.load(seq, start)
        hidden = self._last_states(spans, *driver.embed(spans))
        chosen = driver.choose(spans, hidden)
        healthy = hidden.sum(-1, dtype=torch.float32).isfinite().tolist()
        for span, choice, is_healthy in zip(spans, chosen, healthy, strict=True):
            if not is_healthy:
                driver.fail(span.seq, NumericalError("The model's state for this request is not a number."))
                continue
            self.scheduler.commit(span)
            try:
                driver.advance(span.seq, choice)
            except Exception as error:
                driver.fail(span.seq, error)

    def _last_states(self, spans: Sequence[Span], x: torch.Tensor, boosts: Sequence[torch.Tensor]) -> torch.Tensor:
        positions = _positions(spans).to(x.device)
        members = self._group(spans)
        if len(members) == 1 and len(spans) == x.shape[0] and not boosts:
            group = _tabulate(spans, x.device, _BLOCK_BUCKETS if self.graphs.row_buckets else ())
            rows = self.graphs.rows(len(spans))
            return self._decode(*(pad_rows(part, rows) for part in (x, positions.T, *group)))[0][: len(spans)]
        hidden = self._forward(x, positions, [_tabulate(some, x.device) for some in members], boosts)
        return hidden[[end - 1 for end in accumulate(span.end - span.start for span in spans)]]

    def _forward(
        self, x: torch.Tensor, positions: torch.Tensor, groups: list[Group], boosts: Sequence[torch.Tensor]
    ) -> torch.Tensor:
        attention = PagedAttention(self.cache.layers, groups)
        hidden, tapped = self.decoder(x, positions, attention, self._tap, boosts)
        if self._tap is not None:
            self.cache.rows.index_copy_(0, attention.slots, tapped)
        return hidden

    def _group(self, spans: Sequence[Span]) -> list[list[Span]]:
        groups: list[list[Span]] = []
        for span in spans:
            last = groups[-1] if groups else []
            waste = sum(span.end - member.end for member in last) // BLOCK_SIZE
            if last and span.end - span.start == last[0].end - last[0].start and waste <= self._padding:
                last.append(span)
            else:
                groups.append([span])
        return groups


def _tabulate(spans: Sequence[Span], device: torch.device, widths: Sequence[int] = ()) -> Group:
    needed = blocks_for(max(span.end for span in spans))
    width = min((width for width in widths if width >= needed), default=needed)
    table = [(span.seq.blocks + [0] * width)[:width] for span in spans]
    indices = [list(range(span.start, span.end)) for span in spans]
    return Group(torch.tensor(table, device=device), torch.tensor(indices, device=device))


def _positions(spans: Sequence[Span]) -> torch.Tensor:
    counted = [seq.shift + index for seq, start, end in spans for index in range(start, end)]
    positions = torch.tensor([counted] * 3, dtype=torch.float32)
    at = 0
    for seq, start, end in spans:
        if seq.positions is not None and start < seq.positions.shape[1]:
            given = seq.positions[:, start:end]
            positions[:, at : at + given.shape[1]] = given
        at += end - start
    return positions
