"""The channel through which a replica exchanges the pipeline's messages with the others."""

import pkgutil
from typing import Any

from ray_omni.cluster import transport
from ray_omni.pipeline.channel import Channel
from ray_omni.pipeline.connector import Parcel


def open_channel(connector: str) -> Channel:
    """Call it once in each replica, on its event loop. `connector` names a class, as "module:Class"."""
    packer = pkgutil.resolve_name(connector)()
    channel = Channel(transport.listen(), packer, _send)

    def receive(keys: list[str], body: bytes, references: list[Any]) -> None:
        channel.receive(keys, Parcel(body, references))

    transport.publish(receive=receive)
    return channel


def _send(address: str, keys: list[str], parcel: Parcel) -> None:
    # If the replica is gone, its leases have told the ingress so.
    send = transport.tell if parcel.references else transport.post
    send(address, "receive", keys, parcel.body, parcel.references)
