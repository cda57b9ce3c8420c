"""Checkpoints whose weights are stored in fewer bits: what their config says, and how to read the 8-bit kinds."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

#: Beside `NAME.weight` or in its place, these mean a packed or asymmetric format.
PACKED_SUFFIXES = ("qweight", "weight_packed", "weight_zero_point", "weight_scale_2", "weight.absmax", "SCB")
SCALE_SUFFIXES = ("weight_scale_inv", "weight_scale")
#: What a group of weights takes for its scale and its zero point.
_BITS_PER_GROUP = 20


class Scheme(NamedTuple):
    method: str
    #: The bits for each weight, with its share of the scales.
    bits: float
    #: What the layers round their inputs to, "fp8" or "int8", if they multiply in 8 bits.
    input_type: str | None = None

    def weight_bytes(self, model: nn.Module, dtype: torch.dtype) -> int:
        """An estimate: the layers' matrices are taken to be quantised, and nothing else."""
        sizes = (
            tensor.numel() * (self.bits / 8 if "layers." in name and tensor.ndim > 1 else dtype.itemsize)
            for name, tensor in model.named_parameters()
        )
        return round(sum(sizes))


def scheme_of(config: Mapping[str, Any]) -> Scheme | None:
    """How a checkpoint is quantised, from its whole config.json."""
    described = config.get("quantization_config")
    if not described:
        return None
    method = str(described.get("quant_method") or described.get("quant_algo") or "unnamed")
    is_4_bit = described.get("load_in_4bit") or "fp4" in f"{method}{described.get('quant_algo')}".lower()
    usual_bits = 4 if is_4_bit else 8

    # compressed-tensors describes several groups of layers. The largest of their sizes is counted for all.
    groups = [group.get("weights") or {} for group in described.get("config_groups", {}).values()] or [described]
    bits = max(group.get("num_bits") or group.get("bits") or usual_bits for group in groups)
    group_size = min(map(_group_size, groups))
    return Scheme(method, bits + _BITS_PER_GROUP / group_size, _input_type(described) if bits == 8 else None)


def _input_type(described: Mapping[str, Any]) -> str | None:
    for group in described.get("config_groups", {}).values():
        if inputs := group.get("input_activations"):
            return "fp8" if inputs.get("type") == "float" else "int8"
    return "fp8" if "fp8" in f"{described.get('quant_method')}{described.get('quant_algo')}".lower() else None


def _group_size(group: Mapping[str, Any]) -> int:
    """How many weights share a scale. A size that is absent, or is -1 for a whole row, counts as the usual one."""
    size = group.get("group_size") or 0
    return size if size > 0 else 128


def dequantise(stored: torch.Tensor, scales: torch.Tensor, block: list[int] | None) -> torch.Tensor:
    """`scales` has one number for the matrix, or one for each row, group or block of it."""
    scales = scales.float() if scales.ndim == 2 else scales.float().reshape(-1, 1)
    for axis, (length, count) in enumerate(zip(stored.shape, scales.shape, strict=True)):
        # The last block may be short, so its size does not follow from the shapes.
        step = block[axis] if block and -(-length // block[axis]) == count else length // count
        scales = scales.repeat_interleave(step, axis).narrow(axis, 0, length)
    return stored.float() * scales
