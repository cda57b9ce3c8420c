"""The cascade's vocoder: the second half of Piper, in chunks that equal a one-piece decode of each utterance."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from ray_omni.engines.vocoder import Cut
from ray_omni.models.cascade.piper import FRAME_SAMPLES, Voice
from ray_omni.pipeline.stream import Stream

#: With fewer frames on each side, a chunk's edges differ from a one-piece decode.
_CONTEXT = 12
_FIRST_CHUNK, _LARGEST_CHUNK = 24, 192


def _window(codes: Stream, start: int) -> tuple[int, int, int]:
    """The frames of context before, the frames of the chunk, and those after, all within one utterance."""
    before, left = map(int, codes.read(start, start + 1)[0, -2:].tolist())
    if codes.complete:
        left = min(left, codes.length - start)
    size = min(max(_FIRST_CHUNK, 2 * start), _LARGEST_CHUNK)
    size = left if left < size + 2 * _CONTEXT else size
    return min(before, _CONTEXT), size, min(left - size, _CONTEXT)


class PiperVocoder:
    batch_frames = _LARGEST_CHUNK

    def __init__(self, voices: dict[str, Voice], sample_rate: int, threads: int) -> None:
        self.sample_rate = sample_rate
        self._halves = {name: voice.vocoder_half(threads) for name, voice in voices.items()}

    def next_cut(self, codes: Stream, start: int, hurry: bool) -> tuple[int, Hashable] | None:
        _, size, after = window = _window(codes, start)
        return (start + size, window) if start + size + after <= codes.length else None

    def decode(self, cuts: Sequence[Cut]) -> list[tuple[torch.Tensor, Any]]:
        before, size, after = _window(cuts[0].codes, cuts[0].start)
        sounds = {cut: torch.zeros(size * FRAME_SAMPLES) for cut in cuts}
        unheard = [cut for cut in cuts if cut.job.delivered < cut.end * FRAME_SAMPLES]
        for voice in {cut.job.voice for cut in unheard}:
            same = [cut for cut in unheard if cut.job.voice == voice]
            latents = torch.stack([cut.codes.read(cut.start - before, cut.end + after)[:, :-2].T for cut in same])
            samples = torch.from_numpy(self._halves[voice](latents.numpy())).flatten(1)
            sounds.update(zip(same, samples[:, before * FRAME_SAMPLES :][:, : size * FRAME_SAMPLES], strict=True))
        return [(sounds[cut], None) for cut in cuts]
