"""A folder of clips to clone, which several processes may read and change at once.

Each sound file is a voice, by the file's name, and a .txt file of that name is its transcript. An uploaded voice also
has a hidden .NAME.json with what its uploader said of it. The sound file is written last and deleted first, so a reader
sees a whole voice or none.
"""

import re
import threading
import time
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
from cachetools import LRUCache
from filelock import FileLock

from ray_omni.common.atomic import writing_whole
from ray_omni.common.checks import require
from ray_omni.common.decoding import decode_text
from ray_omni.common.errors import BadRequest, ConfigError, Forbidden, NotFound, OmniError, Unavailable, quoted
from ray_omni.media.items import Audio
from ray_omni.media.voice_clips import VoiceClip, checked_clip

SOUND_FILES = ".aac .aif .aiff .amr .caf .flac .m4a .mp3 .mp4 .oga .ogg .opus .wav .webm .wma"
#: A name has no slash and starts with no dot, so it cannot lead out of the folder. Its file name fits any file system.
_NAME = re.compile(r"[^\W_](?:[\w .-]{0,48}\w)?")
_CACHED_CLIPS = 32
_LOCK_TIMEOUT_S = 10


class Upload(msgspec.Struct, frozen=True):
    """What is known of an uploaded voice besides its clip."""

    consent: str = ""
    speaker_description: str = ""
    #: The size and the media type of the file that was sent.
    file_size: int = 0
    mime_type: str = ""
    #: In seconds since 1970.
    created_at: float = msgspec.field(default_factory=time.time)


class VoiceFolder:
    def __init__(self, path: str) -> None:
        self._path = Path(path).expanduser()
        #: The clips that were decoded last, by their files' paths, times and sizes.
        self._clips: LRUCache[tuple, VoiceClip] = LRUCache(_CACHED_CLIPS)
        self._cache_lock = threading.Lock()

    def check(self) -> None:
        """Refuse a folder that has a voice which could not be used."""
        # `path` is whatever is being read, so that an error can name it.
        path = self._path
        try:
            names = set()
            for path in self._sound_files():
                if _key(path.stem) in names:
                    raise ValueError("another file has a voice of this name")
                names.add(_key(path.stem))
                self._read(path)
        except (OSError, ValueError, BadRequest) as error:
            cause = str(error).removeprefix(f"{path}: ")
            raise ConfigError(f"stages.talker.voice_dir: {path}: {cause}") from None

    def names(self) -> list[str]:
        """The operator's voices by name, and then the uploads by age. So an upload never changes which is first."""
        names = [path.stem for path in self._sound_files()]
        times = {}
        for name in names:
            with suppress(FileNotFoundError):
                times[name] = self._record_path(name).stat().st_mtime
        return sorted(names, key=lambda name: times.get(name, 0))

    def clip(self, name: str) -> VoiceClip | None:
        path = self._find(name)
        try:
            return self._read(path) if path else None
        except FileNotFoundError:
            return None
        except (OSError, ValueError, BadRequest):
            raise BadRequest(
                f"The clip or the transcript of the voice {quoted(name)} cannot be used.", "voice"
            ) from None

    def uploads(self) -> dict[str, Upload]:
        found = {}
        for name in self.names():
            with suppress(FileNotFoundError):
                found[name] = msgspec.json.decode(self._record_path(name).read_bytes(), type=Upload)
        return found

    def transcript(self, name: str) -> str:
        try:
            return decode_text((self._path / f"{name}.txt").read_bytes())
        except FileNotFoundError:
            return ""

    def add(self, name: str, wav: bytes, transcript: str, upload: Upload, most_uploads: int) -> str:
        """Store a voice, and return its name as it is listed."""
        name = unicodedata.normalize("NFC", name.strip())
        rule = "1 to 50 letters, digits, spaces, dots, hyphens or underscores, from a letter or a digit to another"
        require(_NAME.fullmatch(name), "name", rule)
        record = self._record_path(name)
        text_file = self._path / f"{name}.txt"
        with self._changing():
            # A transcript with a record and no sound is left from an upload that was cut short.
            if self._find(name) or (text_file.exists() and not record.exists()):
                raise BadRequest(f"name: the voice {quoted(name)} exists. Delete it, or choose another name.", "name")
            if len(self.uploads()) >= most_uploads:
                cause = f"There are {most_uploads:,} uploaded voices already (limits.max_uploaded_voices)"
                raise BadRequest(f"{cause}. Delete one first.")
            contents = {
                record: msgspec.json.encode(upload),
                text_file: transcript.encode(),
                self._path / f"{name}.wav": wav,
            }
            for path, content in contents.items():
                with writing_whole(path) as file:
                    file.write(content)
        return name

    def delete(self, name: str) -> None:
        with self._changing():
            path = self._find(name)
            if not path:
                raise NotFound(f"There is no voice {quoted(name)}.", "name")
            record = self._record_path(path.stem)
            if not record.exists():
                raise Forbidden(
                    f"The voice {quoted(name)} was not uploaded, so only its operator can delete it.", "name"
                )
            for own in (path, path.with_suffix(".txt"), record):
                own.unlink(missing_ok=True)

    @contextmanager
    def _changing(self) -> Iterator[None]:
        try:
            with FileLock(self._path / ".lock", timeout=_LOCK_TIMEOUT_S):
                yield
        except TimeoutError:
            raise Unavailable("Another change to the voices is taking too long.") from None
        except OSError as error:
            raise OmniError(f"The server cannot write to its voice_dir: {error.strerror}.") from None

    def _sound_files(self) -> list[Path]:
        visible = (path for path in self._path.iterdir() if not path.name.startswith("."))
        return sorted(path for path in visible if path.suffix.lower() in SOUND_FILES.split())

    def _find(self, name: str) -> Path | None:
        """A caller's name is only ever compared with those in the folder, and never made into a path."""
        return next((path for path in self._sound_files() if _key(path.stem) == _key(name)), None)

    def _record_path(self, name: str) -> Path:
        return self._path / f".{name}.json"

    def _read(self, path: Path) -> VoiceClip:
        transcript = self.transcript(path.stem)
        stat = path.stat()
        key = (path, stat.st_ino, stat.st_mtime_ns, stat.st_size, transcript)
        with self._cache_lock:
            clip = self._clips.get(key)
        if not clip:
            clip = checked_clip(Audio.load(path), transcript)
            with self._cache_lock:
                self._clips[key] = clip
        return clip


def _key(name: str) -> str:
    """Two names with one key are the same voice. Some file systems decompose accents."""
    return unicodedata.normalize("NFC", name).casefold()
