"""The second half of Piper, from latents to sound, in chunks that equal a one-piece decode of each utterance."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch

from ray_omni.models.piper.halves import vocoder_half
from ray_omni.models.piper.voice_file import FRAME_SAMPLES, SILENT, VoiceFile, choices
from ray_omni.pipeline.protocol.stream import Stream
from ray_omni.stages.vocoder import Segment, Vocoder

#: With fewer frames than this on each side, a chunk's edges differ from a one-piece decode.
_CONTEXT = 12
_FIRST_CHUNK = 16
_LARGEST_CHUNK = 192


class _ChunkShape(NamedTuple):
    """A chunk's frames and those of its context, which all lie within one utterance."""

    before: int
    size: int
    after: int


def _chunk_shape(codes: Stream, start: int) -> _ChunkShape:
    # The talker ends each frame with these two counts.
    before, left = map(int, codes.read(start, start + 1)[0, -2:].tolist())
    if codes.complete:
        left = min(left, codes.length - start)
    if before == SILENT:
        return _ChunkShape(SILENT, left, 0)
    size = min(max(_FIRST_CHUNK, 2 * start), _LARGEST_CHUNK)
    if left < size + 2 * _CONTEXT:
        size = left  # So short a rest is not worth a chunk of its own.
    return _ChunkShape(min(before, _CONTEXT), size, min(left - size, _CONTEXT))


class PiperVocoder(Vocoder):
    batch_frames = _LARGEST_CHUNK
    frame_samples = FRAME_SAMPLES
    lookback = _CONTEXT

    def __init__(self, voices: Sequence[VoiceFile], sample_rate: int, threads: int) -> None:
        self.sample_rate = sample_rate
        self._choices = choices(voices)
        self._halves = {voice: vocoder_half(voice.file(".onnx"), threads) for voice in voices}

    def next_segment(self, codes: Stream, start: int, hurry: bool) -> tuple[int, Hashable] | None:
        shape = _chunk_shape(codes, start)
        if start + shape.size + shape.after > codes.length:
            return None
        return start + shape.size, shape

    def decode(self, segments: Sequence[Segment]) -> list[tuple[torch.Tensor, Any]]:
        shape = _chunk_shape(segments[0].codes, segments[0].start)
        if shape.before == SILENT:
            return [(torch.zeros(shape.size * FRAME_SAMPLES), None) for _ in segments]
        # After a crash, a chunk that the caller already has is dropped anyway, so silence can stand in for it.
        sounds = {segment: torch.zeros(shape.size * FRAME_SAMPLES) for segment in segments}
        wanted = [segment for segment in segments if not segment.is_delivered(FRAME_SAMPLES)]
        for name in {segment.job.params.voice for segment in wanted}:
            batch = [segment for segment in wanted if segment.job.params.voice == name]
            sounds.update(zip(batch, self._decode_in_voice(name, batch, shape), strict=True))
        return [(sounds[segment], None) for segment in segments]

    def _decode_in_voice(self, name: str, segments: Sequence[Segment], shape: _ChunkShape) -> torch.Tensor:
        voice, speaker = self._choices[name]
        frames = [segment.codes.read(segment.start - shape.before, segment.end + shape.after) for segment in segments]
        latents = torch.stack([own[:, :-2].T for own in frames])
        (sound,) = self._halves[voice](latents.numpy(), speaker=speaker)
        samples = torch.from_numpy(sound).flatten(1)
        first = shape.before * FRAME_SAMPLES
        return samples[:, first : first + shape.size * FRAME_SAMPLES]
