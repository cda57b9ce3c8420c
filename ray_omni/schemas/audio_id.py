"""The id of a spoken answer. It holds the transcript itself, so any replica can read it back, at any time.

Clients keep these ids in saved conversations, so every later version must be able to read them.
"""

import base64
import zlib

from ray_omni.common.errors import BadRequest
from ray_omni.media.fetch import read_inline

_PREFIX = "audio_"


def audio_id(transcript: str) -> str:
    compressed = zlib.compress(transcript.encode())
    return _PREFIX + base64.urlsafe_b64encode(compressed).decode().rstrip("=")


def read_audio_id(identifier: str, most_bytes: int) -> str:
    """The transcript in an id. One that would expand to over `most_bytes` is refused."""
    reader = zlib.decompressobj()
    try:
        compressed = read_inline(identifier.removeprefix(_PREFIX))
        text = reader.decompress(compressed, max(1, most_bytes)).decode()
        if reader.eof:
            return text
    except (BadRequest, zlib.error, UnicodeError):
        pass
    raise BadRequest("This is not the id of an earlier answer, or the earlier answers are too long.")
