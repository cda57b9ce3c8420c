"""Gets the thinker ready for the next turn, while the last answer plays or the user speaks."""

import asyncio
from contextlib import suppress

from ray_omni.api.realtime.connection import Connection
from ray_omni.api.realtime.items import Item
from ray_omni.api.realtime.prompt import FittedPrompt
from ray_omni.pipeline.control.admission import confirmation


class Preparation:
    """Fills the prefix cache with the next prompt. If the context is nearly full, that is a shortened one.

    A shortened prompt shares no prefix with the old one, and may take many seconds. So turns are answered from the old
    one until it is ready, and only then do the oldest items leave the conversation.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._task: asyncio.Task[None] | None = None

    def start(self) -> None:
        """Start, or start again. What an earlier start computed is still in the cache."""
        self.stop()
        connection = self._connection
        settings = connection.settings
        has_prefix = settings.instructions or settings.tools or connection.conversation.items
        if settings.answers and has_prefix and not connection.service.info.is_remote:
            self._task = connection.tasks.create_task(self._prepare())

    def stop(self) -> None:
        """Leave the thinker to an answer."""
        if self._task:
            self._task.cancel()

    async def _prepare(self) -> None:
        confirmation.set(asyncio.Event())  # A request that is never confirmed leaves no log line or metric.
        connection = self._connection
        conversation = connection.conversation
        next_turn = Item("user", ["Hello."], ["input_text"])
        prompt = FittedPrompt(connection, connection.settings, [*conversation.items, next_turn])
        with suppress(Exception):  # The answer itself will tell of anything that is wrong.
            await prompt.prefill()
            dropped = conversation.remove(prompt.dropped)
            # The client must hear of each removal, even if an answer starts now.
            connection.tasks.create_task(connection.announce_deleted(dropped))
