"""What an engine is given to read."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Literal

import torch

#: A whole number of the audio encoders' windows. The last slice of a clip may be almost twice as long.
SLICE_FRAMES = 2400
#: A slice of a video has at most this many patches, unless one moment of it has more.
SLICE_PATCHES = 8192


@dataclass(eq=False)
class MediaItem:
    """One clip, image or video, as its transformers processor gives it. A video's sound is its own item."""

    kind: Literal["audio", "image", "video"]
    #: Log-mel features (bins, frames), or flattened patches (patches, values). Read them with `features`.
    values: torch.Tensor
    #: Patches in time, height and width. Empty for audio.
    grid: list[int]
    #: The prompt positions that its embeddings fill. A video and its sound are interleaved.
    indices: list[int]
    #: Differs whenever the embeddings would.
    digest: bytes
    #: A picture's `values` are its pixels' own bytes, which take a quarter of the room of floats. These two have a
    #: number for each colour, by which `features` normalises them.
    mean: list[float] = field(default_factory=list)
    deviation: list[float] = field(default_factory=list)

    def features(self, device: torch.device | None = None) -> torch.Tensor:
        """A float32 copy of the values, as the encoder takes them."""
        values = self.values.to(device).to(torch.float32, copy=True)
        if self.mean:
            mean, deviation = (torch.tensor(own, device=device)[:, None] for own in (self.mean, self.deviation))
            values.unflatten(-1, (len(mean), -1)).sub_(mean).div_(deviation)
        return values

    def slices(self) -> Iterator["MediaItem"]:
        """Cut the item where no encoder attends across. Encoded one at a time, the slices take bounded memory."""
        if self.kind == "audio":
            frames = self.values.shape[1]
            edges = [0, *range(SLICE_FRAMES, frames - SLICE_FRAMES + 1, SLICE_FRAMES), frames]
            yield from (replace(self, values=self.values[:, start:end]) for start, end in pairwise(edges))
            return
        patches = self.grid[1] * self.grid[2]
        for values in self.values.split(max(SLICE_PATCHES // patches, 1) * patches):
            yield replace(self, values=values, grid=[len(values) // patches, *self.grid[1:]])


@dataclass(eq=False)
class Prompt:
    token_ids: list[int]
    #: M-RoPE positions (3, tokens) in float32, or None for 0, 1, 2... The answer counts on from the last.
    positions: torch.Tensor | None = None
    media: list[MediaItem] = field(default_factory=list)
    #: The prompt positions whose hidden states the talker reads, ascending.
    captured_positions: list[int] = field(default_factory=list)
    #: Whether the talker also reads a hidden state for each answer token.
    captures_answer: bool = False
