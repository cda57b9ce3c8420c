"""Changes the sample rate of sound, for a model."""

import soxr
import torch

from ray_omni.media.items import Audio


def at_rate(audio: Audio, rate: int) -> torch.Tensor:
    samples = audio.samples.astype("float32")
    return torch.from_numpy(samples if audio.sample_rate == rate else soxr.resample(samples, audio.sample_rate, rate))
