"""One process's end of the connections between the ingress and the stages."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, get_args

import msgspec

from ray_omni.common.errors import StageLost
from ray_omni.pipeline.connector import Connector, Parcel
from ray_omni.pipeline.protocol.messages import Chunk, Failed, StageMessage

logger = logging.getLogger("ray_omni")

#: Carries a parcel, and the keys of the requests in it, to `Channel.receive` at an address. It does not wait.
Transport = Callable[[str, list[str], Parcel], None]
_KINDS = {kind.__name__: kind for kind in get_args(StageMessage)}


def pack(connector: Connector, messages: Sequence[StageMessage]) -> Parcel:
    return connector.pack([[type(message).__name__, message] for message in messages])


def unpack(connector: Connector, parcel: Parcel) -> list[StageMessage]:
    return [msgspec.convert(fields, _KINDS[kind]) for kind, fields in connector.unpack(parcel)]


class Channel:
    def __init__(self, address: str, connector: Connector, transport: Transport) -> None:
        self.address = address
        #: The owner sets this, to be given the messages that arrive. It is called from any thread.
        self.deliver: Callable[[list[StageMessage]], None] = lambda messages: None
        #: Its type is `Any` because it also counts seconds, and a `Counter` is typed for whole numbers.
        self.counters: Any = Counter()
        self._connector = connector
        self._transport = transport
        # There are many threads, since a fetch from a frozen replica holds its thread until that replica is gone.
        self._fetchers = ThreadPoolExecutor(64, thread_name_prefix="ray_omni-fetch")

    def send(self, address: str, messages: Sequence[StageMessage]) -> float:
        """Send messages in one parcel, and return the seconds that this took."""
        started = time.perf_counter()
        parcel = pack(self._connector, messages)
        self._transport(address, list({message.key for message in messages}), parcel)
        seconds = time.perf_counter() - started
        self.counters.update(
            messages=1,
            inline_bytes=len(parcel.body),
            stored_bytes=parcel.referenced_bytes,
            send_s=seconds,
        )
        return seconds

    def receive(self, keys: list[str], parcel: Parcel) -> None:
        """Large tensors are fetched on the side, so that aborts and credits never wait behind them."""
        if parcel.references:
            self._fetchers.submit(self._open, keys, parcel)
        else:
            self._open(keys, parcel)

    def close(self) -> None:
        self._fetchers.shutdown(wait=False, cancel_futures=True)

    def _open(self, keys: list[str], parcel: Parcel) -> None:
        started = time.perf_counter()
        try:
            messages = unpack(self._connector, parcel)
        except Exception as error:
            logger.warning("A message for %d requests was lost: %s", len(keys), type(error).__name__)
            messages = [Failed(key, "", StageLost.code, "A tensor was lost between two stages.") for key in keys]
        self.counters.update(receive_s=time.perf_counter() - started)
        for message in messages:
            if isinstance(message, Chunk):
                self.counters[f"received_{message.stream}"] += len(message.items)
        self.deliver(messages)
