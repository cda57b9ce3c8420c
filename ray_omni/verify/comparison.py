"""Judges whether a reply agrees with the reference that was forced along it."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from ray_omni.media.items import Audio
from ray_omni.parts.verification import Choice, ReferenceRun, decibels, spectral_decibels
from ray_omni.verify.recording import Recording

#: In float32, how far below the reference's best score a choice may be.
NEAR_TIE = 1e-4
#: In lower precision, the error that three steps in four must stay within, relative to the spread of the logits.
#: The fourth is let off because rounding can send a token to another expert.
_ROUNDING = 0.1
#: How far below the sound its error must be, in float32 and in lower precision.
_FLOAT32_DECIBELS = 40
_ROUNDED_DECIBELS = 15


@dataclass(frozen=True)
class Finding:
    prompt: str
    part: str
    agrees: bool
    detail: str


def compare(
    prompt: str, recording: Recording, reference: ReferenceRun, dtype: torch.dtype, has_exact_weights: bool
) -> Iterator[Finding]:
    """A finding for each network that took part in the reply."""
    reply = recording.reply
    counts = {
        # A text that is given to be read has tokens too, but nobody chose them.
        "thinker": len(reply.token_ids) if recording.request.say is None else 0,
        "talker": len(reply.codes),
        "predictor": sum(len(frame) - 1 for frame in reply.codes),
    }
    is_exact = dtype == torch.float32 and has_exact_weights
    for part, count in counts.items():
        choices = [choice for choice in reference.choices if choice.part == part]
        if count != len(choices):
            yield Finding(prompt, part, False, f"{count} choices, but the reference ends after {len(choices)}")
        elif count:
            logits = recording.logits.get(part, [])[:count]
            yield Finding(prompt, part, *_compare_choices(choices, logits, is_exact))

    if reference.sound and reply.audio:
        yield Finding(prompt, "vocoder", *_compare_sound(reply.audio, reference, dtype))


def _compare_choices(choices: Sequence[Choice], logits: Sequence[torch.Tensor], is_exact: bool) -> tuple[bool, str]:
    errors = [_error(choice, logits[index] if logits else None) for index, choice in enumerate(choices)]
    third_quartile = statistics.quantiles(errors, method="inclusive")[2] if len(errors) > 1 else errors[0]
    # The test is written so that a score of NaN counts as a difference.
    differing = [choice for choice in choices if not choice.shortfall <= NEAR_TIE]

    detail = f"{len(choices) - len(differing)} of {len(choices)} choices the same"
    detail += f", {'logit' if logits else 'choice'} error {third_quartile:.1e}"
    if differing:
        first = differing[0]
        unit = "token" if first.part == "thinker" else "frame"
        detail += f", first other at {unit} {first.position} ({first.shortfall:.2g} below the best)"

    agrees = third_quartile <= _ROUNDING and not (is_exact and differing)
    return agrees, detail


def _error(choice: Choice, ours: torch.Tensor | None) -> float:
    """One step's error, in standard deviations of the reference's logits. Without ours, it is the shortfall."""
    allowed = choice.scores.isfinite()
    if ours is None:
        return float(choice.shortfall / choice.scores[allowed].std())
    allowed &= ~ours.isneginf()
    theirs = choice.scores[allowed]
    return float((ours[allowed] - theirs).std() / theirs.std())


def _compare_sound(ours: Audio, reference: ReferenceRun, dtype: torch.dtype) -> tuple[bool, str]:
    whole = reference.sound
    assert whole
    if ours.sample_rate != whole.sample_rate:
        return False, f"{ours.sample_rate} Hz, but the reference has {whole.sample_rate} Hz"
    if len(ours.samples) != len(whole.samples):
        return False, f"{len(ours.samples)} samples, but a one-piece decode has {len(whole.samples)}"
    if reference.least_spectral_decibels:
        level = spectral_decibels(whole.samples, ours.samples)
        return level >= reference.least_spectral_decibels, f"the same length, {level:.0f} dB from its spectrogram"
    least_decibels = _FLOAT32_DECIBELS if dtype == torch.float32 else _ROUNDED_DECIBELS
    level = decibels(whole.samples, ours.samples)
    return level >= least_decibels, f"{level:.0f} dB from a one-piece decode"
