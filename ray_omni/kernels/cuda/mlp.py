"""The first half of a gated MLP. For a few rows, its norm, product and activation are one launch."""

import torch
import triton
import triton.language as tl

from ray_omni.kernels.cuda.launch import launch
from ray_omni.kernels.cuda.products import TILE_ROWS, depth_step, two_products
from ray_omni.kernels.operands import Linear, Norm

#: The outputs of one program: few, so that even one row's weights are read by the whole card.
COLUMNS = tl.constexpr(32)


@triton.jit
def gated_tile(
    rows: tl.tensor,
    live: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    weight: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
    INNER: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """silu(gate) * up for the inputs that `rows` point to. With a `gain`, they are normed on the way."""
    gates = weight + columns * WIDTH
    inside = columns < INNER
    gate, up = two_products(rows, live, gain, eps, gates, inside, gates + INNER * WIDTH, inside, WIDTH, STEP)
    return gate * tl.sigmoid(gate) * up


@triton.jit(do_not_specialize=["tokens"])
def _norm_gate_up(
    x: tl.tensor,
    gain: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    INNER: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    # The row tiles of one strip of weights run side by side, so that it is read from memory once.
    rows = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    y = gated_tile(x + rows * WIDTH, rows < tokens, gain, eps, weight, columns, WIDTH, INNER, STEP)
    tl.store(out + rows[:, None] * INNER + columns[None, :], y, (rows < tokens)[:, None] & (columns < INNER)[None, :])


def norm_gate_up(x: torch.Tensor, norm: Norm, gate_up: Linear) -> torch.Tensor:
    tokens, width = x.shape
    inner = gate_up.outputs // 2
    out = x.new_empty(tokens, inner)
    grid = (triton.cdiv(tokens, TILE_ROWS.value), triton.cdiv(inner, COLUMNS.value))
    sizes = {"WIDTH": width, "INNER": inner, "STEP": depth_step(x)}
    launch(_norm_gate_up, grid, x, norm.gain, gate_up.weight, out, tokens, norm.eps, **sizes)
    return out


@triton.jit
def _silu_and_mul(gate_up: tl.tensor, out: tl.tensor, INNER: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * 1024 + tl.arange(0, 1024)
    source = gate_up + 2 * row * INNER + columns
    inside = columns < INNER
    gate = tl.load(source, inside).to(tl.float32)
    tl.store(out + row * INNER + columns, gate * tl.sigmoid(gate) * tl.load(source + INNER, inside), inside)


def silu_and_mul(gate_up: torch.Tensor) -> torch.Tensor:
    tokens = gate_up.shape[0]
    inner = gate_up.shape[1] // 2
    out = gate_up.new_empty(tokens, inner)
    launch(_silu_and_mul, (tokens, triton.cdiv(inner, 1024)), gate_up, out, INNER=inner)
    return out
