"""The frames that Kokoro's talker sends to its vocoder, and which of them are heard.

Kokoro puts a long silence on each side of every utterance. Its norms take their statistics over all of that, so every
frame is decoded, and the silence is cut from the sound afterwards.

A frame is a row of numbers: its phoneme's encoding, the voice's timbre, two pitches, two energies, and the `Counts`.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch

from ray_omni.text.sentences import Ending

SAMPLE_RATE = 24_000
FRAME_SAMPLES = 600
#: A phoneme is heard about this many frames before its duration begins.
_EARLY_FRAMES = 3
#: The duration of a phrase's last phoneme takes in the silence after it. Its sound usually lasts for the first number
#: of frames, and is always over by the second.
_USUAL_SOUND_FRAMES = 8
_LONGEST_SOUND_FRAMES = 10
#: How many frames are kept before the first phoneme's duration begins.
_LEAD_FRAMES = 6
#: How many are kept after the last phoneme's sound. With the next utterance's lead, they make the pause.
_TAIL_FRAMES = {Ending.NOTHING: 0, Ending.CLAUSE: 3, Ending.SENTENCE: 12}
_FADE_SAMPLES = 120


class Counts(NamedTuple):
    """Where a frame's utterance lies. A float32 holds these exactly for over 100 hours of speech."""

    #: How many frames the utterance has.
    frames: int
    #: Those of them that are heard. Nothing is decoded for a pause.
    first_heard: int
    end_heard: int
    is_pause: int
    #: How many frames of the reading were heard before the utterance.
    heard_before: int

    @classmethod
    def of(cls, frames: torch.Tensor) -> "Counts":
        return cls(*map(int, frames[0, -len(cls._fields) :].tolist()))


class DecoderInput(NamedTuple):
    phonemes: torch.Tensor
    #: Every frame has the same.
    timbre: torch.Tensor
    pitch: torch.Tensor
    energy: torch.Tensor

    def as_frames(self, counts: Counts) -> torch.Tensor:
        repeated = torch.tensor(counts, dtype=torch.float32).expand(counts.frames, -1)
        return torch.cat([torch.cat(list(self), 1).cpu(), repeated], 1)

    @classmethod
    def of(cls, frames: torch.Tensor, phoneme_width: int) -> "DecoderInput":
        values = frames[:, : -len(Counts._fields)]
        timbre_width = values.shape[1] - phoneme_width - 4
        return cls(*(part.contiguous() for part in values.split([phoneme_width, timbre_width, 2, 2], 1)))


def heard_frames(phonemes: Sequence[str], durations: Sequence[int], ending: Ending) -> range:
    """`durations` has one entry more on each side, for the marks that begin and end an utterance."""
    sounding = [index for index, phoneme in enumerate(phonemes, 1) if phoneme.isalpha()] or [1]
    start = sum(durations[: sounding[0]])
    end = sum(durations[: sounding[-1]]) + _LONGEST_SOUND_FRAMES
    return range(max(start - _LEAD_FRAMES, 0), min(end + _TAIL_FRAMES[ending], sum(durations)))


def phoneme_samples(durations: Sequence[int], heard: range) -> list[range]:
    """Where each phoneme is in the sound of the heard frames. `durations` is as for `heard_frames`."""

    def sample(frame: int) -> int:
        return min(max(frame - _EARLY_FRAMES - heard.start, 0), len(heard)) * FRAME_SAMPLES

    spans = pairwise(accumulate(durations[:-1]))
    return [range(sample(start), sample(min(end, start + _USUAL_SOUND_FRAMES))) for start, end in spans]


def heard_sound(samples: torch.Tensor, heard: range) -> torch.Tensor:
    """The sound of these frames. It fades in and out over 5 ms, so that a cut makes no click."""
    kept = samples[heard.start * FRAME_SAMPLES : heard.stop * FRAME_SAMPLES].clone()
    if len(kept):
        ramp = torch.linspace(0, 1, _FADE_SAMPLES)
        kept[:_FADE_SAMPLES] *= ramp
        kept[-_FADE_SAMPLES:] *= ramp.flip(0)
    return kept
