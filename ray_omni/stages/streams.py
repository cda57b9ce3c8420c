"""The streams between these stages, and what one item of each is. `/v1/status` counts them under these names."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ray_omni.pipeline.protocol.events import AudioDelta, CodesDelta, TextDelta
from ray_omni.pipeline.protocol.graph import StreamSpec

if TYPE_CHECKING:
    from ray_omni.pipeline.settings import Flow

ANSWER = "answer"  # [token, text] for each sampled token, the stop token included
SPEECH_TEXT = "words"  # [token, text] for each token that is to be spoken. A model with no tokenizer gives None.
PROMPT_HIDDEN_STATES = "prompt_rows"  # the thinker's hidden state at one of `Prompt.captured_positions`
ANSWER_HIDDEN_STATES = "answer_rows"  # the thinker's hidden state for one item of SPEECH_TEXT
CODES = "codes"  # one frame: a list of codes, or a vector of latents
AUDIO = "audio"  # one float32 sample


def text_delta(items: Sequence[Any]) -> TextDelta:
    return TextDelta("".join(text for _, text in items), [token for token, _ in items if token is not None])


def codes_delta(frames: Sequence[Sequence[int]]) -> CodesDelta:
    return CodesDelta([list(frame) for frame in frames])


def speech_streams(flow: Flow, sample_rate: int, frame_samples: int, **codes: Any) -> list[StreamSpec]:
    """Frames from the talker to the vocoder, and sound from there to the caller. `codes` adds to the first."""
    samples = flow.seconds_ahead * sample_rate
    return [
        StreamSpec(CODES, "talker", ["vocoder"], window=math.ceil(samples / frame_samples), **codes),
        StreamSpec(
            AUDIO,
            "vocoder",
            window=math.ceil(samples),
            to_event=lambda sound: AudioDelta(sound.clone().numpy(), sample_rate),
        ),
    ]
