"""The output of a few short steps, gathered into one message for each destination."""

from collections import defaultdict
from dataclasses import replace

from ray_omni.pipeline.protocol.messages import Chunk, Outbox, StageMessage

#: A stream's first items decide how soon speech starts, so they never wait.
_FIRST_ITEMS = 3
#: Later tokens and frames may wait longer, since their reader has more in hand. This is the most, in usual waits.
_MOST_PATIENCE = 2.5
#: A stream's wait grows by one usual wait for every so many items.
_ITEMS_PER_PATIENCE = 16


def _patience(message: StageMessage) -> float:
    """How long a message may wait, as a multiple of the usual wait."""
    if not isinstance(message, Chunk):
        return 1
    if message.offset < _FIRST_ITEMS:
        return 0
    if isinstance(message.items, list):
        return 1 + message.offset / _ITEMS_PER_PATIENCE
    return 1


class SendBuffer:
    def __init__(self) -> None:
        #: How long the most urgent message may wait, as a multiple of the usual.
        self.patience = _MOST_PATIENCE
        self._outbox: Outbox = defaultdict(list)
        #: By address, key and stream: the last chunk and its index, if more items can be merged into it.
        self._last: dict[tuple[str, str, str], tuple[int, Chunk]] = {}

    def add(self, outbox: Outbox) -> None:
        for address, messages in outbox.items():
            for message in messages:
                self.patience = min(self.patience, _patience(message))
                self._add(address, message)

    def take(self) -> Outbox:
        messages = self._outbox
        self._outbox = defaultdict(list)
        self._last = {}
        self.patience = _MOST_PATIENCE
        return messages

    def _add(self, address: str, message: StageMessage) -> None:
        """A chunk of list items is merged into its stream's last chunk. Anything else is appended."""
        messages = self._outbox[address]
        if isinstance(message, Chunk) and isinstance(message.items, list):
            stream = (address, message.key, message.stream)
            if stream in self._last:
                index, last = self._last[stream]
                message = replace(message, offset=last.offset, items=last.items + message.items)
                messages[index] = message
                self._last[stream] = (index, message)
                return
            self._last[stream] = (len(messages), message)
        elif isinstance(message, Chunk):
            self._last.pop((address, message.key, message.stream), None)
        messages.append(message)
