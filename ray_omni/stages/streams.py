"""The streams between these stages, and what one item of each is. `/v1/status` counts them under these names."""

import math
import secrets
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

from ray_omni.pipeline.protocol.events import AudioDelta, CodesDelta, Logprob, TextDelta, ToolCallDelta
from ray_omni.pipeline.protocol.graph import StreamSpec
from ray_omni.pipeline.settings import Flow

#: [token, text] for each sampled token, the stop token included. A dict may follow, with any of these keys:
#: "reasoning", "calls" as [index, name, arguments], "logprobs" as [token, bytes, value], and "cached_tokens".
ANSWER = "answer"
#: [token, text] for each token that is to be spoken. The token is None if the model has no tokenizer.
SPEECH_TEXT = "words"
#: The thinker's hidden state at one of `Prompt.captured_positions`.
PROMPT_HIDDEN_STATES = "prompt_rows"
#: The thinker's hidden state for one item of `SPEECH_TEXT`.
ANSWER_HIDDEN_STATES = "answer_rows"
#: One frame: a list of codes, or a vector of latents.
CODES = "codes"
#: One float32 sample.
AUDIO = "audio"


def text_delta(items: Sequence[Any], call_prefix: str = "") -> TextDelta:
    """The event for some items of `ANSWER` or `SPEECH_TEXT`. A call's id is `call_prefix` and its index."""
    extras = [item[2] for item in items if len(item) > 2]
    call_pieces = [piece for extra in extras for piece in extra.get("calls", ())]
    return TextDelta(
        "".join(item[1] for item in items),
        [item[0] for item in items if item[0] is not None],
        reasoning="".join(extra.get("reasoning", "") for extra in extras),
        reasoning_tokens=sum("reasoning" in extra for extra in extras),
        tool_calls=_call_deltas(call_pieces, call_prefix),
        logprobs=tuple(_logprob(extra["logprobs"]) for extra in extras if "logprobs" in extra),
        cached_tokens=sum(extra.get("cached_tokens", 0) for extra in extras),
    )


def answer_events() -> Callable[[Sequence[Any]], TextDelta]:
    """Makes the events of one answer, whose calls get ids that no other answer's have."""
    return partial(text_delta, call_prefix=f"call_{secrets.token_hex(10)}_")


def _call_deltas(pieces: Sequence[Any], call_prefix: str) -> tuple[ToolCallDelta, ...]:
    """One delta for each call, with the arguments of all its pieces."""
    deltas = []
    for (index, name), own in groupby(pieces, lambda piece: piece[:2]):
        arguments = "".join(piece[2] for piece in own)
        deltas.append(ToolCallDelta(index, f"{call_prefix}{index}", name, arguments))
    return tuple(deltas)


def _logprob(rows: Sequence[Any]) -> Logprob:
    """The first row is the sampled token's, and the others are the likeliest tokens'."""
    sampled, *likeliest = (Logprob(*row) for row in rows)
    return replace(sampled, top=likeliest)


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
