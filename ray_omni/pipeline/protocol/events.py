"""What a caller receives: `Started`, then deltas, then `Done`. A failure is raised as an `OmniError`."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from ray_omni.pipeline.protocol.request import Audio

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Started:
    """The request is valid, fits, and has a lease in every stage."""

    request_id: str
    prompt_tokens: int
    #: The text of each audio part. Empty for models that take audio directly.
    transcripts: list[str]
    #: The fewest positions that any of its replicas has left after the prompt. None if none has a limit.
    room: int | None = None


@dataclass(frozen=True)
class TextDelta:
    """Whole characters only, so `text` is empty while a character or a stop string is still open."""

    text: str
    token_ids: list[int]


@dataclass(frozen=True, eq=False)
class AudioDelta:
    samples: np.ndarray
    sample_rate: int


@dataclass(frozen=True)
class CodesDelta:
    """The codec's codes, one list for each frame. Sent only if the request sets `return_codes`."""

    frames: list[list[int]]


@dataclass(frozen=True)
class Done:
    finish_reason: FinishReason
    prompt_tokens: int
    completion_tokens: int
    #: Seconds since the request arrived, and bytes. See "Timings" in docs/operating.md.
    timings: dict[str, Any]


Event = Started | TextDelta | AudioDelta | CodesDelta | Done


@dataclass(frozen=True, eq=False)
class Reply:
    request_id: str
    text: str
    token_ids: list[int]
    audio: Audio | None
    codes: list[list[int]]
    transcripts: list[str]
    finish_reason: FinishReason
    prompt_tokens: int
    completion_tokens: int
    timings: dict[str, Any]


async def collect(stream: AsyncGenerator[Event, None]) -> Reply:
    """A whole reply is its stream, joined."""
    async with aclosing(stream):
        events = [event async for event in stream]
    started, done = events[0], events[-1]
    assert isinstance(started, Started) and isinstance(done, Done)
    texts = [event for event in events if isinstance(event, TextDelta)]
    sounds = [event for event in events if isinstance(event, AudioDelta)]
    return Reply(
        request_id=started.request_id,
        text="".join(delta.text for delta in texts),
        token_ids=[token for delta in texts for token in delta.token_ids],
        audio=Audio(np.concatenate([s.samples for s in sounds]), sounds[0].sample_rate) if sounds else None,
        codes=[frame for event in events if isinstance(event, CodesDelta) for frame in event.frames],
        transcripts=started.transcripts,
        finish_reason=done.finish_reason,
        prompt_tokens=done.prompt_tokens,
        completion_tokens=done.completion_tokens,
        timings=done.timings,
    )
