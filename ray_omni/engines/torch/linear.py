"""Packs transformers' linear layers for a set of kernels."""

from typing import Any

import torch
from torch import nn

from ray_omni.engines.torch.heap import before_copying
from ray_omni.kernels import Kernels
from ray_omni.kernels.operands import Linear
from ray_omni.loading.unread import joined


def projection(kernels: Kernels, *linears: nn.Linear, **options: Any) -> Linear:
    """One product that gives the outputs of all `linears`, side by side. `options` are those of `Kernels.pack`."""
    before_copying(linears[0].weight, kernels.device)
    weight = joined([linear.weight for linear in linears], kernels.device)
    bias = None if linears[0].bias is None else torch.cat([linear.bias for linear in linears]).detach()
    return kernels.pack(weight, bias, **options)


def embeddings_and_head(
    kernels: Kernels, embedding: nn.Embedding, head: nn.Linear, quantization: str | None
) -> tuple[torch.Tensor, Linear]:
    """Both ends of a language model that is on the host. If they are tied, a GPU holds their weights only once."""
    # The table is copied even on a CPU, or this one tensor would keep the whole checkpoint's file mapped.
    table = embedding.weight.detach().to(kernels.device, copy=True)
    if head.weight is embedding.weight:
        head.weight = nn.Parameter(table, requires_grad=False)
    return table, text_head(kernels, head, quantization)


def text_head(kernels: Kernels, head: nn.Linear, quantization: str | None) -> Linear:
    """A language model's output layer. Its error goes straight into the logits, so it has no fewer than 8 bits."""
    return projection(kernels, head, quantization=quantization and "int8")


def masked_head(kernels: Kernels, head: nn.Linear, allowed: torch.Tensor) -> Linear:
    """An output layer whose logits are minus infinity except where `allowed`."""
    bias = torch.where(allowed, 0.0, -torch.inf).to(kernels.device)
    return kernels.pack(head.weight.detach(), bias if head.bias is None else bias + head.bias)
