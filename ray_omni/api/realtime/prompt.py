"""Asks the service about a conversation, with as many of its turns as fit."""

import asyncio
import math
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Any

from ray_omni.api.answer_options import effort_variables
from ray_omni.api.realtime.connection import Connection
from ray_omni.api.realtime.conversation import count_turns, use_transcripts, without_oldest
from ray_omni.api.realtime.history import to_messages
from ray_omni.api.realtime.items import NO_WORDS, Item
from ray_omni.api.realtime.retention import retained
from ray_omni.api.realtime.schema import RetentionRatio, SessionSettings
from ray_omni.common.errors import ContextOverflow
from ray_omni.pipeline.control.admission import confirmation
from ray_omni.pipeline.protocol.events import Event, Started, TextDelta
from ray_omni.pipeline.protocol.request import Message, Request, Sampling
from ray_omni.schemas.tools import tool_fields

#: Older turns are dropped to leave an answer this many tokens, or a quarter of a smaller context.
_ANSWER_TOKENS = 1024
#: A shortened prompt is prepared while this share of the context is still free, besides the room for an answer.
_EARLY_SHARE = 1 / 8
_CHARACTERS_PER_TOKEN = 4


class FittedPrompt:
    """A conversation as a request, without the oldest turns if they do not fit."""

    def __init__(self, connection: Connection, settings: SessionSettings, items: list[Item]) -> None:
        self._connection = connection
        self._settings = settings
        self.items = [item for item in items if item.is_for_model]
        #: The items that did not fit.
        self.dropped: list[Item] = []
        #: Whether its answer may leave so little room that a shortened prompt should be prepared.
        self.is_nearly_full = False

    async def wait_for_transcripts(self) -> None:
        """A turn whose transcription failed stays as sound, which the service then hears by itself."""
        if not self._connection.service.info.reads_transcripts:
            return
        for item in self.items:
            if item.transcription:
                transcript = await asyncio.shield(item.transcription)
                if not transcript.error:
                    item.set_transcript(transcript.text, in_place=True)

    async def prefill(self) -> None:
        """Leave the prompt in the thinker's prefix cache, shortened as it will have to be within a few turns."""
        async with aclosing(self._fitted(is_early=True)) as events:
            async for event in events:
                if isinstance(event, TextDelta):
                    return

    def stream(self) -> AsyncGenerator[Event, None]:
        return self._fitted(is_early=False)

    async def _fitted(self, is_early: bool) -> AsyncGenerator[Event, None]:
        """Only the service can count a prompt's tokens, so ask with fewer turns until it fits."""
        conversation = self._connection.conversation
        truncation = self._settings.truncation
        spare_tokens = partial(self._spare_tokens, is_early=is_early)
        items = self.items
        if is_early and truncation != "disabled":
            items = self._without_expiring(items)
        if isinstance(truncation, RetentionRatio):
            # A task of its own keeps the `confirmation` that `_measure` sets away from the answer.
            items = await asyncio.create_task(retained(items, truncation, self._measure, spare_tokens))
        while True:
            fewer = self._fewer(items)
            can_trim = len(fewer) < len(items)
            request = self._request(items)
            if is_early:
                request = replace(request, speak=False, thinker=Sampling(max_tokens=1))
            async with aclosing(self._connection.service.stream(request)) as events:
                try:
                    started = await anext(events)
                except ContextOverflow:
                    if not can_trim:
                        raise
                else:
                    assert isinstance(started, Started)
                    use_transcripts(items, started.transcripts)
                    if spare_tokens(started) >= 0 or not can_trim:
                        self.dropped = [item for item in self.items if item not in items]
                        self.is_nearly_full = self._spare_tokens(started, is_early=True) < self._answer_tokens(started)
                        if is_early:
                            conversation.expiring = self.dropped
                        yield started
                        async for event in events:
                            yield event
                        return
            items = fewer

    def _fewer(self, items: list[Item]) -> list[Item]:
        """The next shorter prompt to try. One that has been partly prepared comes first."""
        if self._settings.truncation == "disabled":
            return items
        prepared = self._without_expiring(items)
        return prepared if len(prepared) < len(items) else without_oldest(items, max(1, count_turns(items) // 4))

    def _without_expiring(self, items: list[Item]) -> list[Item]:
        return [item for item in items if item not in self._connection.conversation.expiring]

    def _spare_tokens(self, started: Started, is_early: bool) -> float:
        """How many more tokens the prompt could have, and still leave room for its answer."""
        if started.room is None:
            return math.inf
        margin = _EARLY_SHARE * (started.prompt_tokens + started.room) if is_early else 0
        return started.room - self._answer_tokens(started) - margin

    def _answer_tokens(self, started: Started) -> int:
        context = started.prompt_tokens + (started.room or 0)
        return min(self._settings.max_output_tokens or _ANSWER_TOKENS, context // 4)

    async def _measure(self, items: list[Item]) -> Started | None:
        """Start a request only to learn the length of its prompt. Unconfirmed, it leaves no log line or metric."""
        if self._connection.service.info.is_remote:
            # Such a request would cost money, so the length is estimated.
            characters = sum(len(part) for item in items for part in item.parts if isinstance(part, str))
            return Started("", characters // _CHARACTERS_PER_TOKEN, [])
        confirmation.set(asyncio.Event())
        async with aclosing(self._connection.service.stream(self._request(items))) as events:
            try:
                started = await anext(events)
            except ContextOverflow:
                return None
        assert isinstance(started, Started)
        use_transcripts(items, started.transcripts)
        return started

    def _request(self, items: list[Item]) -> Request:
        settings = self._settings
        messages = to_messages(items)
        if settings.instructions:
            messages.insert(0, Message("system", settings.instructions))
        if not messages:
            # An agent may be asked to speak first, with no instructions.
            messages = [Message("user", NO_WORDS)]
        return Request(
            messages,
            thinker=Sampling(max_tokens=settings.max_output_tokens, temperature=settings.temperature),
            chat_template_kwargs=effort_variables(settings.reasoning.effort) | settings.chat_template_kwargs,
            return_word_times=settings.speaks,
            **tool_fields(settings.tools, settings.tool_choice, settings.parallel_tool_calls),
            **self._common_fields(),
        )

    def _common_fields(self) -> dict[str, Any]:
        settings = self._settings
        connection = self._connection
        voice = connection.service.info.unaliased(settings.audio.output.voice) if settings.speaks else None
        return {"speak": settings.speaks, "voice": voice, "seed": settings.seed, "request_id": connection.request_id}
