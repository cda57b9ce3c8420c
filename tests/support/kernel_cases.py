"""Seeded cases for each operation, which any set of kernels can run. It imports only torch, so a bare GPU machine can.

A case draws its sizes and values from its seed, and gives all that the operation returned or changed.
"""

import random
from dataclasses import replace

import torch

from ray_omni.kernels.operands import BLOCK_SIZE, Batch, Draws, Experts, Mlp, Norm, Snake
from ray_omni.kernels.reference import Kernels

#: Of the largest error, relative to the largest value. One wrong or missing term gives far more.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
CASES = {}


class Maker(random.Random):
    """Values that bfloat16 holds exactly, so that every precision starts from the same ones."""

    def __init__(self, kernels, seed, rounds=True):
        super().__init__(seed)
        self.rounds = rounds
        self.kernels, self.generator = kernels, torch.Generator().manual_seed(seed)

    def size(self, most):
        """Often right beside a multiple of a vector or a tile."""
        edges = [n for edge in (1, 6, 16, 32, 64, 96, 128) for n in (edge - 1, edge, edge + 1) if 0 < n <= most]
        return self.choice(edges) if self.random() < 0.6 else self.randint(1, most)

    def floats(self, *shape, scale=1.0):
        values = (torch.randn(shape, generator=self.generator) * scale).bfloat16()
        return values.to(self.kernels.device, torch.float32)

    def values(self, *shape):
        return self.floats(*shape).to(self.kernels.dtype)

    def integers(self, low, high, *shape):
        return torch.randint(low, high, shape, generator=self.generator).to(self.kernels.device)

    def tensor(self, items, dtype):
        return torch.tensor(items, dtype=dtype, device=self.kernels.device)

    def linear(self, *shape, plain=False, may_round=True, **options):
        """Only a CPU has quantization, so a GPU's kernels are given none."""
        weight = self.floats(*shape, scale=shape[-1] ** -0.5).to(self.choice([torch.float32, torch.bfloat16]))
        bias, gain = (self.floats(shape[-2]) if self.random() < 0.3 and not plain else None for _ in range(2))
        quantization = self.choice([None, None, "int8"]) if may_round else None
        return self.kernels.pack(weight, bias, gain=gain, quantization=quantization if self.rounds else None, **options)

    def norm(self, *shape):
        return Norm(1 + self.floats(*shape, scale=0.3), self.choice([1e-6, 0.1]))

    def snake(self, channels):
        return Snake(self.floats(channels).exp(), self.floats(channels).abs())


def case(function):
    CASES[function.__name__] = function
    return function


def check(name, kernels, seed):
    rounds = kernels.name == "numba"
    actual = CASES[name](kernels, Maker(kernels, seed, rounds))
    reference = Kernels(torch.device("cpu"), torch.float32)
    for ours, theirs in zip(actual, CASES[name](reference, Maker(reference, seed, rounds)), strict=True):
        bound = TOLERANCES[kernels.dtype] * float(theirs.nan_to_num().abs().max()) if theirs.is_floating_point() else 0
        message = f"{name}, seed {seed}, {kernels.dtype}: {{}}".format
        torch.testing.assert_close(ours.to(theirs), theirs, rtol=0, atol=bound, equal_nan=True, msg=message)


@case
def embed(kernels, make):
    table = make.floats(make.size(40), make.size(70)).to(make.choice([torch.float32, torch.bfloat16]))
    rows = kernels.embed(table, make.integers(0, len(table), make.size(9), *make.choice([(), (1,), (16,)])))
    return [rows, kernels.copy(rows)]


@case
def linear(kernels, make):
    rows, inputs, outputs = make.size(200), make.size(150), make.size(150)
    add_to = make.values(rows, outputs) if make.random() < 0.5 else None
    y = kernels.linear(make.values(rows, inputs), make.linear(outputs, inputs), add_to, silu=make.random() < 0.3)
    assert add_to is None or y is add_to
    return [y]


@case
def convolution(kernels, make):
    rows, length, channels, outputs = make.size(4), make.size(130), make.size(20), make.size(70)
    outputs, length = make.choice([(outputs, length), (make.size(8), 16 * make.size(9))])
    weight = make.floats(outputs, make.choice([1, 2, 7, 11]), channels).to(make.choice([torch.float32, torch.bfloat16]))
    conv = kernels.pack_convolution(weight, make.choice([None, make.floats(outputs)]), make.choice([1, 3, 9]))
    add_to = make.values(rows, length, outputs) if make.random() < 0.5 else None
    return [kernels.convolution(make.values(rows, length + conv.reach, channels), conv, add_to)]


