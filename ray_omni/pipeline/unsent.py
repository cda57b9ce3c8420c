"""The output of a few short steps, gathered into one message for each destination."""

from collections import defaultdict
from dataclasses import replace

from ray_omni.pipeline.messages import Chunk, Note, Outbox

#: A stream's first items decide how soon speech starts, so they never wait.
_FIRST_ITEMS = 3
#: Later tokens and frames may wait longer, up to this many times the usual, since their reader has more in hand.
_MOST_PATIENCE, _ITEMS_PER_PATIENCE = 2.5, 16


def _patience(note: Note) -> float:
    if not isinstance(note, Chunk):
        return 1
    if note.offset < _FIRST_ITEMS:
        return 0
    return 1 + note.offset / _ITEMS_PER_PATIENCE if isinstance(note.items, list) else 1


class Unsent:
    def __init__(self) -> None:
        #: How long the most urgent note may wait, in times the usual.
        self.patience = _MOST_PATIENCE
        self._notes: Outbox = defaultdict(list)
        #: Where each stream's last chunk is, by address, key and stream.
        self._last: dict[tuple[str, str, str], int] = {}

    def add(self, outbox: Outbox) -> None:
        for address, notes in outbox.items():
            for note in notes:
                self.patience = min(self.patience, _patience(note))
                self._add(address, note)

    def take(self) -> Outbox:
        notes, self._notes, self._last, self.patience = self._notes, defaultdict(list), {}, _MOST_PATIENCE
        return notes

    def _add(self, address: str, note: Note) -> None:
        notes = self._notes[address]
        if isinstance(note, Chunk):
            index = self._last.get((address, note.key, note.stream), len(notes))
            last = notes[index] if index < len(notes) else None
            if isinstance(last, Chunk) and isinstance(last.items, list) and isinstance(note.items, list):
                notes[index] = replace(note, offset=last.offset, items=last.items + note.items)
                return
            self._last[address, note.key, note.stream] = len(notes)
        notes.append(note)
