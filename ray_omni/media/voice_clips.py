"""The clips that voices are cloned from."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ray_omni.common.decoding import decode_text
from ray_omni.common.errors import BadRequest, ConfigError
from ray_omni.media.items import Audio

_SHORTEST_S = 1
LONGEST_S = 30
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
    # `path` is whatever is being read, so that an error can name it.
    path = Path(folder).expanduser()
    try:
        files = sorted(path.iterdir())
        for path in filter(_is_sound_file, files):
            if path.stem.casefold() in map(str.casefold, clips):
                raise ValueError("another file has a voice of this name")
            text_file = path.with_suffix(".txt")
            transcript = decode_text(text_file.read_bytes()) if text_file.exists() else ""
            clips[path.stem] = checked_clip(Audio.load(path), transcript)
    except (OSError, ValueError, BadRequest) as error:
        cause = str(error).removeprefix(f"{path}: ")
        raise ConfigError(f"stages.talker.voice_dir: {path}: {cause}") from None
    if not clips:
        raise ConfigError(f"stages.talker.voice_dir: {folder} has no sound file ({_SOUND_FILES})")
    return clips


def _is_sound_file(path: Path) -> bool:
    return path.suffix.lower() in _SOUND_FILES.split() and not path.name.startswith(".")
