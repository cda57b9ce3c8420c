"""Which requests are a live call's, and which are bulk work that yields to those."""

from collections.abc import Sequence
from contextvars import ContextVar

from ray_omni.media.items import Audio, Video
from ray_omni.pipeline.protocol.messages import Priority
from ray_omni.pipeline.protocol.request import Part

#: A realtime session sets this, for all the requests that it makes.
in_call: ContextVar[bool] = ContextVar("in_call", default=False)

#: A text to read aloud is bulk work above this length, which is about a minute of speech.
_LONG_TEXT_CHARACTERS = 1000
#: So is a recording above this length. A spoken turn is shorter.
_LONG_RECORDING_S = 20
#: A short file that comes while this many others are being transcribed is part of a batch.
_BATCH_FILES = 8


def priority_of(parts: Sequence[Part], text_to_read: str = "", other_files: int = 0) -> Priority:
    if in_call.get():
        return "call"
    is_long = len(text_to_read) > _LONG_TEXT_CHARACTERS or any(_seconds(part) > _LONG_RECORDING_S for part in parts)
    return "bulk" if is_long or other_files >= _BATCH_FILES else "normal"


def _seconds(part: Part) -> float:
    if isinstance(part, Video):
        return len(part.frames) / part.fps
    return part.seconds if isinstance(part, Audio) else 0
