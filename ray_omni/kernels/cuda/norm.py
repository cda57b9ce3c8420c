import torch
import triton
import triton.language as tl

from ray_omni.kernels.cuda.launch import launch
from ray_omni.kernels.operands import Norm


@triton.jit
def _rms_norm(
    x: tl.tensor, gain: tl.tensor, out: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr
) -> None:
    columns = tl.arange(0, PADDED)
    places = tl.program_id(0) * WIDTH + columns
    inside = columns < WIDTH
    row = tl.load(x + places, inside, 0.0).to(tl.float32)
    tl.store(out + places, row * tl.rsqrt(tl.sum(row * row) / WIDTH + eps) * tl.load(gain + columns, inside), inside)


def rms_norm(x: torch.Tensor, norm: Norm) -> torch.Tensor:
    rows, width = x.shape
    out = torch.empty_like(x)
    launch(_rms_norm, (rows,), x, norm.gain, out, norm.eps, WIDTH=width, PADDED=triton.next_power_of_2(width))
    return out
