"""Packs transformers' linear layers for a set of kernels."""

from typing import Any

import torch
from torch import nn

from ray_omni.engines.torch.heap import before_copying
from ray_omni.kernels import Kernels
from ray_omni.kernels.operands import Linear


def projection(kernels: Kernels, *linears: nn.Linear, **options: Any) -> Linear:
    """One product that gives the outputs of all `linears`, side by side. `options` are those of `Kernels.pack`."""
    before_copying(linears[0].weight)
    weights = [linear.weight.detach() for linear in linears]
    weight = torch.cat(weights) if len(weights) > 1 else weights[0]
    bias = None if linears[0].bias is None else torch.cat([linear.bias for linear in linears]).detach()
    return kernels.pack(weight, bias, **options)


def text_head(kernels: Kernels, head: nn.Linear, quantization: str | None) -> Linear:
    """A language model's output layer. Its error goes straight into the logits, so it has no fewer than 8 bits."""
    return projection(kernels, head, quantization=quantization and "int8")


def masked_head(kernels: Kernels, head: nn.Linear, allowed: torch.Tensor) -> Linear:
    """An output layer whose logits are minus infinity except where `allowed`."""
    bias = torch.where(allowed, 0.0, -torch.inf).to(kernels.device)
    return kernels.pack(head.weight.detach(), bias if head.bias is None else bias + head.bias)
