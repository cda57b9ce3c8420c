"""Messages straight from one Serve replica to another, by actor name.

A Serve call goes through a router and costs several times as much. These may arrive out of order, which no receiver
minds, since every chunk says where it belongs.
"""

from __future__ import annotations

import asyncio
import pkgutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import ray
from ray.exceptions import ActorDiedError, RayError

from ray_omni.cluster.logs import configure_logging

if TYPE_CHECKING:  # They import torch, which a `Client` that only asks can do without.
    from ray_omni.pipeline.channel import Channel
    from ray_omni.pipeline.connector import Parcel

_NAMESPACE = "serve"
#: Not the loop's default executor, since a look-up blocks for as long as Ray's head is down.
_LOOKUPS = ThreadPoolExecutor(2, thread_name_prefix="ray_omni-lookup")

#: Module state is safe here, since each replica is a process of its own.
_channel: Channel | None = None
_published: dict[str, Callable[..., Any]] = {}


def open_channel(connector: str) -> Channel:
    from ray_omni.pipeline.channel import Channel

    global _channel
    configure_logging()
    context = ray.get_runtime_context()
    _channel = Channel(context.get_actor_name() or "", pkgutil.resolve_name(connector)(), _send)
    return _channel


def publish(**functions: Callable[..., Any]) -> None:
    """Let `ask` call these in this replica. They run outside its event loop, and must be quick."""
    _published.update(functions)


def addresses(app: str, deployment: str) -> list[str]:
    """A deployment's living replicas, whether starting, serving or draining."""
    actors = [actor["name"] for actor in ray.util.list_named_actors(True) if actor["namespace"] == _NAMESPACE]
    return sorted(name for name in actors if f"::{app}#{deployment}#" in name)


async def find_addresses(app: str, deployment: str) -> list[str]:
    return await asyncio.get_running_loop().run_in_executor(_LOOKUPS, addresses, app, deployment)


async def ask(address: str, timeout_s: float | None, name: str, *args: Any) -> Any:
    """The result of a function that the replica has published, or None if it is starting, stuck or gone."""
    with suppress(ValueError, RayError, TimeoutError):
        return await asyncio.wait_for(_caller(address).remote(_answer, name, *args), timeout_s)
    return None


async def ask_report(address: str, timeout_s: float | None) -> dict[str, Any] | None:
    return await ask(address, timeout_s, "report")


async def is_stopping(address: str) -> bool:
    """Whether Serve has begun to drain a replica."""
    return await _caller(address).remote(_is_stopping)


async def is_dead(address: str) -> bool:
    """Only a certain death counts: a replica that is slow to answer may still be serving."""
    try:
        await asyncio.wait_for(_caller(address).remote(_answer, "report"), 1)
    except (ValueError, ActorDiedError):
        return True
    except (RayError, TimeoutError):
        pass
    return False


@lru_cache(maxsize=4096)
def _caller(address: str) -> Any:
    # Sending twice is harmless, so Ray may retry when a connection drops.
    return ray.get_actor(address, _NAMESPACE).__ray_call__.options(max_task_retries=3, enable_task_events=False)


def _send(address: str, keys: list[str], parcel: Parcel) -> None:
    # If the replica is gone, its leases have told the ingress so.
    with suppress(ValueError):
        _caller(address).remote(_receive, keys, parcel.body, parcel.references)


def _receive(replica: object, keys: list[str], body: bytes, references: list[Any]) -> None:
    if _channel:
        from ray_omni.pipeline.connector import Parcel

        _channel.receive(keys, Parcel(body, references))


def _answer(replica: object, name: str, *args: Any) -> Any:
    return _published[name](*args) if name in _published else None


def _is_stopping(replica: Any) -> bool:
    # Serve has no public way to tell.
    return replica._replica_impl._shutting_down
