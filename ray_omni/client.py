"""A running service, from a Ray driver or from another deployment."""

import asyncio
import threading
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Generator, Iterable
from typing import Any, Self

from ray import serve
from ray.exceptions import RayTaskError
from ray.serve.handle import DeploymentHandle

from ray_omni.cluster import attach
from ray_omni.cluster.pieces import InboxAddress, send_pieces
from ray_omni.common.errors import BadRequest, OmniError
from ray_omni.dicts import RequestLike, to_request
from ray_omni.media.items import Audio
from ray_omni.pipeline.protocol.events import Event, Reply

__all__ = ["Client"]

_Pieces = Iterable[str] | AsyncIterable[str]
_END = object()


class Client:
    """Failures are raised as `OmniError`. Closing a stream, or cancelling a call, aborts its request.

    A request is a `Request`, a text or a list of messages, and keywords set its other fields.
    In a deployment, or anywhere else with a running event loop, use the `_async` methods.
    """

    def __init__(self, app: str | DeploymentHandle = "omni") -> None:
        handle = serve.get_app_handle(app) if isinstance(app, str) else app
        self._handle: Any = handle.options(stream=False)
        self._streaming_handle: Any = handle.options(stream=True)

    @classmethod
    def attach(cls, port: int = 8000) -> Self:
        """Join the Ray cluster of your own `ray-omni serve` on this machine, in place of `ray.init`."""
        attach.join(port)
        return cls()

    def generate(self, request: RequestLike, **fields: Any) -> Reply:
        with _HandleCall(self._handle.generate, to_request(request, fields)) as call:
            return call.response.result()

    def stream(
        self, request: RequestLike, *, more: _Pieces | None = None, **fields: Any
    ) -> Generator[Event, None, None]:
        """With `more`, each piece is added to the request's `say` as it comes. It is read on another thread."""
        with _HandleCall(self._stream_method(more), to_request(request, fields)) as call:
            if more is not None:
                inbox = next(call.response)
                # A daemon thread may block on `more` for ever, and still let the program exit.
                sending = call.send(inbox, _iterate(more, may_block=True))
                threading.Thread(target=asyncio.run, args=[sending], daemon=True).start()
            yield from call.response

    def transcribe(self, audio: Audio, language: str | None = None) -> str:
        with _HandleCall(self._handle.transcribe, audio, language) as call:
            return call.response.result()

    def status(self) -> dict[str, Any]:
        with _HandleCall(self._handle.status) as call:
            return call.response.result()

    async def generate_async(self, request: RequestLike, **fields: Any) -> Reply:
        with _HandleCall(self._handle.generate, to_request(request, fields)) as call:
            return await call.response

    async def stream_async(
        self, request: RequestLike, *, more: _Pieces | None = None, **fields: Any
    ) -> AsyncGenerator[Event, None]:
        with _HandleCall(self._stream_method(more), to_request(request, fields)) as call:
            sender = None
            if more is not None:
                inbox = await anext(call.response)
                sender = asyncio.create_task(call.send(inbox, _iterate(more, may_block=False)))
            try:
                async for event in call.response:
                    yield event
            finally:
                if sender:
                    sender.cancel()

    async def transcribe_async(self, audio: Audio, language: str | None = None) -> str:
        with _HandleCall(self._handle.transcribe, audio, language) as call:
            return await call.response

    async def status_async(self) -> dict[str, Any]:
        with _HandleCall(self._handle.status) as call:
            return await call.response

    def _stream_method(self, more: _Pieces | None) -> Any:
        """With `more`, the ingress's method first gives the address to which the pieces are sent."""
        if more is None:
            return self._streaming_handle.stream
        if not isinstance(more, Iterable | AsyncIterable):
            raise BadRequest("more must be an iterable of text.", "more")
        return self._streaming_handle.options(method_name="_stream_open")


class _HandleCall:
    """One call of a handle. Its `with` block unwraps Ray's errors, and cancels the call if the caller leaves early."""

    def __init__(self, method: Any, *arguments: Any) -> None:
        self.response = method.remote(*arguments)
        #: What the caller's own source of text raised, if it did.
        self._source_error: Exception | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._source_error:
            raise self._source_error from None
        if isinstance(error, RayTaskError) and isinstance(error.cause, OmniError):
            raise error.cause from None
        if error:
            self.response.cancel()

    async def send(self, inbox: InboxAddress, more: AsyncIterable[str]) -> None:
        """Send the pieces of text to the ingress. If their source fails, the call is cancelled."""
        try:
            await send_pieces(inbox, more)
        except Exception as error:
            self._source_error = error
            self.response.cancel()


async def _iterate(pieces: _Pieces, may_block: bool) -> AsyncIterator[Any]:
    """Iterate over either kind of iterable. Unless the event loop may block, a plain one is read on a thread."""
    if isinstance(pieces, AsyncIterable):
        async for piece in pieces:
            yield piece
    elif may_block:
        for piece in pieces:
            yield piece
    else:
        iterator = iter(pieces)
        while (item := await asyncio.to_thread(next, iterator, _END)) is not _END:
            yield item
