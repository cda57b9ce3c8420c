"""Chooses what each step computes: continuous batching, chunked prefill, prefix hits and preemption."""

import hashlib
import time
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from ray_omni.engines.base import Prefilled
from ray_omni.engines.torch.blocks import BLOCK_SIZE, BlockPool, blocks_for

#: A sequence that has been unable to move for this long gives its blocks to any other, so stages cannot deadlock.
STALLED_S = 0.5


@dataclass(eq=False)
class Seq:
    key: str
    #: How many positions have a known input. It grows as tokens are sampled, or as an earlier stage sends more.
    length: int
    #: M-RoPE positions (3, n) of the first n tokens. Later tokens count on from the last of them.
    positions: torch.Tensor | None = None
    #: The prefix cache's key for each prompt position. Equal keys mean equal inputs.
    identity: list[int] = field(default_factory=list)
    prefilled: Prefilled | None = None

    computed: int = 0
    blocks: list[int] = field(default_factory=list)
    digests: list[bytes] = field(default_factory=list)
    last_runnable: float = 0.0

    def __post_init__(self) -> None:
        self.shift = 0.0 if self.positions is None else float(self.positions.max()) + 1 - self.positions.shape[1]

    def slot(self, position: int) -> int:
        return self.blocks[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE

    def digest(self, block: int) -> bytes:
        """Names everything up to the end of a block."""
        for index in range(len(self.digests), block + 1):
            content = array("q", self.identity[index * BLOCK_SIZE : (index + 1) * BLOCK_SIZE]).tobytes()
            self.digests.append(hashlib.blake2b(b"".join(self.digests[-1:]) + content, digest_size=16).digest())
        return self.digests[block]


class Span(NamedTuple):
    seq: Seq
    start: int
    end: int


class Scheduler:
    def __init__(self, blocks: int, max_batch_tokens: int, prefix_caching: bool) -> None:
        self.pool = BlockPool(blocks)
        #: In order of arrival. The latest are preempted first.
        self.seqs: dict[str, Seq] = {}
        self.preemptions = self.cached_tokens = self.computed_tokens = 0
        self._max_batch_tokens = max_batch_tokens
        self._prefix_caching = prefix_caching

    def add(self, seq: Seq) -> None:
        self.seqs[seq.key] = seq

    def remove(self, key: str) -> None:
        if seq := self.seqs.pop(key, None):
            self._free(seq)

    def schedule(self, runnable: Sequence[Seq]) -> list[Span]:
        """The step's spans. Running streams come before new prompts."""
        now = time.monotonic()
        for seq in runnable:
            seq.last_runnable = now
        waiting = [seq for seq in self.seqs.values() if seq.last_runnable == now and seq.computed < seq.length]
        spans: dict[str, Span] = {}
        budget = self._max_batch_tokens
        for seq in sorted(waiting, key=lambda seq: not seq.blocks or seq.length - seq.computed > 1):
            if not budget:
                break
            admitting = not seq.blocks
            if admitting:
                self._share_prefix(seq)
            if not self._make_room(seq, spans, now):
                if admitting:
                    self._free(seq)
                    # Smaller, later prompts must not starve this one.
                    break
                continue
            if admitting:
                self.cached_tokens += seq.computed
            seq.blocks += [self.pool.take() for _ in range(blocks_for(seq.length) - len(seq.blocks))]
            start = max(seq.computed, len(seq.prefilled["kv"][0])) if seq.prefilled else seq.computed
            spans[seq.key] = span = Span(seq, start, min(seq.length, start + budget))
            budget -= span.end - span.start
        return list(spans.values())

    def follow(self, spans: Sequence[Span]) -> list[Span]:
        """The position after each of these spans, or none if that would need a preemption."""
        full = [seq for seq, _, end in spans if end == len(seq.blocks) * BLOCK_SIZE]
        if len(full) > self.pool.free:
            return []
        for seq in full:
            seq.blocks.append(self.pool.take())
        now = time.monotonic()
        for span in spans:
            span.seq.last_runnable = now
        return [Span(seq, end, end + 1) for seq, _, end in spans]

    def commit(self, span: Span) -> None:
        seq = span.seq
        if self._prefix_caching:
            for block in range(seq.computed // BLOCK_SIZE, min(span.end, len(seq.identity)) // BLOCK_SIZE):
                self.pool.publish(seq.blocks[block], seq.digest(block))
        self.computed_tokens += span.end - span.start
        seq.computed = span.end

    def preempt(self, seq: Seq) -> None:
        """The sequence keeps its inputs, and computes them again when there is room."""
        self.preemptions += 1
        self._free(seq)

    def _free(self, seq: Seq) -> None:
        self.pool.release(seq.blocks)
        seq.blocks, seq.computed = [], 0

    def _share_prefix(self, seq: Seq) -> None:
        # The last position is always computed, for its logits.
        for index in range(min(seq.length - 1, len(seq.identity)) // BLOCK_SIZE):
            if (block := self.pool.share(seq.digest(index))) is None:
                break
            seq.blocks.append(block)
        seq.computed = len(seq.blocks) * BLOCK_SIZE

    def _make_room(self, seq: Seq, scheduled: dict[str, Span], now: float) -> bool:
        needed = blocks_for(seq.length) - len(seq.blocks)
        if needed <= self.pool.free:
            return True
        everyone = list(self.seqs.values())
        stalled = [other for other in everyone if now - other.last_runnable > STALLED_S]
        younger = everyone[: everyone.index(seq) : -1]
        victims = [other for other in dict.fromkeys(stalled + younger) if other.blocks and other.key not in scheduled]
        if needed <= self.pool.free + sum(len(victim.blocks) for victim in victims):
            for victim in victims:
                if needed > self.pool.free:
                    self.preempt(victim)
        return needed <= self.pool.free
