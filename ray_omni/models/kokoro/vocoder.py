"""Kokoro's vocoder. Its norms take their statistics over a whole utterance, so it decodes one at a time."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from ray_omni.kernels import Kernels
from ray_omni.loading.checkpoint import Checkpoint
from ray_omni.models.kokoro.decoder import KokoroDecoder
from ray_omni.models.kokoro.frames import FRAME_SAMPLES, SAMPLE_RATE, Counts, DecoderInput, heard_sound
from ray_omni.models.kokoro.weights import MODEL_FILE, OnnxWeights
from ray_omni.pipeline.protocol.stream import Stream
from ray_omni.stages.vocoder import Segment, Vocoder


class KokoroVocoder(Vocoder):
    sample_rate = SAMPLE_RATE
    frame_samples = FRAME_SAMPLES
    lookback = 0
    batch_frames = 1

    def __init__(self, checkpoint: Checkpoint, kernels: Kernels) -> None:
        self._device = kernels.device
        self.decoder = KokoroDecoder(OnnxWeights(checkpoint.path(MODEL_FILE), kernels))

    def next_segment(self, codes: Stream, start: int, hurry: bool) -> tuple[int, Hashable] | None:
        end = start + Counts.of(codes.read(start, start + 1)).frames
        if end <= codes.length:
            return end, None
        # A limit on the frames may have cut the last utterance short.
        return (codes.length, None) if codes.complete else None

    def first_sample(self, codes: Stream, frame: int) -> int:
        return Counts.of(codes.read(frame, frame + 1)).heard_before * FRAME_SAMPLES

    def decode(self, segments: Sequence[Segment]) -> list[tuple[torch.Tensor, Any]]:
        return [(self._sound(segment.codes.read(segment.start, segment.end)), None) for segment in segments]

    def _sound(self, frames: torch.Tensor) -> torch.Tensor:
        counts = Counts.of(frames)
        if counts.is_pause:
            return torch.zeros(len(frames) * FRAME_SAMPLES)
        inputs = DecoderInput.of(frames.to(self._device), self.decoder.phoneme_width)
        samples = self.decoder(inputs.phonemes, inputs.pitch, inputs.energy, inputs.timbre[:1])
        return heard_sound(samples.cpu(), range(counts.first_heard, counts.end_heard))
