"""One step of a decoder over many sequences: embeddings in, choices out. Thinkers and talkers share it."""

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, Protocol

import numpy as np
import torch

from ray_omni.common.errors import NumericalError
from ray_omni.engines.settings import EngineSettings
from ray_omni.engines.torch.batch import Extent, counted
from ray_omni.engines.torch.blocks import BLOCK_SIZE
from ray_omni.engines.torch.decoder import Decoder
from ray_omni.engines.torch.graphs import Graphs, pad_rows
from ray_omni.engines.torch.kv_cache import KvCache
from ray_omni.engines.torch.scheduler import Scheduler, Seq, Span
from ray_omni.engines.torch.step_shapes import StepShapes
from ray_omni.engines.torch.transfer import Download, upload
from ray_omni.kernels.operands import Batch
from ray_omni.pipeline.faults import isolate

#: Prompts of these lengths reach every variant of the kernels that single steps do not.
_WARM_UP_LENGTHS = (9, 40, 300)


class SeqOwner(Protocol):
    """The owner of the sequences. Only `advance` and `fail` change them."""

    def embed(self, spans: Sequence[Span], last: torch.Tensor | None) -> tuple[torch.Tensor, Sequence[torch.Tensor]]:
        """The spans' inputs, one after another, and the decoder's `deepstack`.

        If `last` is given, each span is one position, whose input follows from that row of the last step's choices.
        """

    def is_due(self, span: Span) -> bool:
        """Whether the span ends where its sequence samples."""

    def choose(self, spans: Sequence[Span], hidden: torch.Tensor) -> torch.Tensor:
        """What spans that are due sample from their last hidden states: (spans, n), on the device."""

    def can_follow(self, span: Span) -> bool:
        """Whether all that the next position needs is known, but for what this span samples."""

    def guesses(self, span: Span) -> list[int]:
        """The tokens that are likely to follow this one position. `embed` may then be asked for them, one span each."""

    def advance(self, seq: Seq, chosen: list[int] | None) -> None: ...

    def fail(self, seq: Seq, error: Exception) -> None: ...


@dataclass
class _LaunchedStep:
    """A step that the device has been given."""

    spans: Sequence[Span]
    #: The indices of the spans that sample a token.
    due: list[int]
    #: What those sampled, on the device.
    chosen: torch.Tensor
    #: What the host needs, in one copy. It is the sum of each span's last hidden state, which shows a NaN, and then
    #: `chosen`. The sums are floats seen as integers.
    results: Download
    #: If all its spans are of one sequence: the tokens that were guessed as the inputs of those after the first.
    guesses: Sequence[int] = ()

    def read(self) -> tuple[list[float], dict[int, list[int]]]:
        """Wait for the step. Gives the sums, and by a span's index what it sampled."""
        results = self.results.wait().numpy()
        sums = results[: len(self.spans)].astype(np.int32).view(np.float32)
        choices = results[len(self.spans) :].reshape(self.chosen.shape)
        return sums.tolist(), dict(zip(self.due, choices.tolist(), strict=True))


