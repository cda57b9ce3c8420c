"""The channel through which a replica exchanges the pipeline's messages with the others."""

import pkgutil
from typing import Any

import ray

from ray_omni.cluster import transport
from ray_omni.pipeline.channel import Channel
from ray_omni.pipeline.connector import Parcel


def open_channel(connector: str) -> Channel:
    """Call it once in each replica. `connector` names a class, as "module:Class"."""
    address = ray.get_runtime_context().get_actor_name() or ""
    channel = Channel(address, pkgutil.resolve_name(connector)(), _send)

    def receive(keys: list[str], body: bytes, references: list[Any]) -> None:
        channel.receive(keys, Parcel(body, references))

    transport.publish(receive=receive)
    return channel


def _send(address: str, keys: list[str], parcel: Parcel) -> None:
    # If the replica is gone, its leases have told the ingress so.
    transport.tell(address, "receive", keys, parcel.body, parcel.references)
