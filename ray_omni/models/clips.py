"""The clips that voices are cloned from."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ray_omni.pipeline.errors import BadRequest, ConfigError
from ray_omni.pipeline.protocol.request import Audio

_SHORTEST_S, LONGEST_S = 1, 30
_SOUND_FILES = ".aac .aif .aiff .amr .caf .flac .m4a .mp3 .mp4 .oga .ogg .opus .wav .webm .wma"


@dataclass(frozen=True)
class VoiceClip:
    audio: Audio
    transcript: str
    digest: bytes


def check_clip(audio: Audio) -> None:
    if not _SHORTEST_S <= round(audio.seconds, 1) <= LONGEST_S:
        fault = f"too {'short' if audio.seconds < _SHORTEST_S else 'long'}, at {audio.seconds:.1f} s"
        raise BadRequest(f"The clip is {fault}. It must be {_SHORTEST_S} to {LONGEST_S} s long.", "ref_audio")
    if audio.is_wordless:
        raise BadRequest("The clip is silent, so it has no voice to clone.", "ref_audio")


def checked_clip(audio: Audio, transcript: str = "") -> VoiceClip:
    check_clip(audio)
    data = np.ascontiguousarray(audio.samples, np.float32).tobytes()
    return VoiceClip(audio, transcript.strip(), hashlib.blake2b(data + b"%d" % audio.sample_rate).digest())


def read_voices(folder: str) -> dict[str, VoiceClip]:
    """Each sound file is a voice, by the file's name. A .txt file of that name is its transcript."""
    clips: dict[str, VoiceClip] = {}
    path = Path(folder).expanduser()
    try:
        for path in sorted(Path(folder).expanduser().iterdir()):
            if path.suffix.lower() in _SOUND_FILES.split() and not path.name.startswith("."):
                if path.stem.casefold() in map(str.casefold, clips):
                    raise ValueError("another file has a voice of this name")
                text = beside.read_bytes() if (beside := path.with_suffix(".txt")).exists() else b""
                clips[path.stem] = checked_clip(Audio.load(path), text.decode(json.detect_encoding(text)))
    except (OSError, ValueError, BadRequest) as error:
        raise ConfigError(f"stages.talker.voice_dir: {path}: {str(error).removeprefix(f'{path}: ')}") from None
    if not clips:
        raise ConfigError(f"stages.talker.voice_dir: {folder} has no sound file ({_SOUND_FILES})")
    return clips
