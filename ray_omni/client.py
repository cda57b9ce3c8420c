"""A running service, from a Ray driver or from another deployment."""

from collections.abc import AsyncGenerator, Generator
from typing import Any

from ray import serve
from ray.exceptions import RayTaskError
from ray.serve.handle import DeploymentHandle

from ray_omni.pipeline.errors import OmniError
from ray_omni.pipeline.protocol.events import Event, Reply
from ray_omni.pipeline.protocol.request import Message, Request

__all__ = ["Client"]


class Client:
    """Failures are raised as `OmniError`. Closing a stream, or cancelling a call, aborts its request.

    In a deployment, or anywhere else with a running event loop, use the `_async` methods.
    """

    def __init__(self, app: str | DeploymentHandle = "omni") -> None:
        handle = serve.get_app_handle(app) if isinstance(app, str) else app
        self._whole: Any = handle.options(method_name="generate", stream=False)
        self._streamed: Any = handle.options(method_name="stream", stream=True)

    def generate(self, request: Request | str) -> Reply:
        with _Call(self._whole, request) as call:
            return call.result()

    def stream(self, request: Request | str) -> Generator[Event, None, None]:
        with _Call(self._streamed, request) as call:
            yield from call

    async def generate_async(self, request: Request | str) -> Reply:
        with _Call(self._whole, request) as call:
            return await call

    async def stream_async(self, request: Request | str) -> AsyncGenerator[Event, None]:
        with _Call(self._streamed, request) as call:
            async for event in call:
                yield event


class _Call:
    def __init__(self, method: Any, request: Request | str) -> None:
        self._call = method.remote(Request([Message("user", request)]) if isinstance(request, str) else request)

    def __enter__(self) -> Any:
        return self._call

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, RayTaskError) and isinstance(error.cause, OmniError):
            raise error.cause from None
        if error:
            self._call.cancel()
