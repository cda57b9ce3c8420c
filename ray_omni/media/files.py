"""Sound files on the caller's own disk."""

import os
import sys
from pathlib import Path
from typing import BinaryIO

from ray_omni.common.errors import BadRequest
from ray_omni.media.decode import decode_audio
from ray_omni.media.encode import FORMATS, Encoder
from ray_omni.media.items import Audio
from ray_omni.media.limits import Limits

#: Limits protect a server from its clients, and these files are the caller's own.
UNLIMITED = Limits(max_audio_seconds=sys.maxsize, max_decoded_bytes=sys.maxsize)
_EXTENSIONS = {".wav": "wav", ".flac": "flac", ".mp3": "mp3", ".aac": "aac", ".opus": "opus", ".ogg": "opus"}


def load_audio(path: str | os.PathLike[str]) -> Audio:
    try:
        return decode_audio(Path(path).read_bytes(), UNLIMITED)
    except BadRequest as error:
        raise BadRequest(f"{os.fspath(path)}: {error}", "path") from None


def save_audio(audio: Audio, path: str | os.PathLike[str]) -> None:
    encoder = file_encoder(format_of(path), audio.sample_rate)
    Path(path).write_bytes(encoder.push(audio.samples, last=True))


def format_of(path: str | os.PathLike[str]) -> str:
    if (format := _EXTENSIONS.get(Path(path).suffix.lower())) is None:
        raise BadRequest(f"{os.fspath(path)}: The name must end in one of {', '.join(_EXTENSIONS)}.", "path")
    return format


def file_encoder(format: str, rate: int, speed: float = 1, file: BinaryIO | None = None) -> Encoder:
    """The sound keeps its rate, or gets the next higher one that the format has."""
    rates = FORMATS[format].rates or [rate]
    to_rate = next((own for own in rates if own >= rate), rates[-1])
    return Encoder(rate, format, speed, whole=True, to_rate=to_rate, file=file)
