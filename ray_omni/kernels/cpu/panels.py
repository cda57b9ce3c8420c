"""Packs a linear layer's weights into panels of 16 outputs, in the order in which `tile.py` reads them."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F

from ray_omni.kernels.cpu.pages import copy_to_large_pages
from ray_omni.kernels.cpu.program import require
from ray_omni.kernels.cpu.tile import BFLOAT16, FLOAT32, INT4, INT8, STRIP
from ray_omni.kernels.cpu.vectors import LANES
from ray_omni.kernels.operands import Linear
from ray_omni.kernels.rounding import INPUT_ROUNDING, INT4_GROUP, format_of, round_weights, split_weights

#: The fields of `Panels.description`.
WEIGHT, KIND, PANELS, PANEL_BYTES, STEP, OUTPUTS, SCALES, BIAS = range(8)


@dataclass(frozen=True)
class Panels(Linear):
    """`weight` is (experts, panels, ...), in the checkpoint's own type or rounded. Results are float32."""

    scales: torch.Tensor
    gated: bool
    #: The layer's addresses and sizes, as a kernel takes them.
    description: torch.Tensor
    #: Where its inputs are, as `multiply` takes them: (runs, 3).
    runs: torch.Tensor

    @property
    def width(self) -> int:
        """How many values a row of the result has."""
        return self.outputs // 2 if self.gated else self.outputs

    @property
    def strips(self) -> int:
        return -(-self.weight.shape[1] // STRIP)

    def cost(self, rows: int) -> int:
        """Fewer than four rows take as long as four, since they wait for memory."""
        return max(rows, 4) * self.inputs * LANES * self.weight.shape[1]


class _LaidOut(NamedTuple):
    kind: int
    inputs: int
    #: (experts, panels, inputs or groups, ...), with the axes in the order of memory. It may be a view.
    weight: torch.Tensor
    runs: list[list[int]]


def pack(
    weight: torch.Tensor, bias: torch.Tensor | None, gain: torch.Tensor | None, gated: bool, quantization: str | None
) -> Panels:
    outputs = weight.shape[-2]
    require(all(x is None or x.shape == (outputs,) for x in (bias, gain)) and not (gated and outputs % 2), "pack")
    weight = round_weights(weight.reshape(-1, *weight.shape[-2:]), quantization)
    quantization = format_of(weight)
    scales = split_weights(weight)[1][..., 0] if quantization == "int8" else torch.ones(weight.shape[:2])
    bias = torch.zeros(outputs) if bias is None else bias.float()
    if gain is not None:
        scales = scales * gain.float()
        bias = bias * gain.float()
    halves = 2 if gated else 1
    scales, bias = (_in_panels(x.expand_as(scales)[..., None], halves).contiguous() for x in (scales, bias))

    lay_out = {None: _lay_out_floats, "int8": _lay_out_int8, "int4": _lay_out_int4}[quantization]
    kind, inputs, weight, runs = lay_out(_in_panels(weight, halves))
    weight = copy_to_large_pages(weight).flatten(1, 2)
    sizes = (weight.shape[1], weight[0, 0].nbytes, weight[0, 0, 0].nbytes, outputs // halves)
    description = torch.tensor([weight.data_ptr(), kind, *sizes, scales.data_ptr(), bias.data_ptr()])
    return Panels(weight, bias, inputs, outputs, quantization, scales, gated, description, torch.tensor(runs))


def _in_panels(x: torch.Tensor, halves: int) -> torch.Tensor:
    """A view (experts, panels of one half, halves, 16, n) of (experts, outputs, n). Gates and ups take turns."""
    x = x.unflatten(1, (halves, -1))
    x = F.pad(x, (0, 0, 0, -x.shape[2] % LANES)) if x.shape[2] % LANES else x
    return x.unflatten(2, (-1, LANES)).transpose(1, 2)


def _interleaved(x: torch.Tensor) -> torch.Tensor:
    """From (..., 16, n) to (..., n, 8, 2), which is the order of `tile._load_bfloat16`."""
    return x.unflatten(-2, (2, -1)).transpose(-1, -3)


def _lay_out_floats(panels: torch.Tensor) -> _LaidOut:
    inputs = panels.shape[-1]
    if panels.dtype == torch.bfloat16:
        return _LaidOut(BFLOAT16, inputs, _interleaved(panels), [[0, 0, inputs]])
    return _LaidOut(FLOAT32, inputs, panels.float().mT, [[0, 0, inputs]])


def _lay_out_int8(panels: torch.Tensor) -> _LaidOut:
    """Each group has steps of two weights for each output. Those two move as one int16."""
    whole, _ = split_weights(panels)
    inputs = whole.shape[-1]
    group = INPUT_ROUNDING["int8"].group
    pairs = F.pad(whole, (0, -inputs % group)).contiguous().view(torch.int16)
    weight = pairs.mT.unflatten(-2, (-1, group // 2))
    return _LaidOut(INT8, inputs, weight, [[0, 0, group // 2]] * weight.shape[-3])


def _lay_out_int4(panels: torch.Tensor) -> _LaidOut:
    """Each group has its 16 scales, and then steps of four bytes for each output. Those four move as one int32."""
    whole, scales = split_weights(panels)
    steps = whole.contiguous().view(torch.int32).movedim(-3, -1).flatten(-2)
    scale_words = _interleaved(scales[..., 0]).contiguous().view(torch.int32).flatten(-2)
    groups = steps.shape[-2]
    return _LaidOut(INT4, groups * INT4_GROUP, torch.cat([scale_words, steps], -1), [[0, 0, 4]] * groups)
