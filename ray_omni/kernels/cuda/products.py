"""Products of a few rows, which take the norm before them into the same launch."""

import torch
import triton
import triton.language as tl

from ray_omni.kernels.cuda.launch import launch
from ray_omni.kernels.operands import Linear, Norm

#: With more rows a product is bound by arithmetic, and torch's is the better one.
MOST_FUSED_ROWS = 64
#: The rows of one program. Triton's products take no fewer.
TILE_ROWS = tl.constexpr(16)


def depth_step(x: torch.Tensor) -> int:
    """The inputs that one turn of a product's loop takes."""
    return 256 // x.itemsize


@triton.jit
def two_products(
    rows: tl.tensor,
    live: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    first: tl.tensor,
    has_first: tl.tensor,
    second: tl.tensor,
    has_second: tl.tensor,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """Multiply the inputs that `rows` point to by two tiles of weights. With a `gain`, they are normed on the way.

    `first` and `second` point to the weights of each output. `live`, `has_first` and `has_second` say which are real.
    """
    low = tl.zeros([rows.shape[0], first.shape[0]], tl.float32)
    high = tl.zeros_like(low)
    squares = tl.zeros([rows.shape[0], STEP], tl.float32)
    for start in range(0, WIDTH, STEP):
        depth = start + tl.arange(0, STEP)
        inside = depth < WIDTH
        x = tl.load(rows[:, None] + depth[None, :], live[:, None] & inside[None, :], 0.0)
        if gain is not None:
            wide = x.to(tl.float32)
            squares += wide * wide
            x = (wide * tl.load(gain + depth, inside, 0.0)[None, :]).to(x.dtype)
        low_weights = tl.load(first[None, :] + depth[:, None], has_first[None, :] & inside[:, None], 0.0)
        high_weights = tl.load(second[None, :] + depth[:, None], has_second[None, :] & inside[:, None], 0.0)
        low = tl.dot(x, low_weights, low, input_precision="ieee")
        high = tl.dot(x, high_weights, high, input_precision="ieee")
    if gain is not None:
        factor = tl.rsqrt(tl.sum(squares, 1) / WIDTH + eps)[:, None]
        low = low * factor
        high = high * factor
    return low, high


@triton.jit(do_not_specialize=["tokens"])
def _norm_and_project(
    x: tl.tensor,
    gain: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Each program computes 32 outputs, as two tiles of 16."""
    rows = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    live = rows < tokens
    columns = tl.program_id(1) * 32 + tl.arange(0, 16)
    has_low = columns < OUTPUTS
    has_high = columns + 16 < OUTPUTS
    own = weight + columns * WIDTH
    low, high = two_products(x + rows * WIDTH, live, gain, eps, own, has_low, own + 16 * WIDTH, has_high, WIDTH, STEP)
    places = out + rows[:, None] * OUTPUTS + columns[None, :]
    tl.store(places, low, live[:, None] & has_low[None, :])
    tl.store(places + 16, high, live[:, None] & has_high[None, :])


def norm_and_project(x: torch.Tensor, norm: Norm, layer: Linear) -> torch.Tensor:
    """`layer` has no bias."""
    tokens, width = x.shape
    out = x.new_empty(tokens, layer.outputs)
    grid = (triton.cdiv(tokens, TILE_ROWS.value), triton.cdiv(layer.outputs, 32))
    sizes = {"WIDTH": width, "OUTPUTS": layer.outputs, "STEP": depth_step(x)}
    launch(_norm_and_project, grid, x, norm.gain, layer.weight, out, tokens, norm.eps, **sizes)
    return out
