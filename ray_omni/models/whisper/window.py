"""Which of the positions in Whisper's 30 s window are encoded.

Whisper was trained on clips that are padded with silence to 30 s. It uses the silent positions as scratch space, so it
mishears and repeats itself without them. But neighbouring silent positions hold nearly the same state. A fitted window
therefore encodes the clip and a sample of the silence, and attention counts each sampled position several times.
"""

import math
from dataclasses import dataclass, replace
from itertools import cycle, islice

from ray_omni.kernels.operands import BLOCK_SIZE

#: The length of one position of the encoder.
POSITION_S = 0.02
_BLOCK_S = BLOCK_SIZE * POSITION_S
#: A fitted window encodes all of this much silence after its clip, and at least this length.
_PADDING_S = 0.6
_SHORTEST_S = 2.5
#: The silence just after the clip, and that at the window's end, change fastest. So they are sampled more densely.
_FIRST_STRIDE = 6
_LAST_STRIDE = 8


@dataclass(frozen=True)
class Window:
    #: The positions in 30 s.
    size: int
    #: How many positions, from the first, are all encoded.
    dense: int
    #: For each block of sampled silence after those: the distance between its positions.
    strides: tuple[int, ...] = ()
    #: The blocks that the decoder sees in place of the first ones.
    substitutes: tuple[int, ...] = ()

    @classmethod
    def full(cls, size: int) -> "Window":
        return cls(size, dense=size)

    @classmethod
    def fitted(cls, size: int, seconds: float) -> "Window":
        dense_blocks = math.ceil(max(seconds + _PADDING_S, _SHORTEST_S) / _BLOCK_S)
        middle = math.ceil(size / BLOCK_SIZE) - dense_blocks - _FIRST_STRIDE - _LAST_STRIDE
        if middle < 2:
            return cls.full(size)
        strides = (_FIRST_STRIDE, middle // 2, middle - middle // 2, _LAST_STRIDE)
        return cls(size, dense_blocks * BLOCK_SIZE, strides)

    def sampled_positions(self) -> list[int]:
        """Each sampled position lies in the middle of those that it stands for."""
        positions = []
        start = self.dense
        for stride in self.strides:
            for _ in range(BLOCK_SIZE):
                positions.append(min(start + stride // 2, self.size - 1))
                start += stride
        return positions

    def block_weights(self) -> list[int]:
        """For each encoded block, how many blocks of the 30 s it stands for."""
        return [1] * math.ceil(self.dense / BLOCK_SIZE) + list(self.strides)

    def decoder_blocks(self) -> list[int]:
        """For each block of the 30 s, the encoded block that the decoder sees in its place."""
        blocks = []
        for block, weight in enumerate(self.block_weights()):
            blocks += [block] * weight
        return [*self.substitutes, *blocks[len(self.substitutes) :]]

    def showing_only(self, start_s: float, end_s: float, clip_s: float) -> "Window":
        """The same window, in which the decoder sees one part of the clip, repeated to the clip's length."""
        part = range(int(start_s / _BLOCK_S), math.ceil(end_s / _BLOCK_S))
        substitutes = islice(cycle(part), math.ceil(clip_s / _BLOCK_S))
        return replace(self, substitutes=tuple(substitutes))
