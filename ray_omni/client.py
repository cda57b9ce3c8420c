"""A running service, from a Ray driver or from another deployment."""

from collections.abc import AsyncGenerator, Generator
from typing import Any, Self

from ray import serve
from ray.exceptions import RayTaskError
from ray.serve.handle import DeploymentHandle

from ray_omni.cluster import private
from ray_omni.dicts import RequestLike, to_request
from ray_omni.pipeline.errors import OmniError
from ray_omni.pipeline.protocol.events import Event, Reply
from ray_omni.pipeline.protocol.request import Audio

__all__ = ["Client"]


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
            return call.result()

    def stream(self, request: RequestLike, **fields: Any) -> Generator[Event, None, None]:
        with _Call(self._streamed.stream, to_request(request, fields)) as call:
            yield from call

    def transcribe(self, audio: Audio, language: str | None = None) -> str:
        with _Call(self._whole.transcribe, audio, language) as call:
            return call.result()

    def status(self) -> dict[str, Any]:
        with _Call(self._whole.status) as call:
            return call.result()

    async def generate_async(self, request: RequestLike, **fields: Any) -> Reply:
        with _Call(self._whole.generate, to_request(request, fields)) as call:
            return await call

    async def stream_async(self, request: RequestLike, **fields: Any) -> AsyncGenerator[Event, None]:
        with _Call(self._streamed.stream, to_request(request, fields)) as call:
            async for event in call:
                yield event

    async def transcribe_async(self, audio: Audio, language: str | None = None) -> str:
        with _Call(self._whole.transcribe, audio, language) as call:
            return await call

    async def status_async(self) -> dict[str, Any]:
        with _Call(self._whole.status) as call:
            return await call


class _Call:
    def __init__(self, method: Any, *arguments: Any) -> None:
        self._call = method.remote(*arguments)

    def __enter__(self) -> Any:
        return self._call

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, RayTaskError) and isinstance(error.cause, OmniError):
            raise error.cause from None
        if error:
            self._call.cancel()
