"""What a caller receives: `Started`, then deltas, then `Done`. A failure is raised as an `OmniError`."""

from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from ray_omni.media.items import Audio
from ray_omni.pipeline.protocol.request import Message
from ray_omni.pipeline.protocol.tools import ToolCall

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class Started:
    """The request is valid, fits, and has a lease in every stage."""

    request_id: str
    prompt_tokens: int
    #: The text of each audio part. Empty for models that take audio directly.
    transcripts: list[str]
    #: The fewest positions that any of its replicas has left after the prompt. None if none has a limit.
    room: int | None = None
    #: `Done.left_out`, if the whole text is known at the start.
    left_out: Sequence[str] = field(default=(), kw_only=True)


@dataclass(frozen=True)
class ToolCallDelta:
    """More of the arguments of the answer's call number `index`. Calls come one after another."""

    index: int
    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class Logprob:
    """A token's log-probability among those that its grammar allows, before any temperature or penalty."""

    token_id: int
    #: It may be part of a character.
    utf8: bytes
    logprob: float
    #: The likeliest tokens in its place.
    top: Sequence["Logprob"] = ()


@dataclass(frozen=True)
class TextDelta:
    """What some tokens added: to the reasoning, then to the text, then to the calls.

    Whole characters only, so all three are empty while a character, a stop string or a call's name is still open.
    """

    text: str
    token_ids: list[int]
    reasoning: str = field(default="", kw_only=True)
    #: How many of the tokens added to the reasoning.
    reasoning_tokens: int = field(default=0, kw_only=True)
    tool_calls: Sequence[ToolCallDelta] = field(default=(), kw_only=True)
    #: One for each token, if the request asked.
    logprobs: Sequence[Logprob] = field(default=(), kw_only=True)
    #: With the answer's first token: `Done.cached_tokens`, for a caller that may not read to the end.
    cached_tokens: int = field(default=0, kw_only=True)


@dataclass(frozen=True, eq=False)
class AudioDelta:
    samples: np.ndarray
    sample_rate: int


@dataclass(frozen=True)
class CodesDelta:
    """The codec's codes, one list for each frame. Sent only if the request sets `return_codes`."""

    frames: list[list[int]]


@dataclass(frozen=True)
class SpokenWord:
    """A word as it is written, and when it is said. The times count from the start of the answer's sound."""

    text: str
    start_s: float
    end_s: float


@dataclass(frozen=True)
class WordsDelta:
    """It comes before the sound of its words, if the request sets `return_word_times` and the voice knows them."""

    words: list[SpokenWord]


@dataclass(frozen=True)
class Done:
    finish_reason: FinishReason
    prompt_tokens: int
    completion_tokens: int
    #: Seconds since the request arrived, and bytes. See "Timings" in docs/operating.md.
    timings: dict[str, Any]
    #: How many of the prompt's tokens were found in the prefix cache.
    cached_tokens: int = field(default=0, kw_only=True)
    #: The words that were not spoken, because they are in a script that the voice cannot read.
    left_out: Sequence[str] = field(default=(), kw_only=True)


Event = Started | TextDelta | AudioDelta | CodesDelta | WordsDelta | Done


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
    reasoning: str = ""
    tool_calls: Sequence[ToolCall] = ()
    logprobs: Sequence[Logprob] = ()
    #: How many of the prompt's tokens were found in the prefix cache.
    cached_tokens: int = 0
    #: The words that were not spoken, because they are in a script that the voice cannot read.
    left_out: Sequence[str] = ()
    words: Sequence[SpokenWord] = ()

    @property
    def message(self) -> Message:
        """This answer as a turn of the conversation."""
        return Message("assistant", self.text, tool_calls=self.tool_calls, reasoning=self.reasoning)


def joined_calls(deltas: Iterable[ToolCallDelta]) -> list[ToolCall]:
    pieces: dict[tuple[str, str], list[str]] = {}
    for delta in deltas:
        pieces.setdefault((delta.id, delta.name), []).append(delta.arguments)
    return [ToolCall(*call, "".join(arguments)) for call, arguments in pieces.items()]


async def collect(stream: AsyncGenerator[Event, None]) -> Reply:
    """A whole reply is its stream, joined."""
    async with aclosing(stream):
        events = [event async for event in stream]
    started = events[0]
    done = events[-1]
    assert isinstance(started, Started) and isinstance(done, Done)
    texts = [event for event in events if isinstance(event, TextDelta)]
    sounds = [event for event in events if isinstance(event, AudioDelta)]
    audio = None
    if sounds:
        audio = Audio(np.concatenate([sound.samples for sound in sounds]), sounds[0].sample_rate)
    return Reply(
        request_id=started.request_id,
        text="".join(delta.text for delta in texts),
        token_ids=[token for delta in texts for token in delta.token_ids],
        audio=audio,
        codes=[frame for event in events if isinstance(event, CodesDelta) for frame in event.frames],
        transcripts=started.transcripts,
        finish_reason=done.finish_reason,
        prompt_tokens=done.prompt_tokens,
        completion_tokens=done.completion_tokens,
        timings=done.timings,
        reasoning="".join(delta.reasoning for delta in texts),
        tool_calls=joined_calls(call for delta in texts for call in delta.tool_calls),
        logprobs=[logprob for delta in texts for logprob in delta.logprobs],
        cached_tokens=done.cached_tokens,
        left_out=done.left_out,
        words=[word for event in events if isinstance(event, WordsDelta) for word in event.words],
    )
