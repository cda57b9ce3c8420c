"""A running service, from a Ray driver or from another deployment."""

import asyncio
import threading
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Generator, Iterable
from functools import partial
from typing import Any, Self

from ray import serve
from ray.exceptions import RayTaskError
from ray.serve.handle import DeploymentHandle

from ray_omni.cluster import private
from ray_omni.cluster.pieces import InboxAddress, send_pieces
from ray_omni.dicts import RequestLike, to_request
from ray_omni.pipeline.errors import BadRequest, OmniError
from ray_omni.pipeline.protocol.events import Event, Reply
from ray_omni.pipeline.protocol.request import Audio

__all__ = ["Client"]

_Pieces = Iterable[str] | AsyncIterable[str]


class Client:
    """Failures are raised as `OmniError`. Closing a stream, or cancelling a call, aborts its request.

    A request is a `Request`, a text or a list of messages, and keywords set its other fields.
    In a deployment, or anywhere else with a running event loop, use the `_async` methods.
    """

    def __init__(self, app: str | DeploymentHandle = "omni") -> None:
        handle = serve.get_app_handle(app) if isinstance(app, str) else app
        self._whole: Any = handle.options(stream=False)
        self._streamed: Any = handle.options(stream=True)

    @classmethod
    def attach(cls, port: int = 8000) -> Self:
        """Join the Ray cluster of your own `ray-omni serve` on this machine, in place of `ray.init`."""
        private.join(port)
        return cls()

    def generate(self, request: RequestLike, **fields: Any) -> Reply:
        with _Call(self._whole.generate, to_request(request, fields)) as call:
            return call.replies.result()

    def stream(
        self, request: RequestLike, *, more: _Pieces | None = None, **fields: Any
    ) -> Generator[Event, None, None]:
        """With `more`, each piece is added to the request's `say` as it comes. It is read on another thread."""
        with _Call(self._streaming(more), to_request(request, fields)) as call:
            if more is not None:
                sending = call.send(next(call.replies), _each_piece(more, may_block=True))
                threading.Thread(target=asyncio.run, args=[sending], daemon=True).start()
            yield from call.replies

    def transcribe(self, audio: Audio, language: str | None = None) -> str:
        with _Call(self._whole.transcribe, audio, language) as call:
            return call.replies.result()

    def status(self) -> dict[str, Any]:
        with _Call(self._whole.status) as call:
            return call.replies.result()

    async def generate_async(self, request: RequestLike, **fields: Any) -> Reply:
        with _Call(self._whole.generate, to_request(request, fields)) as call:
            return await call.replies

    async def stream_async(
        self, request: RequestLike, *, more: _Pieces | None = None, **fields: Any
    ) -> AsyncGenerator[Event, None]:
        with _Call(self._streaming(more), to_request(request, fields)) as call:
            sender = None
            if more is not None:
                sender = asyncio.create_task(call.send(await anext(call.replies), _each_piece(more, may_block=False)))
            try:
                async for event in call.replies:
                    yield event
            finally:
                if sender:
                    sender.cancel()

    async def transcribe_async(self, audio: Audio, language: str | None = None) -> str:
        with _Call(self._whole.transcribe, audio, language) as call:
            return await call.replies

    async def status_async(self) -> dict[str, Any]:
        with _Call(self._whole.status) as call:
            return await call.replies

    def _streaming(self, more: _Pieces | None) -> Any:
        if more is None:
            return self._streamed.stream
        if not isinstance(more, Iterable | AsyncIterable):
            raise BadRequest("more must be an iterable of text.", "more")
        return self._streamed.options(method_name="_stream_open")


class _Call:
    def __init__(self, method: Any, *arguments: Any) -> None:
        self.replies = method.remote(*arguments)
        #: What the caller's own source of text raised.
        self._fault: Exception | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._fault:
            raise self._fault from None
        if isinstance(error, RayTaskError) and isinstance(error.cause, OmniError):
            raise error.cause from None
        if error:
            self.replies.cancel()

    async def send(self, address: InboxAddress, more: AsyncIterable[str]) -> None:
        try:
            await send_pieces(address, more)
        except Exception as error:
            self._fault = error
            self.replies.cancel()


async def _each_piece(pieces: _Pieces, may_block: bool) -> AsyncIterator[Any]:
    """A loop with a daemon thread of its own may block. A worker thread that waits for text would hold up the exit."""
    if isinstance(pieces, AsyncIterable):
        async for piece in pieces:
            yield piece
        return
    take = partial(next, iter(pieces), end := object())
    while (taken := take() if may_block else await asyncio.to_thread(take)) is not end:
        yield taken