@case
def long_convolution(kernels, make):
    rows, length, channels, outputs = make.size(2), make.size(500), 16 * make.size(3), 16 * make.size(6)
    weight = make.floats(outputs, make.choice([3, 4, 7, 11]), channels)
    bias = make.choice([None, make.floats(outputs)])
    conv = kernels.pack_convolution(weight, bias, make.choice([1, 3, 5]), takes_long_signals=True)
    add_to = make.values(rows, length, outputs) if make.random() < 0.5 else None
    return [kernels.convolution(make.values(rows, length + conv.reach, channels), conv, add_to)]


@case
def instance_norm(kernels, make):
    x = make.values(make.choice([make.size(130), 700]), make.size(70)) + make.choice([0, 8])
    norm = Norm(make.floats(x.shape[1]), make.choice([1e-5, 0.1]), make.floats(x.shape[1]))
    snake = make.choice([None, Snake(make.floats(x.shape[1]), make.floats(x.shape[1]))])
    return [kernels.instance_norm(x, norm, make.choice([0, 5]), snake)]


@case
def rms_norm(kernels, make):
    x = make.values(make.size(9), make.size(300))
    x[0] *= make.choice([0, 1, 64])
    return [kernels.rms_norm(x, make.norm(x.shape[1]))]


@case
def layer_norm(kernels, make):
    x = make.values(make.size(9), 1 + make.size(300)) + make.choice([0, 4])
    return [kernels.layer_norm(x, replace(make.norm(x.shape[1]), bias=make.floats(x.shape[1])))]


@case
def gelu(kernels, make):
    return [kernels.gelu(make.values(make.size(9), 8 + make.size(300)) * make.choice([0.25, 4, 64]))]


def _cache(kernels, blocks, kv_heads, dim):
    """What has not been stored must never be seen."""
    shape = (blocks, 2, kv_heads, BLOCK_SIZE, dim)
    return torch.full(shape, torch.nan, dtype=kernels.dtype, device=kernels.device)


