"""A transformers model's own way from hidden states to logits, which may scale or soft-cap them."""

import copy
from typing import Any

import torch
from torch import nn


class _StandIn(nn.Module):
    """Takes the place of a model's layers, and gives its input as their output."""

    def __init__(self, output_type: type) -> None:
        super().__init__()
        self._output_type = output_type

    @property
    def decoder(self) -> "_StandIn":
        """OPT and its like call their layers under this name."""
        return self

    def forward(self, *args: Any, inputs_embeds: torch.Tensor, **kwargs: Any) -> Any:
        return self._output_type(last_hidden_state=inputs_embeds)


class AnyHead:
    """Runs the whole causal language model but for its layers, since each model has those steps in its `forward`."""

    def __init__(self, model: Any, output: Any, dtype: torch.dtype) -> None:
        """`output` is what `model.base_model` returned for any input. It gives the type and the width to imitate."""
        layers = model.base_model
        stand_in = _StandIn(type(output))
        self._model = copy.copy(model)
        self._model._modules = {name: stand_in if own is layers else own for name, own in model.named_children()}
        self._weight_dtype = model.dtype
        self._dtype = dtype
        #: The size of the vocabulary.
        self.outputs: int = self(output.last_hidden_state[0]).shape[1]

    def __call__(self, hidden: torch.Tensor) -> torch.Tensor:
        logits = self._model(inputs_embeds=hidden[None].to(self._weight_dtype), use_cache=False).logits
        return logits[0].to(self._dtype).contiguous()
