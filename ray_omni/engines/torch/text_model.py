"""A language model, as the torch engine takes it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch

from ray_omni.engines.prompt import MediaItem
from ray_omni.engines.torch.decoder import Decoder
from ray_omni.kernels.operands import Linear


class Head(Protocol):
    """A head that does more than one product."""

    #: The size of the vocabulary.
    outputs: int

    def __call__(self, hidden: torch.Tensor) -> torch.Tensor: ...


@dataclass(frozen=True)
class TextModel:
    decoder: Decoder
    context: int
    embeddings: torch.Tensor
    head: Linear | Head
    #: A media item's embeddings, then its deepstack features: (1 + layers, tokens, width).
    encode: Callable[[MediaItem], torch.Tensor] | None = None
    #: A smaller model with the same vocabulary, which guesses this one's next tokens.
    draft: "TextModel | None" = None

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.decoder.kernels.linear(hidden, self.head) if isinstance(self.head, Linear) else self.head(hidden)
