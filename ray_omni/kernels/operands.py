"""What the operations take besides activations: weights, the layout of a batch, and sampling settings."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

#: The positions in one block of the KV cache.
BLOCK_SIZE = 16


@dataclass(frozen=True)
class Linear:
    """Made by `Kernels.pack`. Only the kernels that made it know how `weight` is laid out."""

    weight: torch.Tensor
    bias: torch.Tensor | None
    inputs: int
    outputs: int
    #: "int8" or "int4" if the weights are rounded. The inputs are then rounded too, as `rounding.py` says.
    quantization: str | None


@dataclass(frozen=True)
class Convolution:
    """Made by `Kernels.pack_convolution`."""

    #: Its inputs are the channels of each tap in turn.
    linear: Linear
    taps: int
    dilation: int

    @property
    def reach(self) -> int:
        """How much shorter the output is than the input."""
        return (self.taps - 1) * self.dilation


@dataclass(frozen=True)
class Norm:
    #: Float32. For queries and keys, one row for each.
    gain: torch.Tensor
    eps: float
    #: Float32, and only for `layer_norm` and `instance_norm`.
    bias: torch.Tensor | None = None


@dataclass(frozen=True)
class Mlp:
    #: The gate's outputs, then those that it multiplies.
    gate_up: Linear
    down: Linear


@dataclass(frozen=True)
class Experts:
    """A stack of MLPs. Each token takes its `top_k` of the first `routed`, and all of the `shared` after those."""

    #: A logit for each routed expert, then one whose sigmoid weighs the shared ones, if there are any.
    router: Linear
    mlp: Mlp
    routed: int
    shared: int
    top_k: int
    renormalise: bool


@dataclass(frozen=True)
class Snake:
    """x + gain * sin(frequency * x)^2, with float32 values for each channel."""

    frequency: torch.Tensor
    gain: torch.Tensor


class Batch(NamedTuple):
    """Where a step's tokens are. They come sequence after sequence, and are the last of each. Tensors are int32."""

    #: (sequences, blocks): each sequence's blocks of the KV cache, in order.
    block_table: torch.Tensor
    #: (sequences,): each sequence's length, this step's tokens included.
    seq_lens: torch.Tensor
    #: (sequences + 1,): each sequence's first token in the step.
    query_start: torch.Tensor
    #: (tokens,): each token's slot in the cache, which is block * BLOCK_SIZE + offset.
    slot_mapping: torch.Tensor
    max_query_len: int


class Draws(NamedTuple):
    """How each row of logits is sampled."""

    #: Float32 (rows, 5): temperature, top-p, and the repetition, presence and frequency penalties.
    reals: torch.Tensor
    #: Int64 (rows, 3): top-k (1 is greedy), the id that seeds the noise, and the row of the history table or -1.
    integers: torch.Tensor


#: The columns of `Draws.reals`, and how many there are.
TEMPERATURE, TOP_P, REPETITION, PRESENCE, FREQUENCY, REAL_COLUMNS = range(6)
#: The columns of `Draws.integers`, and how many there are.
TOP_K, DRAW_ID, HISTORY_ROW, INTEGER_COLUMNS = range(4)

#: A history table is int32 (requests, vocabulary). Each entry is these flags, plus `OUTPUT` for each use in the output.
IN_PROMPT = 1
BANNED = 2
OUTPUT = 4
#: Spreads one draw id into a different one for each code of a frame.
STREAM_STRIDE = 0x9E3779B97F4A7
#: The multiplier of the hash behind the noise. It is small enough for no product to overflow int64.
HASH_MULTIPLIER = 0x45D9F3B
