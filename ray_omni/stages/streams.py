"""The streams between these stages, and what one item of each is. `/v1/status` counts them under these names."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import TYPE_CHECKING, Any

from ray_omni.pipeline.protocol.events import AudioDelta, CodesDelta, Logprob, TextDelta, ToolCallDelta
from ray_omni.pipeline.protocol.graph import StreamSpec

if TYPE_CHECKING:
    from ray_omni.pipeline.settings import Flow

# [token, text] for each sampled token, the stop token included. A dict may follow, with its "reasoning", its "calls" as
# [index, name, arguments] and its "logprobs" as [token, bytes, value]. The first token's has "cached_tokens".
ANSWER = "answer"
SPEECH_TEXT = "words"  # [token, text] for each token that is to be spoken. A model with no tokenizer gives None.
PROMPT_HIDDEN_STATES = "prompt_rows"  # the thinker's hidden state at one of `Prompt.captured_positions`
ANSWER_HIDDEN_STATES = "answer_rows"  # the thinker's hidden state for one item of SPEECH_TEXT
CODES = "codes"  # one frame: a list of codes, or a vector of latents
AUDIO = "audio"  # one float32 sample


def text_delta(items: Sequence[Any], call_prefix: str = "") -> TextDelta:
    """A call's id is `call_prefix` and its index."""
    extras = [item[2] for item in items if len(item) > 2]
    calls = groupby((call for extra in extras for call in extra.get("calls", ())), lambda call: call[:2])
    scored = [extra["logprobs"] for extra in extras if "logprobs" in extra]
    return TextDelta(
        "".join(item[1] for item in items),
        [item[0] for item in items if item[0] is not None],
        reasoning="".join(extra.get("reasoning", "") for extra in extras),
        reasoning_tokens=sum("reasoning" in extra for extra in extras),
        tool_calls=tuple(
            ToolCallDelta(index, f"{call_prefix}{index}", name, "".join(call[2] for call in run))
            for (index, name), run in calls
        ),
        logprobs=tuple(replace(Logprob(*own), top=[Logprob(*row) for row in top]) for own, *top in scored),
        cached_tokens=sum(extra.get("cached_tokens", 0) for extra in extras),
    )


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
