"""Messages straight from one Serve replica to another, by actor name. That name is the replica's address.

A Serve call goes through a router and costs several times as much. These messages may arrive out of order, which no
receiver minds, since every chunk says where it belongs.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from typing import Any

import ray
from msgspec import msgpack
from ray.exceptions import ActorDiedError, RayError

from ray_omni.cluster import ray_internals
from ray_omni.cluster.neighbours import Neighbours

#: Look-ups have threads of their own, since each blocks for as long as Ray's head is down.
_LOOKUPS = ThreadPoolExecutor(2, thread_name_prefix="ray_omni-lookup")

#: Module state is safe here, since each replica is a process of its own.
_published: dict[str, Callable[..., Any]] = {}
_neighbours: Neighbours | None = None


def listen() -> str:
    """Let `post` take its short cut to and from this replica, and return its address. Call it on the event loop."""
    global _neighbours
    context = ray.get_runtime_context()
    address = context.get_actor_name() or ""
    if Neighbours.is_available:
        _neighbours = Neighbours(ray_internals.socket_folder(), context.get_node_id(), address, _run_posted)
    return address


def publish(**functions: Callable[..., Any]) -> None:
    """Let `ask`, `tell` and `post` call these in this replica. They run on any thread, and must be quick."""
    _published.update(functions)


async def find_addresses(app: str, deployment: str) -> list[str]:
    """The addresses of a deployment's living replicas."""
    return await asyncio.get_running_loop().run_in_executor(_LOOKUPS, ray_internals.replica_names, app, deployment)


def tell(address: str, name: str, *args: Any) -> None:
    """Call a function that the replica has published, and do not wait for it. A replica that is gone is ignored."""
    with suppress(ValueError):
        _caller(address).remote(_run_published, name, *args)


def post(address: str, name: str, *args: Any) -> None:
    """As `tell`, for arguments that msgpack can carry. To a replica on the same node it is far quicker."""
    if not (_neighbours and _neighbours.send(address, msgpack.encode([name, *args]))):
        tell(address, name, *args)


async def ask(address: str, timeout_s: float | None, name: str, *args: Any) -> Any:
    """The result of a function that the replica has published, or None if it is starting, stuck or gone."""
    with suppress(ValueError, RayError, TimeoutError):
        return await asyncio.wait_for(_caller(address).remote(_run_published, name, *args), timeout_s)
    return None


async def ask_report(address: str, timeout_s: float | None) -> dict[str, Any] | None:
    return await ask(address, timeout_s, "report")


async def is_stopping(address: str) -> bool:
    """Whether Serve has begun to drain a replica."""
    return await _caller(address).remote(ray_internals.is_draining)


async def is_dead(address: str) -> bool:
    """Only a certain death counts: a replica that is slow to answer may still be serving."""
    try:
        await asyncio.wait_for(_caller(address).remote(_run_published, "report"), 1)
    except (ValueError, ActorDiedError):
        return True
    except (RayError, TimeoutError):
        pass
    return False


@lru_cache(maxsize=4096)
def _caller(address: str) -> Any:
    # Sending twice is harmless, so Ray may retry when a connection drops.
    return ray_internals.function_caller(address).options(max_task_retries=3, enable_task_events=False)


def _run_published(actor: object, name: str, *args: Any) -> Any:
    return _published[name](*args) if name in _published else None


def _run_posted(message: memoryview) -> None:
    _run_published(None, *msgpack.decode(message))
