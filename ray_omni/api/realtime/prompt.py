"""Asks the service about a conversation, with as many of its turns as fit."""

import asyncio
import math
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import replace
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


class FittedPrompt:
    """A conversation as a request, without the oldest turns if they do not fit."""

    def __init__(self, connection: Connection, settings: SessionSettings, items: list[Item]) -> None:
        self._connection = connection
        self._settings = settings
        self.items = [item for item in items if item.is_for_model]
        #: The items that did not fit.
        self.dropped: list[Item] = []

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
        """Leave the items in the thinker's prefix cache, for an answer that will have one more turn."""
        confirmation.set(asyncio.Event())  # A request that is never confirmed leaves no log line or metric.
        with suppress(Exception):  # The answer itself will tell of anything that is wrong.
            request = self._request([*self.items, Item("user", ["."], ["input_text"])])
            request = replace(request, speak=False, thinker=Sampling(max_tokens=1))
            async with aclosing(self._connection.service.stream(request)) as events:
                async for event in events:
                    if isinstance(event, TextDelta):
                        return

    async def stream(self) -> AsyncGenerator[Event, None]:
        """Only the service can count a prompt's tokens, so ask with fewer turns until it fits."""
        items = self.items
        truncation = self._settings.truncation
        if isinstance(truncation, RetentionRatio):
            # A task of its own keeps the `confirmation` that `_measure` sets away from the answer.
            items = await asyncio.create_task(retained(items, truncation, self._measure, self._spare_tokens))
        while True:
            fewer = items if truncation == "disabled" else without_oldest(items, max(1, count_turns(items) // 4))
            can_trim = len(fewer) < len(items)
            async with aclosing(self._connection.service.stream(self._request(items))) as events:
                try:
                    started = await anext(events)
                except ContextOverflow:
                    if not can_trim:
                        raise
                else:
                    assert isinstance(started, Started)
                    use_transcripts(items, started.transcripts)
                    if self._spare_tokens(started) >= 0 or not can_trim:
                        self.dropped = [item for item in self.items if item not in items]
                        yield started
                        async for event in events:
                            yield event
                        return
            items = fewer

    def _spare_tokens(self, started: Started) -> float:
        """How many more tokens the prompt could have, and still leave room for its answer."""
        if started.room is None:
            return math.inf
        wanted = self._settings.max_output_tokens or _ANSWER_TOKENS
        return started.room - min(wanted, (started.prompt_tokens + started.room) // 4)

    async def _measure(self, items: list[Item]) -> Started | None:
        """Start a request only to learn the length of its prompt. Unconfirmed, it leaves no log line or metric."""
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
            **tool_fields(settings.tools, settings.tool_choice, settings.parallel_tool_calls),
            **self._common_fields(),
        )

    def _common_fields(self) -> dict[str, Any]:
        settings = self._settings
        connection = self._connection
        voice = connection.service.info.unaliased(settings.audio.output.voice) if settings.speaks else None
        return {"speak": settings.speaks, "voice": voice, "seed": settings.seed, "request_id": connection.request_id}
