"""Streams answers from the endpoint."""

import asyncio
import logging
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Any

import openai

from ray_omni.models.remote import errors
from ray_omni.models.remote.chunks import ChunkReader
from ray_omni.models.remote.settings import RemoteSettings
from ray_omni.pipeline.protocol.graph import EndOfInput, Usage

logger = logging.getLogger("ray_omni")

_FIRST_PAUSE_S = 0.25
#: A caller on the line cannot wait longer than this for a retry.
_LONGEST_PAUSE_S = 3
#: The SDK would add these from the environment, and they are meant for OpenAI alone.
_OPENAI_HEADERS = ("OpenAI-Organization", "OpenAI-Project")


class Endpoint:
    def __init__(self, model: str, settings: RemoteSettings) -> None:
        self.settings = settings
        self.key = settings.read_key()
        self._model = model
        # Given no key, the SDK would send the one in OPENAI_API_KEY to this address.
        self._client = openai.AsyncOpenAI(
            base_url=settings.base_url, api_key=self.key or "none", timeout=settings.timeout_s, max_retries=0
        )

    async def chunks(self, body: dict[str, Any]) -> AsyncGenerator[dict[str, Any], None]:
        """Closing this generator closes the request."""
        stream = await self._client.chat.completions.create(
            model=self._model,
            messages=body["messages"],
            stream=True,
            stream_options={"include_usage": True},
            extra_body=self.settings.extra_body | body,
            extra_headers=dict.fromkeys(_OPENAI_HEADERS, openai.omit),
        )
        async with stream:
            while True:
                # The SDK's own time-out is put off by the comments with which a proxy keeps a connection open.
                async with asyncio.timeout(self.settings.timeout_s):
                    chunk = await anext(stream, None)
                if chunk is None:
                    return
                yield chunk.to_dict(warnings=False)


class RemoteAnswer:
    """One request's answer. `connect` waits for its first items, and `items` then gives them all."""

    def __init__(self, endpoint: Endpoint, body: dict[str, Any], label: str | None) -> None:
        self._endpoint = endpoint
        self._body = body
        self._label = label
        self._reader = ChunkReader()
        #: The items that have come, and then the answer's ending or its error.
        self._queue: asyncio.Queue[list[Any] | EndOfInput | Exception] = asyncio.Queue()
        self._first: list[Any] | EndOfInput = []
        self._has_begun = False

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[None]:
        """A fault before the first token is raised here, so the caller gets a status code and not a broken stream."""
        receiving = asyncio.create_task(self._receive())
        try:
            self._first = await self._next()
            yield
        finally:
            receiving.cancel()

    async def items(self) -> AsyncIterator[list[Any] | EndOfInput]:
        yield self._first
        while True:
            yield await self._next()

    def usage(self) -> Usage:
        return self._reader.usage

    async def _next(self) -> list[Any] | EndOfInput:
        entry = await self._queue.get()
        if isinstance(entry, Exception):
            raise entry
        return entry

    async def _receive(self) -> None:
        """Read the whole answer as fast as it comes. An endpoint may drop a reader that is as slow as speech."""
        settings = self._endpoint.settings
        for attempt in range(settings.retries + 1):
            try:
                await self._read_stream()
                return
            except Exception as error:
                shown = errors.translate(error, self._endpoint.key, settings.timeout_s)
                wait_s = errors.retry_after_s(error)
            # Once a token has been passed on, another try would begin a different answer.
            if self._has_begun or wait_s is None or wait_s > _LONGEST_PAUSE_S or attempt == settings.retries:
                self._queue.put_nowait(shown)
                return
            logger.warning("request %s: the thinker's endpoint gave %s, and is asked again", self._label, shown.code)
            await asyncio.sleep(max(wait_s, min(_FIRST_PAUSE_S * 2**attempt, _LONGEST_PAUSE_S)))

    async def _read_stream(self) -> None:
        self._reader = ChunkReader()
        async with aclosing(self._endpoint.chunks(self._body)) as chunks:
            async for chunk in chunks:
                if items := self._reader.read(chunk):
                    self._put(items)
        if not self._reader.finish:
            raise errors.cut_short()
        self._put(EndOfInput(self._reader.finish))

    def _put(self, entry: list[Any] | EndOfInput) -> None:
        self._queue.put_nowait(entry)
        self._has_begun = True
