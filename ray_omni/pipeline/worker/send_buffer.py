"""The output of a few short steps, gathered into one message for each destination."""

from collections import defaultdict
from dataclasses import replace

from ray_omni.pipeline.protocol.messages import Chunk, Outbox, StageMessage

#: A stream's first items decide how soon speech starts, so they never wait.
_FIRST_ITEMS = 3
#: Later tokens and frames may wait longer, since their reader has more in hand. Patience multiplies the usual wait.
_MOST_PATIENCE, _ITEMS_PER_PATIENCE = 2.5, 16


def _patience(message: StageMessage) -> float:
    if not isinstance(message, Chunk):
        return 1
    if message.offset < _FIRST_ITEMS:
        return 0
    return 1 + message.offset / _ITEMS_PER_PATIENCE if isinstance(message.items, list) else 1


class SendBuffer:
    def __init__(self) -> None:
        #: How long the most urgent message may wait, as a multiple of the usual.
        self.patience = _MOST_PATIENCE
        self._outbox: Outbox = defaultdict(list)
        #: Where each stream's last chunk is, by address, key and stream.
        self._last: dict[tuple[str, str, str], int] = {}

    def add(self, outbox: Outbox) -> None:
        for address, messages in outbox.items():
            for message in messages:
                self.patience = min(self.patience, _patience(message))
                self._add(address, message)

    def take(self) -> Outbox:
        messages, self._outbox, self._last, self.patience = self._outbox, defaultdict(list), {}, _MOST_PATIENCE
        return messages

    def _add(self, address: str, message: StageMessage) -> None:
        messages = self._outbox[address]
        if isinstance(message, Chunk):
            index = self._last.get((address, message.key, message.stream), len(messages))
            last = messages[index] if index < len(messages) else None
            if isinstance(last, Chunk) and isinstance(last.items, list) and isinstance(message.items, list):
                messages[index] = replace(message, offset=last.offset, items=last.items + message.items)
                return
            self._last[address, message.key, message.stream] = len(messages)
        messages.append(message)
