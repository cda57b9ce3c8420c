"""Messages straight from one Serve replica to another, by actor name.

A Serve call goes through a router and costs several times as much. These may arrive out of order, which no receiver
minds, since every chunk says where it belongs.
"""

import asyncio
import logging
import pkgutil
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any

import ray
import transformers
from ray.exceptions import ActorDiedError, RayError

from ray_omni.pipeline.channel import Channel
from ray_omni.pipeline.connector import Parcel

_NAMESPACE = "serve"

#: Module state is safe here, since each replica is a process of its own.
_channel: Channel | None = None
_report: Callable[[], dict[str, Any]] | None = None


def open_channel(connector: str) -> Channel:
    global _channel
    logger = logging.getLogger("ray_omni")
    if not logger.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        logger.addHandler(handler)
        # transformers warns about our own calls, which an operator cannot act on.
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        logger.setLevel(logging.INFO)
        logger.propagate = False
    context = ray.get_runtime_context()
    _channel = Channel(context.get_actor_name() or "", pkgutil.resolve_name(connector)(), _send)
    return _channel


def publish_report(report: Callable[[], dict[str, Any]]) -> None:
    global _report
    _report = report


def addresses(app: str, deployment: str) -> list[str]:
    """A deployment's living replicas, whether starting, serving or draining."""
    actors = [actor["name"] for actor in ray.util.list_named_actors(True) if actor["namespace"] == _NAMESPACE]
    return sorted(name for name in actors if f"::{app}#{deployment}#" in name)


async def ask_report(address: str, timeout_s: float) -> dict[str, Any] | None:
    """What a replica has published, or None if it is starting, stuck or gone."""
    with suppress(ValueError, RayError, TimeoutError):
        return await asyncio.wait_for(_caller(address).remote(_give_report), timeout_s)
    return None


async def is_dead(address: str) -> bool:
    """Only a certain death counts: a replica that is slow to answer may still be serving."""
    try:
        await asyncio.wait_for(_caller(address).remote(_give_report), 1)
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
        _channel.receive(keys, Parcel(body, references))


def _give_report(replica: object) -> dict[str, Any] | None:
    return _report() if _report else None
