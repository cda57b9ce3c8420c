"""Projections, fused and packed for the device that runs them."""

import warnings
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn

from ray_omni.engines.torch.heap import before_copying
from ray_omni.pipeline.errors import ConfigError

Projection = Callable[[torch.Tensor], torch.Tensor]

#: Below this many weights, calling oneDNN costs more than it saves.
_PACKED_FROM = 1 << 17


def projection(*linears: nn.Linear, quantization: str | None = None) -> Projection:
    """One product that gives the outputs of all `linears`, side by side, for inputs shaped (rows, features)."""
    before_copying(linears[0].weight)
    weight = (torch.cat([linear.weight for linear in linears]) if len(linears) > 1 else linears[0].weight).detach()
    bias = None if linears[0].bias is None else torch.cat([linear.bias for linear in linears]).detach()
    if quantization:
        return _int8(weight, bias)
    on_x86 = weight.device.type == "cpu" and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    if (
        on_x86
        and torch.backends.mkldnn.is_available()
        and weight.dtype == torch.float32
        and weight.numel() >= _PACKED_FROM
    ):
        # The default kernel packs the weights again on every call with more than one row.
        packed, product = torch.ops.mkldnn._reorder_linear_weight(weight, 8), torch.ops.mkldnn._linear_pointwise.default
        return lambda x: product(x, packed, bias, "none", [], "")
    return lambda x: F.linear(x, weight, bias)


def _int8(weight: torch.Tensor, bias: torch.Tensor | None) -> Projection:
    """A scale for each output, and one for each input row, so that an answer never depends on its batch-mates."""
    if torch.backends.quantized.engine not in ("x86", "fbgemm") or weight.dtype != torch.float32:
        raise ConfigError("stages.thinker.quantization: int8 needs an x86 CPU and dtype float32")
    scales = weight.abs().amax(1).clamp_min(1e-12) / 127
    with warnings.catch_warnings(action="ignore"):  # torch is phasing out quantised tensors, but not this kernel.
        rounded = torch.quantize_per_channel(weight, scales, torch.zeros(len(scales), dtype=torch.long), 0, torch.qint8)
        packed = torch.ops.quantized.linear_prepack(rounded, None)
    product = torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32.default
    # Without VNNI, pairs of products are summed in 16 bits, which a full 8-bit input could overflow.
    levels = 127 if torch.cpu._is_vnni_supported() else 63

    def apply(x: torch.Tensor) -> torch.Tensor:
        peaks = torch.linalg.vector_norm(x, torch.inf, -1, keepdim=True).clamp_min_(1e-12)
        y = product(x / peaks, 1 / levels, levels + 1, packed).mul_(peaks)
        return y if bias is None else y.add_(bias)

    return apply
