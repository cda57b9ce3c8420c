"""Projections, fused and packed for the device that runs them."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn

Projection = Callable[[torch.Tensor], torch.Tensor]


def projection(*linears: nn.Linear, quantization: str | None = None) -> Projection:
    """One product that gives the outputs of all `linears`, side by side, for inputs shaped (rows, features)."""
    weight = torch.cat([linear.weight for linear in linears]) if len(linears) > 1 else linears[0].weight
    bias = None if linears[0].bias is None else torch.cat([linear.bias for linear in linears]).detach()
    weight = weight.detach()
    return lambda x: F.linear(x, weight, bias)
