"""Parakeet's decoder. An LSTM sums up the tokens so far, and a joint network scores the next one against a frame."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ray_omni.engines.torch.transfer import upload
from ray_omni.models.parakeet.weights import LayerReader


class TransducerInput(NamedTuple):
    #: The encoder's frame, projected to the joint network's width.
    frame: torch.Tensor
    #: The token that the last step wrote. It is None after a blank, which leaves the LSTM as it is.
    token: int | None


class Transducer:
    """It keeps the LSTM's state for each of `rows` windows."""

    def __init__(self, reader: LayerReader, layers: int, rows: int) -> None:
        kernels = reader.kernels
        self._kernels = kernels
        self._embeddings = reader.tensor("decoder.embedding.weight").to(kernels.dtype)
        lstm = reader.under("decoder.lstm")
        #: Each layer's gates, from its input and its last output side by side.
        self._gates = []
        for layer in range(layers):
            weight = torch.cat([lstm.tensor(f"weight_ih_l{layer}"), lstm.tensor(f"weight_hh_l{layer}")], 1)
            bias = lstm.tensor(f"bias_ih_l{layer}") + lstm.tensor(f"bias_hh_l{layer}")
            self._gates.append(reader.pack(weight, bias))
        self._projection = reader.linear("decoder.decoder_projector")
        self._head = reader.linear("joint.head")

        width = self._embeddings.shape[1]
        self._hidden = self._embeddings.new_zeros(layers, rows, width)
        self._cells = torch.zeros_like(self._hidden, dtype=torch.float32)
        self._predictions = self._embeddings.new_zeros(rows, width)

    def reset(self, row: int) -> None:
        self._hidden[:, row] = 0
        self._cells[:, row] = 0

    def step(self, rows: Sequence[int], inputs: Sequence[TransducerInput]) -> torch.Tensor:
        """For each row, the logits of the tokens and then those of the durations, in float32 on the host."""
        device = self._kernels.device
        written = {row: own.token for row, own in zip(rows, inputs, strict=True) if own.token is not None}
        if written:
            self._predict(upload(list(written), device), upload(list(written.values()), device))
        joined = torch.stack([own.frame for own in inputs]) + self._predictions[upload(list(rows), device)]
        return self._kernels.linear(joined.relu_(), self._head).cpu().float()

    def _predict(self, rows: torch.Tensor, tokens: torch.Tensor) -> None:
        kernels = self._kernels
        x = self._embeddings[tokens]
        for gates, hidden, cells in zip(self._gates, self._hidden, self._cells, strict=True):
            scores = kernels.linear(torch.cat([x, hidden[rows]], 1), gates).float()
            admit, keep, candidate, reveal = scores.chunk(4, 1)
            cell = keep.sigmoid() * cells[rows] + admit.sigmoid() * candidate.tanh()
            x = (reveal.sigmoid() * cell.tanh()).to(kernels.dtype)
            cells[rows] = cell
            hidden[rows] = x
        self._predictions[rows] = kernels.linear(x, self._projection)
