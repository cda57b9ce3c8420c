"""What `quantization` does to a linear layer, in plain torch: how it rounds the weights, and how it rounds the inputs.

Rounded weights are one tensor, with a row of bytes for each output. So they are joined, cut and stored like any other
weights. The tensor's type tells the format:

- int8: a row has a byte for each input, and then its float32 scale.
- uint8, for int4: a row has 18 bytes for each group of 32 inputs. Byte n has weight n in its low half and weight n + 16
  in its high half, each with 8 added. The last two bytes are the group's bfloat16 scale.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F


class InputRounding(NamedTuple):
    #: How many adjacent inputs of a row share a scale.
    group: int
    #: The whole number to which the largest of them is rounded.
    limit: int


INT4_GROUP = 32
#: int8 weights meet 16-bit inputs, which lose next to nothing. int4 weights meet 8-bit inputs.
INPUT_ROUNDING = {"int8": InputRounding(64, 32767), "int4": InputRounding(INT4_GROUP, 127)}
#: What keeps a scale from being zero.
TINY = 1e-30

_FORMATS = {torch.int8: "int8", torch.uint8: "int4"}
#: int4 tries each of these as the size of a group's largest weight. Past 8 that one is clipped, and the rest gain.
_INT4_TRIALS = (7, 7.5, 8, 8.5, 9)
#: Rounding goes in pieces that stay in the processor's cache, so that a large matrix is never held in float32.
_PIECE = 2**17


def format_of(weight: torch.Tensor) -> str | None:
    """The quantization of rounded weights, or None for floats."""
    return _FORMATS.get(weight.dtype)


def round_weights(
    weight: torch.Tensor, quantization: str | None, importance: torch.Tensor | None = None
) -> torch.Tensor:
    """Round (..., outputs, inputs), unless it is rounded already. A layer that int4's groups do not fit takes int8.

    `importance` is the mean square of each input. With it, int4 keeps most exactly the weights of the large inputs.
    """
    if not quantization or format_of(weight):
        return weight
    inputs = weight.shape[-1]
    rows = weight.detach().flatten(0, -2)
    pieces = (piece.float() for piece in rows.split(max(1, _PIECE // inputs)))
    if quantization == "int4" and inputs % INT4_GROUP == 0:
        rounded = [_round_to_int4(piece, importance) for piece in pieces]
    else:
        rounded = [_round_to_int8(piece) for piece in pieces]
    return torch.cat(rounded).unflatten(0, weight.shape[:-1])


def _round_to_int8(rows: torch.Tensor) -> torch.Tensor:
    scales = rows.abs().amax(1, True).clamp_min(TINY) / 127
    return torch.cat([(rows / scales).round_().to(torch.int8), scales.view(torch.int8)], 1)


def _round_to_int4(rows: torch.Tensor, importance: torch.Tensor | None) -> torch.Tensor:
    groups = rows.unflatten(1, (-1, INT4_GROUP))
    importance = rows.new_ones(rows.shape[1]) if importance is None else importance.clamp_min(TINY)
    scales = _best_scales(groups, importance.view(-1, INT4_GROUP)).bfloat16()
    whole = (groups / scales).nan_to_num_().round_().clamp_(-8, 7).add_(8).to(torch.uint8)
    low, high = whole.chunk(2, -1)
    return torch.cat([low | high << 4, scales.view(torch.uint8)], -1).flatten(1)


def _best_scales(groups: torch.Tensor, importance: torch.Tensor) -> torch.Tensor:
    """For each group, the scale with the least squared error, of those that the trials lead to."""
    highest = groups.amax(-1, True)
    lowest = groups.amin(-1, True)
    # The whole numbers go from -8 to 7. So a scale's sign is chosen to put the largest weight on the longer side.
    peak = torch.where(highest > -lowest, highest, lowest)
    units = (groups / -peak).nan_to_num_()
    best_scales = torch.zeros_like(peak)
    best_fits = torch.zeros_like(peak)
    for trial in _INT4_TRIALS:
        whole = (units * trial).round_().clamp_(-8, 7)
        weighted = whole * importance
        # Least squares gives the scale for these whole numbers, and how much of the weights' energy it explains.
        overlap = (weighted * groups).sum(-1, True)
        scales = overlap / (weighted * whole).sum(-1, True)
        fits = overlap * scales
        best_scales = torch.where(fits > best_fits, scales, best_scales)
        best_fits = torch.fmax(fits, best_fits)
    return best_scales


def split_weights(rounded: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The whole numbers as they are stored, and the scales.

    For int8 those are (..., inputs) and (..., 1). For int4 they are (..., groups, 16) and (..., groups, 1).
    """
    if format_of(rounded) == "int8":
        return rounded[..., :-4], rounded[..., -4:].flatten().clone().view(torch.float32).view(*rounded.shape[:-1], 1)
    groups = rounded.unflatten(-1, (-1, INT4_GROUP // 2 + 2))
    return groups[..., :-2], groups[..., -2:].view(torch.bfloat16)


def restore_weights(rounded: torch.Tensor) -> torch.Tensor:
    """The float32 weights that rounded ones stand for."""
    whole, scales = split_weights(rounded)
    if format_of(rounded) == "int8":
        return whole * scales
    return ((torch.cat([whole & 15, whole >> 4], -1) - 8.0) * scales.float()).flatten(-2)


def round_inputs(x: torch.Tensor, quantization: str | None) -> torch.Tensor:
    """The values that a layer with such weights multiplies in place of `x`. Each row is rounded by itself."""
    if not quantization:
        return x
    group, limit = INPUT_ROUNDING[quantization]
    inputs = x.shape[-1]
    groups = F.pad(x.float(), (0, -inputs % group)).unflatten(-1, (-1, group))
    scales = groups.abs().amax(-1, True).clamp_min(TINY) / limit
    return ((groups / scales).round() * scales).flatten(-2)[..., :inputs].to(x.dtype).contiguous()
