"""Chooses what each step computes: continuous batching, chunked prefill, prefix hits and preemption."""

import hashlib
import time
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

import torch

from ray_omni.engines.base import Prefilled
from ray_omni.engines.torch.blocks import BLOCK_SIZE, BlockPool, blocks_for

#: A sequence that has been unable to move for this long gives its blocks to any other, so stages cannot deadlock.
STALLED_S = 0.5
#: Beside running streams, a prompt this long is computed in chunks that take about `PACED_STEP_S`, which is less
#: than a frame of speech lasts.
LONG_PROMPT = 256
PACED_STEP_S = 0.06
#: With no stream running, its chunks take about this long. A request that arrives has to wait for the step to end.
LONGEST_STEP_S = 0.4
_LEAST_PACED_TOKENS = 32


@dataclass(eq=False)
class Seq:
    key: str
    #: How many positions have a known input. It grows as tokens are sampled, or as an earlier stage sends more.
    length: int
    #: M-RoPE positions (3, n) of the first n tokens. Later tokens count on from the last of them.
    positions: torch.Tensor | None = None
    #: The prefix cache's key for each prompt position. Equal keys mean equal inputs.
    identity: list[int] = field(default_factory=list)
    #: What a prefill pool computed, while it is not in the sequence's blocks.
    prefilled: Prefilled | None = None
    #: Whether it takes LongRoPE's long rotation, which gives other keys and values for the same inputs.
    takes_long_rope: bool = False

    #: How many positions are in the KV cache.
    computed: int = 0
    #: The shortest prefix hit of any of its admissions. After a preemption, it also finds the blocks that it wrote.
    cached: int | None = None
    blocks: list[int] = field(default_factory=list)
    #: The digest of each whole block, as far as they have been asked for.
    digests: list[bytes] = field(default_factory=list)
    #: When it last could move, on the monotonic clock.
    last_runnable: float = 0.0

    def __post_init__(self) -> None:
        self.prefilled_length = len(self.prefilled["kv"][0]) if self.prefilled else 0
        #: After the given `positions`, a token's rotary position is its index plus this.
        self.shift = 0.0
        if self.positions is not None:
            self.shift = float(self.positions.max()) + 1 - self.positions.shape[1]

    @property
    def remaining(self) -> int:
        return self.length - self.computed

    @property
    def is_decoding(self) -> bool:
        return bool(self.blocks) and self.remaining <= 1

    def slot(self, position: int) -> int:
        return self.blocks[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE

    def digest(self, block: int) -> bytes:
        """A digest of all the inputs up to the end of a block, by which the prefix cache knows that block."""
        for index in range(len(self.digests), block + 1):
            content = array("q", self.identity[index * BLOCK_SIZE : (index + 1) * BLOCK_SIZE]).tobytes()
            before = self.digests[-1] if self.digests else bytes([self.takes_long_rope])
            self.digests.append(hashlib.blake2b(before + content, digest_size=16).digest())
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
        self.preemptions = 0
        self.cached_tokens = 0
        self.computed_tokens = 0
        #: Copies a sequence's first positions out of its blocks.
        self.export: Callable[[Seq, int], Prefilled] | None = None
        self._max_batch_tokens = max_batch_tokens
        self._prefix_caching = prefix_caching
        #: How many tokens of long prompts a step may have while any stream is running.
        self._paced_tokens = _LEAST_PACED_TOKENS
        #: How many it may have otherwise.
        self._unhurried_tokens = max_batch_tokens
        #: When the step was scheduled, until its time has been measured.
        self._scheduled_at: float | None = None
        #: How many tokens of the step are from prompts.
        self._prompt_tokens = 0
        #: How many of those are from long prompts.
        self._long_tokens = 0
        #: How long the last step with no prompt took.
        self._decode_step_s = 0.0

    def add(self, seq: Seq) -> None:
        self.seqs[seq.key] = seq

    def remove(self, key: str) -> None:
        if seq := self.seqs.pop(key, None):
            self._free(seq)

    def schedule(self, runnable: Sequence[Seq]) -> list[Span]:
        """The step's spans: running streams first, and then prompts."""
        now = time.monotonic()
        self._scheduled_at = now
        for seq in runnable:
            seq.last_runnable = now
        waiting = [seq for seq in self.seqs.values() if seq.last_runnable == now and seq.remaining > 0]
        spans: dict[str, Span] = {}
        budget = self._max_batch_tokens
        decoding = [seq for seq in waiting if seq.is_decoding]
        for seq in decoding[:budget]:
            budget -= self._take(seq, 1, spans, now)
        self._prompt_tokens = 0
        self._long_tokens = 0
        if prompts := [seq for seq in waiting if not seq.is_decoding and seq.key not in spans]:
            self._schedule_prompts(prompts, budget, spans, now)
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
        """Record that a span has been computed, and offer the blocks that it filled to the prefix cache."""
        seq = span.seq
        if self._prefix_caching:
            for block in range(seq.computed // BLOCK_SIZE, min(span.end, len(seq.identity)) // BLOCK_SIZE):
                self.pool.publish(seq.blocks[block], seq.digest(block))
        if self._scheduled_at is not None:
            self._pace(max(time.monotonic() - self._scheduled_at, 1e-6))
            self._scheduled_at = None
        self.computed_tokens += span.end - span.start
        seq.computed = span.end
        seq.prefilled = None

    def preempt(self, seq: Seq) -> None:
        """The sequence keeps its inputs, and computes them again when there is room.

        What it was handed is swapped out instead, since only the prefill pool may have the inputs for that.
        """
        self.preemptions += 1
        if seq.prefilled_length and not seq.prefilled and self.export:
            seq.prefilled = self.export(seq, seq.prefilled_length)
        self._free(seq)

    def switch_to_long_rope(self, seq: Seq) -> None:
        """Drop all that was computed with the short rotation. The sequence is then computed again from its start."""
        self._free(seq)
        seq.takes_long_rope = True
        seq.digests = []
        seq.prefilled = None
        seq.prefilled_length = 0

    def _schedule_prompts(self, prompts: list[Seq], budget: int, spans: dict[str, Span], now: float) -> None:
        """Prompts go in order of arrival. But much shorter ones pass the first, with up to half of the budget."""
        first, *later = prompts
        short = sorted((seq for seq in later if 2 * seq.remaining < first.remaining), key=lambda seq: seq.remaining)
        # Once the first prompt waits only for the blocks of later sequences, no more are admitted, so it cannot starve.
        first_is_due = not first.blocks and self._fits_without_later(first, now)
        passing_budget = 0 if first_is_due else budget // 2
        has_streams = any(seq.is_decoding for seq in self.seqs.values())
        long_budget = self._paced_tokens if has_streams else self._unhurried_tokens

        for seq in short:
            taken = self._take_prompt(seq, passing_budget, long_budget // 2, spans, now)
            passing_budget -= taken
            budget -= taken
        for seq in prompts:
            must_wait = first_is_due and not first.blocks and not seq.blocks and seq is not first
            if not must_wait and seq.key not in spans:
                budget -= self._take_prompt(seq, budget, long_budget, spans, now)

    def _take_prompt(self, seq: Seq, budget: int, long_budget: int, spans: dict[str, Span], now: float) -> int:
        """Schedule a chunk of a prompt, and return its length. All long prompts of a step share `long_budget`."""
        is_long = seq.length > LONG_PROMPT
        if is_long:
            budget = min(budget, long_budget - self._long_tokens)
        if budget <= 0:
            return 0
        taken = self._take(seq, budget, spans, now)
        self._prompt_tokens += taken
        if is_long:
            self._long_tokens += taken
        return taken

    def _pace(self, step_s: float) -> None:
        """Size the next chunk by the step just taken. Where decoding alone is slow, prompts still get as much time."""
        if not self._prompt_tokens:
            self._decode_step_s = step_s
        elif self._long_tokens:
            wanted_s = max(PACED_STEP_S, 2 * self._decode_step_s)
            self._paced_tokens = max(_LEAST_PACED_TOKENS, int(self._prompt_tokens * wanted_s / step_s))
            self._unhurried_tokens = max(self._paced_tokens, int(self._prompt_tokens * LONGEST_STEP_S / step_s))

    def _fits_without_later(self, seq: Seq, now: float) -> bool:
        """Whether the sequence would have room if only earlier ones that are not stalled held blocks."""
        earlier = takewhile(lambda other: other is not seq, self.seqs.values())
        held = {block for other in earlier if now - other.last_runnable <= STALLED_S for block in other.blocks}
        return blocks_for(seq.length) + len(held) <= self.pool.total

    def _take(self, seq: Seq, most: int, spans: dict[str, Span], now: float) -> int:
        """Give a sequence its blocks and a span, if there is room. Returns the span's length."""
        admitting = not seq.blocks
        if admitting:
            self._share_prefix(seq)
        if not self._make_room(seq, spans, now):
            if admitting:
                self._free(seq)
            return 0
        if admitting:
            self.cached_tokens += seq.computed
            seq.cached = seq.computed if seq.cached is None else min(seq.cached, seq.computed)
        seq.blocks += [self.pool.take() for _ in range(blocks_for(seq.length) - len(seq.blocks))]
        start = max(seq.computed, seq.prefilled_length)
        end = min(seq.length, start + most)
        spans[seq.key] = Span(seq, start, end)
        return end - start

    def _free(self, seq: Seq) -> None:
        self.pool.release(seq.blocks)
        seq.blocks = []
        seq.computed = 0

    def _share_prefix(self, seq: Seq) -> None:
        # The last position is always computed, for its logits.
        for index in range(min(seq.length - 1, len(seq.identity)) // BLOCK_SIZE):
            if (block := self.pool.share(seq.digest(index))) is None:
                break
            seq.blocks.append(block)
        seq.computed = len(seq.blocks) * BLOCK_SIZE

    def _make_room(self, seq: Seq, scheduled: dict[str, Span], now: float) -> bool:
        """Preempt stalled sequences and then younger ones, if that frees the blocks that this one needs."""
        needed = blocks_for(seq.length) - len(seq.blocks)
        if needed <= self.pool.free:
            return True
        everyone = list(self.seqs.values())
        stalled = [other for other in everyone if now - other.last_runnable > STALLED_S]
        younger = everyone[everyone.index(seq) + 1 :]
        candidates = dict.fromkeys([*stalled, *reversed(younger)])
        victims = [other for other in candidates if other.blocks and other.key not in scheduled]
        if needed <= self.pool.free + sum(len(victim.blocks) for victim in victims):
            for victim in victims:
                if needed > self.pool.free:
                    self.preempt(victim)
        return needed <= self.pool.free