@case
def rotate_and_store(kernels, make):
    tokens, kv_heads, group, dim = make.size(20), make.size(3), make.size(4), 2 * make.size(40)
    cache, slots = _cache(kernels, 3, kv_heads, dim), make.sample(range(3 * BLOCK_SIZE), tokens)
    rotation = make.floats(tokens, 2, dim // 2) if make.random() < 0.8 else None
    qkv, norm = make.values(tokens, (group + 2) * kv_heads, dim), make.choice([None, make.norm(2, dim)])
    query = kernels.rotate_and_store(qkv, rotation, norm, cache, make.tensor(slots, torch.int32))
    return [query, *kernels.keys_and_values(cache)]


@case
def paged_attention(kernels, make):
    kv_heads, group, dim = make.size(2), make.choice([1, 2, 3, 7, 8]), make.choice([5, 8, 16, 40, 64])
    lengths, window = [make.size(150) for _ in range(make.size(4))], make.choice([None, None, 1, 9, 16, 72])
    decodes = make.random() < 0.4
    counts = [1 if decodes else make.choice([1, length, make.randint(1, length)]) for length in lengths]
    width = -(-max(lengths) // BLOCK_SIZE) + make.randint(0, 2)
    cache = _cache(kernels, len(lengths) * width, kv_heads, dim)
    table = make.tensor(make.sample(range(len(cache)), len(cache)), torch.int32).view(-1, width)
    for blocks, length, count in zip(table, lengths, counts, strict=True):
        seen = torch.arange(max(length - count - (window or length) + 1, 0), length, device=kernels.device)
        for stored in kernels.keys_and_values(cache):
            stored[blocks[seen // BLOCK_SIZE], seen % BLOCK_SIZE] = make.values(len(seen), kv_heads, dim)
    starts = [sum(counts[:n]) for n in range(len(counts) + 1)]
    batch = Batch(table, *(make.tensor(x, torch.int32) for x in (lengths, starts, [])), max(counts))
    query = make.values(sum(counts), group * kv_heads, dim)
    plain = (query, cache, batch, make.choice([1, 2]) * dim**-0.5, window)
    sinks = 3 * make.floats(group * kv_heads)
    softcap, sinks = make.choice([(1.5, None), (None, sinks), (50, sinks)])
    return [kernels.paged_attention(*plain), kernels.paged_attention(*plain, softcap, sinks)]


@case
def norm_and_project(kernels, make):
    x = make.values(make.choice([make.size(40), 70]), make.size(200))
    layer = make.linear(make.size(100), x.shape[1], plain=make.random() < 0.8, may_round=False)
    return [kernels.norm_and_project(x, make.norm(x.shape[1]), layer)]


@case
def project_qkv(kernels, make):
    tokens, kv_heads, group = make.choice([make.size(20), 33, 70]), make.size(2), make.size(3)
    width, dim = make.size(150), 2 * make.size(40)
    cache, slots = _cache(kernels, 5, kv_heads, dim), make.tensor(make.sample(range(80), tokens), torch.int32)
    layer = make.linear((group + 2) * kv_heads * dim, width, may_round=False)
    rotation, head_norm = make.floats(tokens, 2, dim // 2), make.choice([None, make.norm(2, dim)])
    query = kernels.project_qkv(make.values(tokens, width), make.norm(width), layer, rotation, head_norm, cache, slots)
    return [query, *kernels.keys_and_values(cache)]


@case
def attend_and_project(kernels, make):
    """Mostly a few sequences that each lie in one block, as in the code predictor."""
    kv_heads, group, dim = make.size(3), make.choice([1, 2, 7]), make.choice([5, 16, 40])
    count, window = make.choice([1, 2]), make.choice([None, None, 1, 4])
    lengths = [make.randint(count, BLOCK_SIZE) for _ in range(make.choice([1, 1, 2, 2, 5]))]
    cache, blocks = _cache(kernels, 6, kv_heads, dim), make.sample(range(6), len(lengths))
    for block, length in zip(blocks, lengths, strict=True):
        for stored in kernels.keys_and_values(cache):
            stored[block, :length] = make.values(length, kv_heads, dim)
    ends = [block * BLOCK_SIZE + length for block, length in zip(blocks, lengths, strict=True)]
    slots = [slot for end in ends for slot in range(end - count, end)]
    tables = ([[block] for block in blocks], lengths, list(range(0, len(slots) + 1, count)), slots)
    batch = Batch(*(make.tensor(table, torch.int32) for table in tables), count)
    layer = make.linear(make.size(40), group * kv_heads * dim, plain=make.random() < 0.8, may_round=False)
    query, add_to = make.values(len(slots), group * kv_heads, dim), make.values(len(slots), layer.outputs)
    kernels.attend_and_project(query, cache, batch, dim**-0.5, window, layer, add_to)
    return [add_to]


@case
def gated_mlp(kernels, make):
    x, inner = make.values(make.size(140), make.size(100)), make.size(100)
    plain, width = make.random() < 0.7, x.shape[1]
    mlp = Mlp(make.linear(2 * inner, width, gated=True, plain=plain), make.linear(width, inner, plain=plain))
    kernels.gated_mlp(x, make.norm(width), mlp)
    return [x]


@case
def experts(kernels, make):
    tokens, width, inner, routed, shared = make.size(70), make.size(70), make.size(40), make.size(9), make.randint(0, 2)
    count = routed + shared
    mlp = Mlp(
        make.linear(count, 2 * inner, width, gated=True, plain=True), make.linear(count, width, inner, plain=True)
    )
    # Halves make the logits exact in any precision, and often equal.
    router = kernels.pack(make.integers(-1, 2, routed + bool(shared), width) / 2)
    x, add_to = (make.integers(-2, 3, tokens, width) / 2).to(kernels.dtype), make.values(tokens, width) / 4
    kernels.experts(
        x, Experts(router, mlp, routed, shared, make.randint(1, min(routed, 4)), make.random() < 0.5), add_to
    )
    return [add_to]


@case
def sample(kernels, make):
    rows, size = make.size(6), make.choice([1, 7, 320, 2048, 5000, 9001])
    logits = make.values(rows, size) * make.choice([0.25, 1, 8])
    logits[make.integers(0, 12, rows, size) == 0] = make.choice([-torch.inf, torch.nan, 0])
    reals = [
        [make.choice(x) for x in ([0.3, 1, 2], [0, 0.31, 0.83, 1, 1], [0.5, 1, 1.3], [0, 0.5], [0, -0.25])]
        for _ in range(rows)
    ]
    integers = [
        [min(make.choice([1, 2, 50, 1000, size]), size), make.getrandbits(56), make.choice([-1, own, own])]
        for own in make.sample(range(rows), rows)
    ]
    draws = Draws(make.tensor(reals, torch.float32), make.tensor(integers, torch.int64))
    history = (make.integers(0, 16, rows, size) * (make.integers(0, 3, rows, size) == 0)).int()
    given = make.choice([history, None])
    tokens = [kernels.sample(logits, draws, given, make.integers(0, 1, rows), stream) for stream in (0, 1, 15)]
    return [*tokens, history]


@case
def snake(kernels, make):
    rows, length, channels = make.size(3), make.choice([make.size(40), 300]), make.size(70)
    before = make.values(rows, 9, channels)[:, : make.randint(1, 8)] if make.random() < 0.5 else None
    return [kernels.snake(make.values(rows, length, channels) * 2, make.snake(channels), before)]


@case
def smooth_snake(kernels, make):
    x = make.values(make.size(2), make.choice([make.size(20), 257, 260]), make.choice([2, 3, 24, 64]))
    return [kernels.smooth_snake(x, make.snake(x.shape[2]), make.floats(2, 12, scale=0.3))]
