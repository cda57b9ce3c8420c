"""Convolutions in a half to a quarter of the multiplications, by Winograd's method.

A **tile** is a few outputs, and its **span** is the inputs that they read. With a dilation they lie that far apart, and
tiles interleave. Each tile takes three steps, which are all products of matrices:

1. The span is turned into a value for each of a few **points**, as the taps were when they were packed.
2. At each point, the channels are multiplied by that point's weights. Nearly all the work is here.
3. The products are turned into the outputs.

So twelve outputs of eleven taps take 31 products in place of 132. An output's rounding depends on its place in its
tile, so a signal that is cut into chunks would change its last bits.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F

from ray_omni.kernels.cpu import panels
from ray_omni.kernels.cpu.compiler import Kernel
from ray_omni.kernels.cpu.panels import Panels
from ray_omni.kernels.cpu.program import empty, launch, require
from ray_omni.kernels.cpu.tile import multiply_matrices
from ray_omni.kernels.cpu.vectors import LANES, Floats, at, floats_at, free, helper, load, malloc, store
from ray_omni.kernels.operands import Convolution

#: The most tiles in one task.
_BLOCK = 48


class _Transforms(NamedTuple):
    #: These are (points, taps), (points, span) and (a tile's outputs, points).
    of_taps: torch.Tensor
    of_span: torch.Tensor
    to_outputs: torch.Tensor


@dataclass(frozen=True)
class Transformed(Convolution):
    #: It has an expert for each point.
    linear: Panels
    bias: torch.Tensor


def _evaluation(terms: int, roots: int) -> torch.Tensor:
    """The matrix that evaluates a polynomial at zero, at infinity, and at this even number of roots of unity.

    Powers of those neither grow nor shrink, so float32 loses little. A pair of complex roots takes three real points,
    which are the value's projections on three directions.
    """
    powers = torch.arange(terms, dtype=torch.float64)
    real = [powers == 0, powers == terms - 1, 1**powers, (-1) ** powers]
    angles = [2 * math.pi * root / roots for root in range(1, roots // 2)]
    projections = [torch.cos(angle * powers + third * math.pi / 3) for angle in angles for third in range(3)]
    return torch.stack(real + projections)


@cache
def _transforms(taps: int) -> _Transforms:
    roots = 2 * (taps - 1)
    span = roots + 2
    tile = span - taps + 1
    of_taps = _evaluation(taps, roots)
    to_outputs = _evaluation(tile, roots).T
    # The third matrix is solved for: by way of all the points, tap t must bring input m + t to output m.
    through_points = (to_outputs[:, None] * of_taps.T).flatten(0, 1)
    inputs_wanted = F.one_hot(torch.arange(tile)[:, None] + torch.arange(taps)).flatten(0, 1)
    of_span = through_points.pinverse() @ inputs_wanted.double()
    return _Transforms(of_taps, of_span.float().contiguous(), to_outputs.float().contiguous())


def suits(weight: torch.Tensor) -> bool:
    """The kernel takes whole vectors of channels. With fewer than three taps it would save nothing."""
    outputs, taps, channels = weight.shape
    return taps >= 3 and outputs % LANES == 0 and channels % LANES == 0


def pack(weight: torch.Tensor, bias: torch.Tensor | None, dilation: int) -> Transformed:
    outputs, taps, _ = weight.shape
    require(dilation > 0 and (bias is None or bias.shape == (outputs,)), "convolution")
    _convolve_tiles.compile()
    by_point = torch.einsum("pt,otc->poc", _transforms(taps).of_taps, weight.double()).float()
    bias = torch.zeros(outputs) if bias is None else bias.float().contiguous()
    return Transformed(panels.pack(by_point, None, None, False, None), taps, dilation, bias)


@helper
def _first_time(tile: int, tile_outputs: int, dilation: int) -> int:
    return tile // dilation * dilation * tile_outputs + tile % dilation


# It takes seconds to compile and few models use it, so `pack` compiles it.
@Kernel
def _convolve_tiles(
    task: int,
    x: Floats,
    length: int,
    channels: int,
    weight: Floats,
    bias: Floats,
    dilation: int,
    of_span: Floats,
    points: int,
    span: int,
    to_outputs: Floats,
    tile_outputs: int,
    out: Floats,
    out_length: int,
    outputs: int,
    tiles: int,
    blocks: int,
    adds: int,
) -> bool:
    """One block of the tiles of one signal."""
    x = at(x, task // blocks * length * channels)
    out = at(out, task // blocks * out_length * outputs)
    first = task % blocks * tiles // blocks
    count = (task % blocks + 1) * tiles // blocks - first

    # A tile has a slot for each point, and one in front. A point's products go into the slot before its values, which
    # has been read by then. The extra vector keeps the tiles from falling on the same lines of the cache.
    slot = max(channels, outputs)
    tile_floats = (points + 1) * slot + LANES
    scratch = malloc(4 * (count * tile_floats + tile_outputs * outputs + LANES))
    if not scratch:
        return False
    products = floats_at(scratch + -scratch % (4 * LANES))
    values = at(products, slot)
    results = at(products, count * tile_floats)

    for tile in range(count):
        time = _first_time(first + tile, tile_outputs, dilation)
        # Past the signal's end, a span is cut short.
        depth = min(span, (length - time + dilation - 1) // dilation)
        multiply_matrices(
            (of_span, span),
            (at(x, time * channels), dilation * channels, LANES),
            (at(values, tile * tile_floats), slot),
            (points, depth, channels),
        )

    for point in range(points):
        multiply_matrices(
            (at(values, point * slot), tile_floats),
            (at(weight, point * outputs * channels), LANES, channels * LANES),
            (at(products, point * slot), tile_floats),
            (count, channels, outputs),
        )

    for tile in range(count):
        multiply_matrices(
            (to_outputs, points),
            (at(products, tile * tile_floats), slot, LANES),
            (results, outputs),
            (tile_outputs, points, outputs),
        )
        for place in range(tile_outputs):
            time = _first_time(first + tile, tile_outputs, dilation) + place * dilation
            target = at(out, time * outputs)
            for n in range(0, outputs if time < out_length else 0, LANES):
                y = load(results, place * outputs + n) + load(bias, n)
                store(target, n, y + load(target, n) if adds else y)
    free(scratch)
    return True


def convolve(x: torch.Tensor, conv: Transformed, add_to: torch.Tensor | None) -> torch.Tensor:
    rows, length, channels = x.shape
    layer = conv.linear
    require(channels == layer.inputs and length >= conv.reach, "convolution")
    out_length = length - conv.reach
    shape = (rows, out_length, layer.outputs)
    out = empty(*shape) if add_to is None else add_to
    require(out.shape == shape, "convolution")

    _, of_span, to_outputs = _transforms(conv.taps)
    tile_outputs, points = to_outputs.shape
    tiles = math.ceil(out_length / (tile_outputs * conv.dilation)) * conv.dilation
    # Every thread gets as many blocks.
    threads = torch.get_num_threads()
    blocks = math.ceil(tiles / (_BLOCK * threads)) * threads
    weights = (layer.weight, conv.bias, conv.dilation, of_span, *of_span.shape, to_outputs, tile_outputs)
    results = (out, out_length, layer.outputs, tiles, blocks, add_to is not None)
    launch(_convolve_tiles, rows * blocks, layer.cost(rows * tiles * points), x, length, channels, *weights, *results)
    return out
