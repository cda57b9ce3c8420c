"""Speculative decoding. A small model guesses the next tokens, and the thinker checks them all in one step.

On a CPU a lone request waits for memory, so a step of four rows takes hardly longer than a step of one. Draws depend
only on the seed and the position. So both models have the same noise, and guesses never change the output.
"""

import logging
from collections.abc import Sequence

import torch

from ray_omni.engines.settings import EngineSettings
from ray_omni.engines.torch.graphs import Graphs
from ray_omni.engines.torch.runner import Runner
from ray_omni.engines.torch.sampler import plan_draws
from ray_omni.engines.torch.scheduler import Seq, Span
from ray_omni.engines.torch.text_model import TextModel
from ray_omni.engines.torch.transfer import upload
from ray_omni.pipeline.protocol.request import Sampling

logger = logging.getLogger("ray_omni")

#: With the token before them they fill one tile of the CPU's integer kernels.
GUESSES = 3


class Drafter:
    def __init__(self, model: TextModel, pool: EngineSettings) -> None:
        self._model = model
        self._kernels = model.decoder.kernels
        self._runner = Runner(model.decoder, pool, model.context, Graphs(self._kernels))
        #: For each request, the tokens that its sequence here was last given, with the guesses.
        self._tokens: dict[str, list[int]] = {}
        #: These two are those of the request that is being guessed for.
        self._sampling = Sampling()
        self._prompt_length = 0

    def guess(self, key: str, tokens: list[int], prompt_length: int, sampling: Sampling) -> list[int]:
        """The tokens that are likely to follow. There are none while it is still reading a long prompt."""
        if len(tokens) + GUESSES > self._runner.context:
            return []
        self._sampling = sampling
        self._prompt_length = prompt_length
        seq = self._rewound(key, tokens)
        for _ in range(GUESSES):
            length = seq.length
            self._runner.step([seq], self)
            if seq.length == length:
                break
        return self._tokens[key][len(tokens) :]

    def remove(self, key: str) -> None:
        self._tokens.pop(key, None)
        self._runner.scheduler.remove(key)

    def _rewound(self, key: str, tokens: list[int]) -> Seq:
        """The request's sequence, without whatever was computed for guesses that turned out wrong."""
        scheduler = self._runner.scheduler
        if key not in scheduler.seqs:
            scheduler.add(Seq(key, 0))
        seq = scheduler.seqs[key]
        guessed = self._tokens.get(key, [])
        # The last token is always computed, for its logits.
        seq.computed = min(seq.computed, len(tokens) - 1)
        unsure = range(len(seq.identity), seq.computed)
        seq.computed = next((at for at in unsure if guessed[at] != tokens[at]), seq.computed)
        # Guesses are left out of the identity, so the prefix cache never gets a block that holds one.
        seq.identity = list(tokens)
        seq.length = len(tokens)
        self._tokens[key] = list(tokens)
        return seq

    # As the runner's `SeqOwner`.

    def embed(self, spans: Sequence[Span], last: torch.Tensor | None) -> tuple[torch.Tensor, list[torch.Tensor]]:
        ((seq, start, end),) = spans
        tokens = upload(self._tokens[seq.key][start:end], self._kernels.device)
        return self._kernels.embed(self._model.embeddings, tokens), []

    def is_due(self, span: Span) -> bool:
        return span.end == span.seq.length

    def choose(self, spans: Sequence[Span], hidden: torch.Tensor) -> torch.Tensor:
        logits = self._model.logits(hidden)
        draws = plan_draws([self._sampling], [spans[0].end - self._prompt_length], logits.shape[1], logits.device)
        return self._kernels.sample(logits, draws, None, self._kernels.empty(1, dtype=torch.int64))[:, None]

    def can_follow(self, span: Span) -> bool:
        return False

    def guesses(self, span: Span) -> list[int]:
        return []

    def advance(self, seq: Seq, chosen: list[int] | None) -> None:
        if chosen:
            self._tokens[seq.key] += chosen
            seq.length += 1

    def fail(self, seq: Seq, error: Exception) -> None:
        """The thinker does without the guesses."""
        logger.debug("The draft model failed: %s", error)
