"""Weights that stay in their checkpoint until the tensor that will hold them has been made.

A decoder joins several weights into one tensor, such as those of its queries, keys and values. If they were loaded
first and joined afterwards, a GPU's allocator would be left with holes that it can neither use nor give back.
"""

from collections.abc import Callable, Sequence

import torch
from torch import nn


class UnreadWeight(nn.Parameter):
    """A parameter that has a shape and a type, and no values yet."""

    #: Reads the values into a tensor of the same shape.
    read_into: Callable[[torch.Tensor], None]


def unread(shape: torch.Size, dtype: torch.dtype, read_into: Callable[[torch.Tensor], None]) -> UnreadWeight:
    weight = UnreadWeight(torch.empty(shape, dtype=dtype, device="meta"), requires_grad=False)
    weight.read_into = read_into
    return weight


def joined(weights: Sequence[torch.Tensor], device: torch.device, spare_rows: int = 0) -> torch.Tensor:
    """The weights one after another in one tensor on the device, followed by rows that the caller is to fill.

    Each weight may be unread, or on any device.
    """
    first = weights[0]
    if len(weights) == 1 and not spare_rows and not isinstance(first, UnreadWeight):
        return first.detach().to(device)
    rows = [len(weight) for weight in weights]
    whole = torch.empty(sum(rows) + spare_rows, *first.shape[1:], dtype=first.dtype, device=device)
    for weight, part in zip(weights, whole[: sum(rows)].split(rows), strict=True):
        if isinstance(weight, UnreadWeight):
            weight.read_into(part)
        else:
            part.copy_(weight.detach())
    return whole
