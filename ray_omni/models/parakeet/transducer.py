"""Parakeet's decoder. An LSTM sums up the tokens so far, and a joint network scores the next one against a frame.

Both are steps of a fixed shape that keep no state of their own, so a GPU replays them as graphs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ray_omni.engines.torch.graphs import Graphs, pad_rows
from ray_omni.engines.torch.transfer import upload
from ray_omni.models.parakeet.weights import LayerReader


@dataclass(eq=False)
class Search:
    """Where the decoding of one window stands."""

    #: For each token, whether it may not be written.
    is_foreign: torch.Tensor
    #: In float32: the output and the cell of each layer of the LSTM, and last its projected prediction.
    memory: torch.Tensor
    #: The token that the last step wrote. It is None after a blank, which leaves the LSTM as it is.
    token: int | None


class TransducerInput(NamedTuple):
    search: Search
    #: The encoder's frame, projected to the joint network's width.
    frame: torch.Tensor


class TransducerPick(NamedTuple):
    #: The likeliest token that may be written, and its log-probability.
    token: int
    logprob: float
    #: How many frames to move on by.
    duration: int


class Transducer:
    def __init__(self, reader: LayerReader, config: Any, graphs: Graphs, most_rows: int) -> None:
        self._kernels = reader.kernels
        self._graphs = graphs
        self._config = config
        self._embeddings = reader.place(reader.tensor("decoder.embedding.weight"))
        lstm = reader.under("decoder.lstm")
        #: Each layer's gates, from its input and its last output side by side.
        self._gates = []
        for layer in range(config.num_decoder_layers):
            weight = torch.cat([lstm.tensor(f"weight_ih_l{layer}"), lstm.tensor(f"weight_hh_l{layer}")], 1)
            bias = lstm.tensor(f"bias_ih_l{layer}") + lstm.tensor(f"bias_hh_l{layer}")
            self._gates.append(reader.pack(weight, bias))
        self._projection = reader.linear("decoder.decoder_projector")
        self._head = reader.linear("joint.head")

        device = self._kernels.device
        self._is_blank = torch.arange(config.vocab_size, device=device) == config.blank_token_id
        self._empty_memory = torch.zeros(2 * len(self._gates) + 1, self._embeddings.shape[1], device=device)
        shapes = [(rows,) for rows in graphs.row_buckets if rows < 2 * most_rows]
        self._predict = graphs.compile("listener's LSTM", self._predict_step, shapes, self._predict_example)
        self._join = graphs.compile("listener's joint network", self._join_step, shapes, self._join_example)

    def start(self, is_foreign: torch.Tensor) -> Search:
        # The LSTM starts from the blank's embedding.
        return Search(is_foreign, self._empty_memory, self._config.blank_token_id)

    def step(self, inputs: Sequence[TransducerInput]) -> list[TransducerPick]:
        searches = [own.search for own in inputs]
        if advancing := [search for search in searches if search.token is not None]:
            tokens = upload([search.token for search in advancing], self._kernels.device)
            before = self._batch([search.memory for search in advancing])
            (after,) = self._predict(pad_rows(tokens, len(before)), before)
            for search, memory in zip(advancing, after, strict=False):
                search.memory = memory
        (picks,) = self._join(
            self._batch([own.frame for own in inputs]),
            self._batch([search.memory[-1] for search in searches]),
            self._batch([search.is_foreign for search in searches]),
        )
        durations = self._config.durations
        rows = picks[: len(inputs)].tolist()
        return [TransducerPick(int(token), logprob, durations[int(index)]) for token, logprob, index in rows]

    def _batch(self, rows: list[torch.Tensor]) -> torch.Tensor:
        return torch.stack(rows + rows[-1:] * (self._graphs.rows(len(rows)) - len(rows)))

    def _predict_step(self, tokens: torch.Tensor, memory: torch.Tensor) -> tuple[torch.Tensor]:
        kernels = self._kernels
        x = self._embeddings[tokens]
        after = []
        for layer, gates in enumerate(self._gates):
            output = memory[:, 2 * layer].to(kernels.dtype)
            admit, keep, candidate, reveal = kernels.linear(torch.cat([x, output], 1), gates).float().chunk(4, 1)
            cell = keep.sigmoid() * memory[:, 2 * layer + 1] + admit.sigmoid() * candidate.tanh()
            output = reveal.sigmoid() * cell.tanh()
            after += [output, cell]
            x = output.to(kernels.dtype)
        return (torch.stack([*after, kernels.linear(x, self._projection).float()], 1),)

    def _join_step(
        self, frames: torch.Tensor, predictions: torch.Tensor, is_foreign: torch.Tensor
    ) -> tuple[torch.Tensor]:
        """Each row's token, its log-probability and the index of its duration, all in float32."""
        joined = (frames + predictions).relu_().to(self._kernels.dtype)
        logits = self._kernels.linear(joined, self._head).float()
        token_logits, duration_logits = logits.tensor_split([self._config.vocab_size], 1)
        likeliest = token_logits.argmax(1, keepdim=True)
        # Where that is foreign, the model has heard a sound. The blank is often its second choice, and would drop it.
        allowed = token_logits.masked_fill(is_foreign | self._is_blank, -torch.inf).argmax(1, keepdim=True)
        tokens = torch.where(is_foreign.gather(1, likeliest), allowed, likeliest)
        logprobs = token_logits.log_softmax(1).gather(1, tokens)
        return (torch.cat([tokens.float(), logprobs, duration_logits.argmax(1, keepdim=True).float()], 1),)

    def _predict_example(self, rows: int) -> tuple[torch.Tensor, ...]:
        device = self._kernels.device
        tokens = torch.randint(len(self._embeddings), (rows,), device=device)
        return tokens, torch.randn(rows, *self._empty_memory.shape, device=device)

    def _join_example(self, rows: int) -> tuple[torch.Tensor, ...]:
        device = self._kernels.device
        frames, predictions = torch.randn(2, rows, self._head.inputs, device=device)
        return frames.to(self._kernels.dtype), predictions, torch.rand(rows, len(self._is_blank), device=device) < 0.5
