"""The second half of Piper, from latents to sound, in chunks that equal a one-piece decode of each utterance."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from ray_omni.models.piper.voice import FRAME_SAMPLES, Voice, choices
from ray_omni.pipeline.protocol.stream import Stream
from ray_omni.stages.vocoder import Segment, Vocoder

#: With fewer frames on each side, a chunk's edges differ from a one-piece decode.
_CONTEXT = 12
_FIRST_CHUNK, _LARGEST_CHUNK = 16, 192


def _window(codes: Stream, start: int) -> tuple[int, int, int]:
    """The frames of context before, the frames of the chunk, and those after, all within one utterance."""
    before, left = map(int, codes.read(start, start + 1)[0, -2:].tolist())
    if codes.complete:
        left = min(left, codes.length - start)
    size = min(max(_FIRST_CHUNK, 2 * start), _LARGEST_CHUNK)
    size = left if left < size + 2 * _CONTEXT else size
    return min(before, _CONTEXT), size, min(left - size, _CONTEXT)


class PiperVocoder(Vocoder):
    batch_frames, frame_samples, lookback = _LARGEST_CHUNK, FRAME_SAMPLES, _CONTEXT

    def __init__(self, voices: Sequence[Voice], sample_rate: int, threads: int) -> None:
        self.sample_rate = sample_rate
        self._choices = choices(voices)
        self._halves = {voice: voice.vocoder_half(threads) for voice in voices}

    def next_segment(self, codes: Stream, start: int, hurry: bool) -> tuple[int, Hashable] | None:
        _, size, after = window = _window(codes, start)
        return (start + size, window) if start + size + after <= codes.length else None

    def decode(self, segments: Sequence[Segment]) -> list[tuple[torch.Tensor, Any]]:
        before, size, after = _window(segments[0].codes, segments[0].start)
        sounds = {segment: torch.zeros(size * FRAME_SAMPLES) for segment in segments}
        unheard = [segment for segment in segments if not segment.is_delivered(FRAME_SAMPLES)]
        for name in {segment.job.params.voice for segment in unheard}:
            voice, speaker = self._choices[name]
            same = [segment for segment in unheard if segment.job.params.voice == name]
            latents = torch.stack(
                [segment.codes.read(segment.start - before, segment.end + after)[:, :-2].T for segment in same]
            )
            samples = torch.from_numpy(self._halves[voice](latents.numpy(), speaker=speaker)).flatten(1)
            sounds.update(zip(same, samples[:, before * FRAME_SAMPLES :][:, : size * FRAME_SAMPLES], strict=True))
        return [(sounds[segment], None) for segment in segments]
