"""Picks Whisper's next tokens on the device, so that the host gets a few numbers and not all the logits."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from ray_omni.engines.torch.graphs import Graphs, pad_rows
from ray_omni.engines.torch.transfer import upload
from ray_omni.kernels.operands import Linear
from ray_omni.models.whisper.vocabulary import Vocabulary


class Pick(NamedTuple):
    #: The likeliest token of those that may be written, and its log-probability among them.
    token: int
    logprob: float
    #: The chance that the window has no speech, and the logit of each language. They hold after the start token.
    no_speech: float
    language_logits: list[float]


class Picker:
    def __init__(self, graphs: Graphs, head: Linear, vocabulary: Vocabulary, most_rows: int) -> None:
        self._graphs = graphs
        self._kernels = graphs.kernels
        self._head = head
        device = self._kernels.device
        self._masks = upload([vocabulary.mask, vocabulary.first_mask], device, np.float32)
        self._no_speech = vocabulary.no_speech
        self._languages = upload(vocabulary.language_tokens, device)
        shapes = [(rows,) for rows in graphs.row_buckets if rows < 2 * most_rows]
        self._pick = graphs.compile("listener's head", self._step, shapes, self._example)

    def __call__(self, states: torch.Tensor, is_first: Sequence[bool]) -> list[Pick]:
        """`is_first` says of each row whether it is to pick the first token of its text."""
        rows = self._graphs.rows(len(states))
        masks = upload([*is_first, *[False] * (rows - len(states))], states.device)
        (picks,) = self._pick(pad_rows(states, rows), masks)
        return [Pick(int(row[0]), row[1], row[2], row[3:]) for row in picks[: len(states)].tolist()]

    def _step(self, states: torch.Tensor, masks: torch.Tensor) -> tuple[torch.Tensor]:
        """The fields of `Pick` in float32, which holds every token's number exactly."""
        logits = self._kernels.linear(states, self._head).float()
        logprobs, tokens = (logits + self._masks[masks]).log_softmax(1).max(1, keepdim=True)
        no_speech = logits.softmax(1)[:, self._no_speech, None]
        return (torch.cat([tokens.float(), logprobs, no_speech, logits[:, self._languages]], 1),)

    def _example(self, rows: int) -> tuple[torch.Tensor, torch.Tensor]:
        device = self._kernels.device
        states = torch.randn(rows, self._head.inputs, device=device, dtype=self._kernels.dtype)
        return states, torch.randint(2, (rows,), device=device)
