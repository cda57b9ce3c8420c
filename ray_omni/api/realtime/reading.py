"""A response that reads a text aloud. OpenAI has no event for that, so clients ask for it in words."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

import numpy as np

from ray_omni.api.realtime.connection import Connection
from ray_omni.api.realtime.items import Item
from ray_omni.api.realtime.prompt import FittedPrompt
from ray_omni.api.realtime.schema import SessionSettings
from ray_omni.common.errors import BadRequest
from ray_omni.media.encode import PAUSE_S
from ray_omni.pipeline.protocol.events import AudioDelta, Done, Event, Started
from ray_omni.pipeline.protocol.request import Request

#: How the instructions of OpenAI's Agents SDK and of Open WebUI begin.
_ASKING = ("read the user text aloud verbatim", "you are a text-to-speech renderer")


def asks_for_reading(settings: SessionSettings, items: list[Item]) -> bool:
    is_text = all(item.role == "user" and set(item.kinds) == {"input_text"} for item in items)
    return bool(items) and is_text and settings.instructions.lstrip().lower().startswith(_ASKING)


class VerbatimPrompt(FittedPrompt):
    """The text goes to the voice as it is. A chat model would answer it, or reword it."""

    def __init__(self, connection: Connection, settings: SessionSettings, items: list[Item]) -> None:
        super().__init__(connection, settings, [])
        self._text = "\n".join("".join(map(str, item.parts)) for item in items)
        most = connection.limits.max_speech_characters
        if len(self._text) > most:
            message = f"response.input is over {most:,} characters (limits.max_speech_characters)."
            raise BadRequest(message, "response.input")

    async def stream(self) -> AsyncGenerator[Event, None]:
        """The SDK takes a reading with no sound for a failure, so a text with no words gives a pause."""
        rate = self._connection.service.info.sample_rate
        has_sound = False
        async with aclosing(self._read()) as events:
            async for event in events:
                if isinstance(event, AudioDelta) and len(event.samples):
                    has_sound = True
                if isinstance(event, Done) and self._settings.speaks and not has_sound:
                    yield AudioDelta(np.zeros(round(PAUSE_S * rate), np.float32), rate)
                yield event

    def _read(self) -> AsyncGenerator[Event, None]:
        if self._text.strip():
            return self._connection.service.stream(
                Request(say=self._text, return_word_times=True, **self._common_fields())
            )
        return _nothing()


async def _nothing() -> AsyncGenerator[Event, None]:
    yield Started("", 0, [])
    yield Done("stop", 0, 0, {"stages": {}})
