"""Lets other processes of the same user join the private cluster of a `ray-omni serve`."""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import ray
from filelock import FileLock, Timeout

from ray_omni.cluster import ray_internals
from ray_omni.common.cache import cache_path
from ray_omni.common.errors import Unavailable

_TOKEN_PATH = "RAY_AUTH_TOKEN_PATH"


def _record(port: int) -> Path:
    return cache_path("servers", f"{port}.json")


@contextmanager
def advertised(port: int) -> Iterator[None]:
    """Record where this process's cluster is. The lock shows that it is alive, since a killed one leaves the file."""
    token = Path(os.environ.get(_TOKEN_PATH) or Path.home() / ".ray" / "auth_token").absolute()
    record = _record(port)
    record.parent.mkdir(parents=True, exist_ok=True)
    cluster = {"address": ray.get_runtime_context().gcs_address, "token_path": str(token) if token.exists() else None}
    record.write_text(json.dumps(cluster))
    with FileLock(record.with_suffix(".lock")):
        try:
            yield
        finally:
            record.unlink(missing_ok=True)


def join(port: int) -> None:
    """Connect this process to the cluster of the server on that port, as `ray.init` does."""
    record = _record(port)
    if not (record.exists() and _is_held(record.with_suffix(".lock"))):
        raise Unavailable(f"You have no `ray-omni serve` that is ready on port {port} of this machine.", "port")
    cluster = json.loads(record.read_text())
    if ray.is_initialized():
        if ray.get_runtime_context().gcs_address != cluster["address"]:
            raise Unavailable("This process is on another Ray cluster. Attach before anything else starts Ray.")
        return
    if cluster["token_path"]:
        os.environ[_TOKEN_PATH] = cluster["token_path"]
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    ray_internals.keep_loopback_address()
    ray.init(cluster["address"], logging_level=logging.ERROR)


def _is_held(path: Path) -> bool:
    try:
        with FileLock(path, blocking=False):
            return False
    except Timeout:
        return True
