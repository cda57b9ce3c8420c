"""The output of a few short steps, gathered into one message for each destination."""

from collections import defaultdict
from dataclasses import replace

from ray_omni.pipeline.messages import Chunk, Note, Outbox

#: A stream's first items decide how soon speech starts, so they never wait.
_FIRST_ITEMS = 3


class Unsent:
    def __init__(self) -> None:
        self.is_urgent = False
        self._notes: Outbox = defaultdict(list)
        #: Where each stream's last chunk is, by address, key and stream.
        self._last: dict[tuple[str, str, str], int] = {}

    def add(self, outbox: Outbox) -> None:
        for address, notes in outbox.items():
            for note in notes:
                self.is_urgent = self.is_urgent or (isinstance(note, Chunk) and note.offset < _FIRST_ITEMS)
                self._add(address, note)

    def take(self) -> Outbox:
        notes, self._notes, self._last, self.is_urgent = self._notes, defaultdict(list), {}, False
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
