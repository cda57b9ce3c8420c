"""Convolutions in about half the multiplications, by Winograd's method.

Four outputs of four taps take 16 products, or 7 if the inputs and the taps are first turned into the values of their
polynomials at 7 points. A **tile** is those four outputs. With a dilation they lie that far apart, and tiles
interleave. A longer filter is cut into pieces of four taps, and each piece reads the next tile.

An output's rounding depends on its place in its tile. So a signal that is cut into chunks would change its last bits.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from ray_omni.kernels.cpu import panels
from ray_omni.kernels.cpu.compiler import kernel
from ray_omni.kernels.cpu.panels import STRIP, Panels
from ray_omni.kernels.cpu.program import empty, launch, require
from ray_omni.kernels.cpu.tile import FLOAT32, ROWS, multiply_floats
from ray_omni.kernels.cpu.vectors import (
    LANES,
    Floats,
    Int64s,
    Vector,
    address,
    at,
    floats_at,
    fma,
    free,
    helper,
    ints_at,
    load,
    malloc,
    splat,
    stack,
    store,
)
from ray_omni.kernels.operands import Convolution

_TILE = 4
_POINTS = 7
#: The tiles in one task.
_BLOCK = 8 * ROWS


def _evaluation(terms: int) -> torch.Tensor:
    """The matrix that evaluates a polynomial at each point. The last point is infinity, which takes the last term."""
    finite = torch.tensor([0, 1, -1, 0.5, -0.5, 2], dtype=torch.float64)
    return torch.cat([torch.vander(finite, terms, increasing=True), torch.eye(terms)[-1:]])


_OF_TAPS = _evaluation(_TILE)
_OF_INPUTS = _evaluation(_POINTS).inverse().T.float().contiguous()
_TO_OUTPUTS = _OF_TAPS.T.float().contiguous()


@dataclass(frozen=True)
class Transformed(Convolution):
    #: It has an expert for each point, whose inputs are the channels of each piece in turn.
    linear: Panels
    bias: torch.Tensor
    #: Where each piece's inputs are, as `multiply` takes them.
    runs: torch.Tensor


def suits(weight: torch.Tensor) -> bool:
    """The kernel takes whole vectors of channels. With fewer than three taps it would save nothing."""
    outputs, taps, channels = weight.shape
    return taps >= 3 and outputs % LANES == 0 and channels % LANES == 0


def pack(weight: torch.Tensor, bias: torch.Tensor | None, dilation: int) -> Transformed:
    outputs, taps, channels = weight.shape
    require(dilation > 0 and (bias is None or bias.shape == (outputs,)), "convolution")
    pieces = F.pad(weight.double(), (0, 0, 0, -taps % _TILE)).unflatten(1, (-1, _TILE))
    by_point = torch.einsum("pt,ontc->ponc", _OF_TAPS, pieces).flatten(2).float()
    runs = [[n * dilation * channels, 4 * LANES * n * channels, channels] for n in range(pieces.shape[1])]
    bias = torch.zeros(outputs) if bias is None else bias.float().contiguous()
    return Transformed(panels.pack(by_point, None, None, False, None), taps, dilation, bias, torch.tensor(runs))


@helper
def _first_time(tile: int, dilation: int) -> int:
    return tile // dilation * dilation * _TILE + tile % dilation


@helper
def _mix(sources: Int64s, index: int, factors: Floats, start: Vector) -> Vector:
    """Add to `start` a vector from each of the seven sources, times its factor."""
    for n in range(_POINTS):
        start = fma(load(floats_at(sources[n]), index), splat(factors[n]), start)
    return start


@kernel
def _convolve_tiles(
    task: int,
    x: Floats,
    length: int,
    channels: int,
    weight: Floats,
    bias: Floats,
    runs: Int64s,
    pieces: int,
    dilation: int,
    of_inputs: Floats,
    to_outputs: Floats,
    out: Floats,
    out_length: int,
    outputs: int,
    tiles: int,
    adds: int,
) -> bool:
    """One block of the tiles of one signal."""
    blocks = -(-tiles // _BLOCK)
    x = at(x, task // blocks * length * channels)
    out = at(out, task // blocks * out_length * outputs)
    first = task % blocks * _BLOCK
    count = min(_BLOCK, tiles - first)
    tiles_read = count + (pieces - 1) * dilation
    scratch = malloc(4 * (_POINTS * (tiles_read * channels + count * outputs) + channels + LANES))
    if not scratch:
        return False
    # These are (points, tiles read, channels) and (points, tiles, outputs), from the start of a cache line.
    values = floats_at(scratch + -scratch % (4 * LANES))
    products = at(values, _POINTS * tiles_read * channels)
    zeros = at(products, _POINTS * count * outputs)
    sources = ints_at(stack())
    strip = ints_at(stack())
    for n in range(channels):
        zeros[n] = 0

    for tile in range(tiles_read):
        for n in range(_POINTS):
            time = _first_time(first + tile, dilation) + n * dilation
            sources[n] = address(at(x, time * channels) if time < length else zeros)
        for point in range(_POINTS):
            target = at(values, (point * tiles_read + tile) * channels)
            for n in range(0, channels, LANES):
                store(target, n, _mix(sources, n, at(of_inputs, point * _POINTS), splat(0)))

    for point in range(_POINTS):
        for column in range(0, outputs, STRIP * LANES):
            width = min(STRIP, (outputs - column) // LANES)
            for n in range(width):
                strip[n] = address(at(weight, (point * outputs + column + n * LANES) * pieces * channels))
            for tile in range(0, count, ROWS):
                rows = min(ROWS, count - tile)
                for n in range(rows):
                    sources[n] = address(at(values, (point * tiles_read + tile + n) * channels))
                target = at(products, (point * count + tile) * outputs + column)
                multiply_floats(FLOAT32, rows, width, sources, strip, runs, pieces, 4 * LANES, target, outputs)

    for tile in range(count):
        for point in range(_POINTS):
            sources[point] = address(at(products, (point * count + tile) * outputs))
        for place in range(_TILE):
            time = _first_time(first + tile, dilation) + place * dilation
            target = at(out, time * outputs)
            for n in range(0, outputs if time < out_length else 0, LANES):
                y = _mix(sources, n, at(to_outputs, place * _POINTS), load(bias, n))
                store(target, n, y + load(target, n) if adds else y)
    free(scratch)
    return True


def convolve(x: torch.Tensor, conv: Transformed, add_to: torch.Tensor | None) -> torch.Tensor:
    rows, length, channels = x.shape
    layer = conv.linear
    pieces = len(conv.runs)
    require(channels * pieces == layer.inputs and length >= conv.reach, "convolution")
    out_length = length - conv.reach
    shape = (rows, out_length, layer.outputs)
    out = empty(*shape) if add_to is None else add_to
    require(out.shape == shape, "convolution")

    tiles = -(-out_length // (_TILE * conv.dilation)) * conv.dilation
    weights = (layer.weight, conv.bias, conv.runs, pieces, conv.dilation, _OF_INPUTS, _TO_OUTPUTS)
    results = (out, out_length, layer.outputs, tiles, add_to is not None)
    cost = layer.cost(rows * tiles * _POINTS)
    launch(_convolve_tiles, rows * -(-tiles // _BLOCK), cost, x, length, channels, *weights, *results)
    return out
