"""The torch engine as a thinker's `Engine`."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from ray_omni.engines.base import EngineSpec, Generation, Output
from ray_omni.engines.torch.decoder import Decoder
from ray_omni.engines.torch.graphs import Graphs
from ray_omni.engines.torch.runner import Runner
from ray_omni.engines.torch.sampler import History, sample
from ray_omni.engines.torch.scheduler import Seq, Span
from ray_omni.pipeline.errors import HandoffError
from ray_omni.pipeline.messages import MediaItem


@dataclass(frozen=True)
class TextModel:
    decoder: Decoder
    context: int
    embed: Callable[[torch.Tensor], torch.Tensor]
    head: Callable[[torch.Tensor], torch.Tensor]
    #: A media item's embeddings, then its boosts: (1 + boosts, tokens, width).
    encode: Callable[[MediaItem], torch.Tensor] | None = None


@dataclass
class _Text:
    generation: Generation
    seq: Seq
    tokens: list[int]
    history: History
    rows_sent: int = 0
    #: By the item's place in the prompt. Dropped once past, and made again after a preemption.
    encoded: dict[int, torch.Tensor] = field(default_factory=dict)


class TorchEngine:
    def __init__(self, model: TextModel, spec: EngineSpec, graphs: Graphs) -> None:
        self.model = model
        self.runner = Runner(model.decoder, spec.pool, model.context, graphs, spec.tap)
        self.context = self.runner.context
        self._texts: dict[str, _Text] = {}
        self._outputs: list[Output] = []
        self._row_slots: list[tuple[Output, list[int]]] = []

    def add(self, generation: Generation) -> None:
        prompt = generation.prompt
        tokens = prompt.token_ids + generation.forced
        identity = list(tokens)
        for item in prompt.media:
            for index in item.indices:
                identity[index] = -1 - int.from_bytes(item.digest[:7], "little")
        length = len(tokens) - generation.prefill_only
        seq = Seq(generation.key, length, prompt.positions, identity, generation.prefilled)
        self._texts[seq.key] = _Text(generation, seq, tokens, History(prompt.token_ids, generation.forced))
        self.runner.scheduler.add(seq)

    def remove(self, key: str) -> None:
        self._texts.pop(key, None)
        self.runner.scheduler.remove(key)

    def step(self, runnable: Sequence[str]) -> list[Output]:
        self._outputs, self._row_slots = [], []
        self.runner.step([self._texts[key].seq for key in runnable], self)
        if self._row_slots:
            rows = self.runner.cache.read_rows([slot for _, slots in self._row_slots for slot in slots])
            parts = rows.split([len(slots) for _, slots in self._row_slots])
            for (output, _), part in zip(self._row_slots, parts, strict=True):
                output.rows = part
        return self._outputs

    def stats(self) -> dict[str, int]:
        return self.runner.stats()

    def close(self) -> None:
        pass

    # As the runner's driver.

    def embed(self, spans: Sequence[Span]) -> tuple[torch.Tensor, list[torch.Tensor]]:
        tokens = [token for seq, start, end in spans for token in self._texts[seq.key].tokens[start:end]]
        x = self.model.embed(torch.tensor(tokens, device=self.model.decoder.device))
        planes, at = [x], 0
        for seq, start, end in spans:
            text = self._texts[seq.key]
            for number, item in enumerate(text.generation.prompt.media):
                first, last = bisect_left(item.indices, start), bisect_left(item.indices, end)
                if first == last:
                    continue
                encoded = self._encode(text, number, item)
                planes += [torch.zeros_like(x) for _ in range(len(encoded) - len(planes))]
                places = torch.tensor(item.indices[first:last], device=x.device) + (at - start)
                for plane, values in zip(planes, encoded, strict=False):
                    plane[places] = values[first:last]
                if last == len(item.indices):
                    del text.encoded[number]
            at += end - start
        return x, planes[1:]

    def choose(self, spans: Sequence[Span], hidden: torch.Tensor) -> list[list[int] | None]:
        due = {
            row: text for row, span in enumerate(spans) if span.end == len((text := self._texts[span.seq.key]).tokens)
        }
        chosen: list[list[int] | None] = [None] * len(spans)
        if due:
            texts = due.values()
            tokens = sample(
                self.model.head(hidden if len(due) == len(spans) else hidden[list(due)]).float(),
                [text.generation.sampling for text in texts],
                [text.history for text in texts],
                [len(text.tokens) - len(text.generation.prompt.token_ids) for text in texts],
            )
            for row, token in zip(due, tokens.tolist(), strict=True):
                chosen[row] = [token]
        return chosen

    def advance(self, seq: Seq, chosen: list[int] | None) -> None:
        text, output = self._texts[seq.key], Output(seq.key)
        prompt = text.generation.prompt
        if not text.generation.prefill_only:
            wanted = prompt.row_positions[text.rows_sent : bisect_left(prompt.row_positions, seq.computed)]
            if prompt.answer_rows:
                answer_rows_sent = max(text.rows_sent - len(prompt.row_positions), 0)
                wanted += range(len(prompt.token_ids) + answer_rows_sent, seq.computed)
            if wanted:
                text.rows_sent += len(wanted)
                self._row_slots.append((output, [seq.slot(position) for position in wanted]))
        elif seq.computed == seq.length:
            output.prefilled = self.runner.cache.export(seq)
        if chosen:
            (output.token,) = chosen
            text.tokens += chosen
            seq.identity += chosen
            text.history.add(chosen[0])
            seq.length += 1
        self._outputs.append(output)

    def fail(self, seq: Seq, error: Exception) -> None:
        self._outputs.append(Output(seq.key, error=error))

    def _encode(self, text: _Text, number: int, item: MediaItem) -> torch.Tensor:
        if number not in text.encoded:
            assert self.model.encode
            encoded = self.model.encode(item)
            if encoded.shape[1] != len(item.indices):
                raise HandoffError(f"The {item.kind} gave {encoded.shape[1]} rows for {len(item.indices)} places.")
            text.encoded[number] = encoded
        return text.encoded[number]
