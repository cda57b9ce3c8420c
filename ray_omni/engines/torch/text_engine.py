"""The torch engine as a thinker's `Engine`."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ray_omni.common.errors import HandoffError
from ray_omni.engines.base import EngineSpec, Generation, Output
from ray_omni.engines.encoder_check import check_encoders
from ray_omni.engines.prompt import MediaItem
from ray_omni.engines.torch.drafter import Drafter
from ray_omni.engines.torch.graphs import Graphs
from ray_omni.engines.torch.runner import Runner
from ray_omni.engines.torch.sampler import History, Sampler, apply_masks, penalties, read_logprobs, with_logprobs
from ray_omni.engines.torch.scheduler import Seq, Span
from ray_omni.engines.torch.text_model import TextModel
from ray_omni.engines.torch.transfer import upload


@dataclass
class _TextSeq:
    generation: Generation
    seq: Seq
    tokens: list[int]
    history: History
    #: How many hidden states have been given to the stage.
    states_sent: int = 0
    #: The tokens that the running step takes to follow `tokens`.
    guesses: list[int] = field(default_factory=list)
    #: Encoder outputs by item index. Each is freed once prefilled, and recomputed after a preemption.
    encoded: dict[int, torch.Tensor] = field(default_factory=dict)

    def inputs(self, start: int, end: int) -> list[int]:
        """The tokens at these positions. A position past the known ones has a guess."""
        past_the_end = start - len(self.tokens)
        return self.tokens[start:end] if past_the_end < 0 else [self.guesses[past_the_end]]

    def unsent_state_positions(self) -> list[int]:
        """The computed positions whose hidden states the talker reads, and has not been given."""
        prompt = self.generation.prompt
        captured = prompt.captured_positions
        positions = captured[self.states_sent : bisect_left(captured, self.seq.computed)]
        if prompt.captures_answer:
            sent_of_answer = max(self.states_sent - len(captured), 0)
            positions += range(len(prompt.token_ids) + sent_of_answer, self.seq.computed)
        return positions


class TorchEngine:
    def __init__(self, model: TextModel, spec: EngineSpec, graphs: Graphs) -> None:
        self.model = model
        self._kernels = graphs.kernels
        if model.encode:
            check_encoders(spec.media_samples, model.encode)
        self.sampler = Sampler(self._kernels, model.head.outputs, spec.pool.max_requests)
        self.runner = Runner(model.decoder, spec.pool, model.context, graphs, spec.capture_layer)
        self.context = self.runner.context
        self._drafter = None
        if model.draft:
            self._drafter = Drafter(model.draft, spec.pool.model_copy(update={"kv_cache_tokens": self.context}))
        self._texts: dict[str, _TextSeq] = {}
        self._outputs: list[Output] = []
        self._masks: Mapping[str, bytes] = {}
        self._captured_slots: list[tuple[Output, list[int]]] = []

    def add(self, generation: Generation) -> None:
        prompt = generation.prompt
        tokens = prompt.token_ids + generation.forced
        # The prefix cache knows a position of media by a digest, which is negative so that it is no token's id.
        identity = list(tokens)
        for item in prompt.media:
            for index in item.indices:
                identity[index] = -1 - int.from_bytes(item.digest[:7], "little")
        # A prefill pool leaves the last position to the decode pool, which samples there.
        length = len(tokens) - 1 if generation.prefill_only else len(tokens)
        seq = Seq(generation.key, length, prompt.positions, identity, generation.prefilled)
        # A prefill pool chose the rotation by the prompt alone, and forced tokens may make the sequence long.
        seq.takes_long_rope = self._is_long(len(prompt.token_ids))
        generation = replace(generation, prefilled=None)  # Only the sequence keeps it, until it is loaded.
        history = History(lambda: tokens, len(prompt.token_ids), generation.banned)
        self._texts[seq.key] = _TextSeq(generation, seq, tokens, history)
        self.runner.scheduler.add(seq)
        self._update_rotation(seq)

    def remove(self, key: str) -> None:
        self._texts.pop(key, None)
        self.runner.scheduler.remove(key)
        if self._drafter:
            self._drafter.remove(key)

    def step(self, runnable: Sequence[str], masks: Mapping[str, bytes] | None = None) -> list[Output]:
        self._outputs = []
        self._captured_slots = []
        self._masks = masks or {}
        self.runner.step([self._texts[key].seq for key in runnable], self)
        if self._captured_slots:
            # The hidden states of all requests come to the host in one copy.
            all_slots = [slot for _, slots in self._captured_slots for slot in slots]
            hidden_states = self.runner.cache.read_hidden_states(all_slots)
            parts = hidden_states.split([len(slots) for _, slots in self._captured_slots])
            for (output, _), part in zip(self._captured_slots, parts, strict=True):
                output.hidden_states = part
        return self._outputs

    def stats(self) -> dict[str, Any]:
        return self.runner.stats()

    def close(self) -> None:
        pass

    # As the runner's `SeqOwner`.

    def embed(self, spans: Sequence[Span], last: torch.Tensor | None) -> tuple[torch.Tensor, list[torch.Tensor]]:
        if last is not None:
            return self._kernels.embed(self.model.embeddings, last[:, 0]), []
        tokens = [token for seq, start, end in spans for token in self._texts[seq.key].inputs(start, end)]
        x = self._kernels.embed(self.model.embeddings, upload(tokens, self._kernels.device))
        # The first plane is the decoder's input. A picture may add more, for its deepstack features.
        planes = [x]
        at = 0
        for seq, start, end in spans:
            text = self._texts[seq.key]
            for number, item in enumerate(text.generation.prompt.media):
                first = bisect_left(item.indices, start)
                stop = bisect_left(item.indices, end)
                if first == stop:
                    continue
                encoded = self._encode(text, number, item)
                planes += [torch.zeros_like(x) for _ in range(len(encoded) - len(planes))]
                places = upload(item.indices[first:stop], x.device) + (at - start)
                for plane, values in zip(planes, encoded, strict=False):
                    plane[places] = values[first:stop].to(x.dtype)
                if stop == len(item.indices):
                    del text.encoded[number]
            at += end - start
        return x, planes[1:]

    def is_due(self, span: Span) -> bool:
        return span.end >= len(self._texts[span.seq.key].tokens)

    def choose(self, spans: Sequence[Span], hidden: torch.Tensor) -> torch.Tensor:
        texts = [self._texts[span.seq.key] for span in spans]
        logits = self.model.logits(hidden)
        if any(text.generation.is_masked for text in texts):
            apply_masks(logits, [self._masks.get(span.seq.key) for span in spans])
        tokens = self.sampler(
            logits,
            [text.generation.sampling for text in texts],
            [text.history for text in texts],
            [span.end - len(text.generation.prompt.token_ids) for span, text in zip(spans, texts, strict=True)],
        )[:, None]
        counts = [count for text in texts if (count := text.generation.logprobs) is not None]
        return with_logprobs(logits, tokens, max(counts)) if counts else tokens

    def can_follow(self, span: Span) -> bool:
        switches_rotation = span.end == self.model.decoder.long_rope_threshold
        return span.end < self.context and not (switches_rotation or self._texts[span.seq.key].generation.is_masked)

    def guesses(self, span: Span) -> list[int]:
        """A draw that depends on the tokens before it, by a grammar or a penalty, cannot be made beside theirs."""
        text = self._texts[span.seq.key]
        generation = text.generation
        depends_on_history = generation.is_masked or generation.banned or penalties(generation.sampling)
        if not self._drafter or depends_on_history or not self.is_due(span):
            return []
        prompt_length = len(generation.prompt.token_ids)
        guesses = self._drafter.guess(span.seq.key, text.tokens, prompt_length, generation.sampling)
        text.guesses = guesses[: max(self.context - 1 - span.end, 0)]
        return text.guesses

    def advance(self, seq: Seq, chosen: list[int] | None) -> None:
        text = self._texts[seq.key]
        output = Output(seq.key, cached_tokens=seq.cached or 0)
        if not text.generation.prefill_only:
            if wanted := text.unsent_state_positions():
                text.states_sent += len(wanted)
                self._captured_slots.append((output, [seq.slot(position) for position in wanted]))
        elif seq.computed == seq.length:
            output.prefilled = self.runner.cache.export(seq, seq.computed)
        if chosen:
            output.token = chosen[0]
            if text.generation.logprobs is not None:
                output.logprobs = read_logprobs(chosen, text.generation.logprobs)
            text.tokens.append(output.token)
            seq.identity.append(output.token)
            seq.length += 1
            self._update_rotation(seq)
        self._outputs.append(output)

    def fail(self, seq: Seq, error: Exception) -> None:
        self._outputs.append(Output(seq.key, error=error))

    def _is_long(self, tokens: int) -> bool:
        threshold = self.model.decoder.long_rope_threshold
        return threshold is not None and tokens > threshold

    def _update_rotation(self, seq: Seq) -> None:
        """A sequence that has outgrown the short rotation is computed again, as transformers does for Phi-3."""
        if self._is_long(seq.length) and not seq.takes_long_rope:
            self.runner.scheduler.switch_to_long_rope(seq)

    def _encode(self, text: _TextSeq, number: int, item: MediaItem) -> torch.Tensor:
        if number not in text.encoded:
            assert self.model.encode
            encoded = self.model.encode(item)
            if encoded.shape[1] != len(item.indices):
                raise HandoffError(
                    f"The {item.kind} gave {encoded.shape[1]} embeddings for {len(item.indices)} places."
                )
            text.encoded[number] = encoded
        return text.encoded[number]