class Runner:
    def __init__(
        self, decoder: Decoder, pool: EngineSettings, context: int, graphs: Graphs, capture_layer: int | None = None
    ) -> None:
        self.decoder = decoder
        self.graphs = graphs
        self._kernels = decoder.kernels
        self.cache = KvCache(decoder, pool, context, keeps_hidden_states=capture_layer is not None)
        self.scheduler = Scheduler(self.cache.blocks, pool.max_batch_tokens, pool.prefix_caching)
        self.scheduler.export = self.cache.export
        self.context = min(context, self.cache.blocks * BLOCK_SIZE)
        #: Whether to launch a step before reading the results of the last. On a CPU, nothing would overlap.
        self.looks_ahead = self._kernels.device.type != "cpu"
        #: The step that was launched early, and whose results are not yet read.
        self._ahead: _LaunchedStep | None = None
        #: How many tokens took no step of their own, since they had been guessed.
        self.guessed_tokens = 0
        self._capture_layer = capture_layer
        self._record = self._kernels.recorder() if decoder.kernels_only and not graphs.pads else None
        self.shapes = StepShapes(decoder, self.cache, graphs, self.context, pool.max_batch_tokens)
        for length in _WARM_UP_LENGTHS:
            self._kernels.warm_up(partial(self._forward_example, length))
        # The larger graphs come first, so that the others fit in their memory.
        sizes = [(tokens,) for tokens in self.shapes.prompt_buckets]
        self._prefill = graphs.compile("prompt step", self._forward, sizes, self.shapes.prompt_example)
        sizes = [(rows,) for rows in graphs.row_buckets]
        self._decode = graphs.compile(
            "decode step", self._forward, sizes, self.shapes.example, kernels_only=decoder.kernels_only
        )

    def step(self, runnable: Sequence[Seq], owner: SeqOwner) -> Sequence[Span]:
        """Compute one batch of these sequences, give the results to `owner`, and return the batch."""
        if ahead := self._ahead:
            self._ahead = None
            self._finish(ahead, runnable, owner)
            return ahead.spans
        spans = self.scheduler.schedule(runnable)
        isolate(
            spans,
            lambda some: self._finish(self._launch_with_guesses(some, owner), runnable, owner),
            lambda span, error: owner.fail(span.seq, error),
        )
        if runnable and not spans:
            time.sleep(0.002)  # All wait for blocks that a stalled sequence will soon lose.
        return spans

    def stats(self) -> dict[str, Any]:
        scheduler = self.scheduler
        return self.graphs.stats() | {
            "kv_blocks_used": scheduler.pool.used,
            "kv_blocks_total": scheduler.pool.total,
            "computed_tokens": scheduler.computed_tokens,
            "cached_tokens": scheduler.cached_tokens,
            "guessed_tokens": self.guessed_tokens,
            "preemptions": scheduler.preemptions,
        }

    def _launch_with_guesses(self, spans: Sequence[Span], owner: SeqOwner) -> _LaunchedStep:
        """A lone decoding sequence also computes the positions that its owner can guess."""
        if len(spans) > 1 or not spans[0].seq.is_decoding:
            return self._launch(spans, owner)
        guesses = owner.guesses(spans[0])
        extended = list(spans)
        for _ in guesses:
            extended += self.scheduler.follow(extended[-1:])
        step = self._launch(extended, owner)
        step.guesses = guesses[: len(extended) - 1]
        return step

    def _launch(self, spans: Sequence[Span], owner: SeqOwner, last: torch.Tensor | None = None) -> _LaunchedStep:
        for seq, start, _ in spans:
            if seq.prefilled and seq.computed < start and last is None:
                self.cache.load(seq, start)
        hidden = self._last_states(spans, *owner.embed(spans, last))
        sums = hidden.sum(-1, dtype=torch.float32).view(torch.int32)
        due = [index for index, span in enumerate(spans) if owner.is_due(span)]
        if not due:
            return _LaunchedStep(spans, due, sums[:0], Download(sums))
        chosen = owner.choose([spans[index] for index in due], self._select(hidden, due))
        return _LaunchedStep(spans, due, chosen, Download(torch.cat([sums, chosen.flatten()])))

    def _finish(self, step: _LaunchedStep, runnable: Sequence[Seq], owner: SeqOwner) -> None:
        # While the batch stays the same, the device gets its next step before the host waits for this one.
        is_steady = len(step.due) == len(runnable) and set(runnable) == {span.seq for span in step.spans}
        if self.looks_ahead and is_steady:
            self._launch_ahead(step, owner)
        sums, chosen = step.read()
        for number, span in enumerate(step.spans):
            if self.scheduler.seqs.get(span.seq.key) is not span.seq:
                continue  # It ended after this step was launched.
            if step.guesses and number:
                # The span counts only if the one before it was taken, and drew the token that was guessed for it.
                if span.seq.computed != span.start or chosen[number - 1][0] != step.guesses[number - 1]:
                    break
                self.guessed_tokens += 1
            if not math.isfinite(sums[number]):
                owner.fail(span.seq, NumericalError("The model's state for this request is not a number."))
                continue
            self.scheduler.commit(span)
            try:
                owner.advance(span.seq, chosen.get(number))
            except Exception as error:
                owner.fail(span.seq, error)

    def _launch_ahead(self, step: _LaunchedStep, owner: SeqOwner) -> None:
        if not all(map(owner.can_follow, step.spans)):
            return
        if spans := self.scheduler.follow(step.spans):
            # If this fails, it is tried again as an ordinary step, which finds the request at fault.
            with suppress(Exception):
                self._ahead = self._launch(spans, owner, step.chosen)

    def _last_states(self, spans: Sequence[Span], x: torch.Tensor, deepstack: Sequence[torch.Tensor]) -> torch.Tensor:
        """Run the decoder, and return the hidden state at the last position of each span."""
        tokens = x.shape[0]
        extents: list[Extent] = [(seq.blocks, start, end) for seq, start, end in spans]
        decodes = tokens == len(spans) and not deepstack
        batch = self.shapes.decode_batch(extents) if decodes else self.shapes.prompt_batch(extents)
        padded = len(batch.slot_mapping)
        padding = padded - tokens
        encoded = self.decoder.encode_positions(_positions(spans, padding), self._long_tokens(spans, padding))
        inputs = (pad_rows(x, padded), upload(encoded, self._kernels.device, np.float32), *batch)
        if decodes:
            hidden, *captured = self._decode(*inputs)
        elif deepstack:
            # A step with a picture has run the vision encoder, which takes far longer than these launches.
            hidden, *captured = self._forward(*inputs, deepstack=[pad_rows(plane, padded) for plane in deepstack])
        elif self._record:
            # A prompt's step is recorded to run just once, so that the threads wake once and share all of it.
            hidden, *captured = self._record(self._forward, inputs)()
        else:
            hidden, *captured = self._prefill(*inputs)
        if captured:
            self.cache.hidden_states[batch.slot_mapping] = captured[0]
        span_ends = accumulate(span.end - span.start for span in spans)
        return self._select(hidden[:tokens], [end - 1 for end in span_ends])

    def _long_tokens(self, spans: Sequence[Span], padding: int) -> np.ndarray | bool:
        """Which of the step's tokens take LongRoPE's long rotation."""
        if self.decoder.long_rope_threshold is None:
            return False
        flags = [seq.takes_long_rope for seq, start, end in spans for _ in range(start, end)]
        return np.array(flags + [False] * padding)

    def _forward(
        self, x: torch.Tensor, positions: torch.Tensor, *batch: Any, deepstack: Sequence[torch.Tensor] = ()
    ) -> tuple[torch.Tensor, ...]:
        states = self.decoder(x, positions, self.cache.layers, Batch(*batch), self._capture_layer, deepstack)
        return states[:1] if self._capture_layer is None else states

    def _select(self, rows: torch.Tensor, numbers: list[int]) -> torch.Tensor:
        return rows if len(numbers) == rows.shape[0] else self._kernels.embed(rows, upload(numbers, rows.device))

    def _forward_example(self, length: int) -> None:
        self._forward(*self.shapes.example(1, length))


def _positions(spans: Sequence[Span], padding: int) -> np.ndarray:
    """The rotary position of each token of a step, as (3, tokens)."""
    counting = [seq.shift + index for seq, start, end in spans for index in range(start, end)]
    positions = counted(counting + [0] * padding)
    at = 0
    for seq, start, end in spans:
        if seq.positions is not None and start < seq.positions.shape[1]:
            # A long prompt's positions are read-only in the object store, so NumPy needs a copy.
            given = seq.positions[:, start:end].clone().numpy()
            positions[:, at : at + given.shape[1]] = given
        at += end - start
    return positions
