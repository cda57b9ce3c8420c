"""One Piper voice: its ONNX file, and the config beside that."""

import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from ray_omni.common.errors import ConfigError
from ray_omni.loading.checkpoint import Checkpoint
from ray_omni.loading.hub import MissingFile
from ray_omni.models.piper.names import HUB, hub_filename
from ray_omni.text.scripts import Script

FRAME_SAMPLES = 256
#: A frame of a pause has this in place of the count of the frames before it.
SILENT = -1


class VoiceFile:
    def __init__(self, name_or_path: str, key: str = "stages.talker.voices", revision: str | None = None) -> None:
        #: The config key that names this voice, for error messages.
        self.key = key
        self.name = Path(name_or_path).name.removesuffix(".onnx")
        self._source = name_or_path
        self._is_local = name_or_path.endswith(".onnx")
        self._hub = Checkpoint(HUB, revision)

        self.config = json.loads(self.file(".onnx.json").read_bytes())
        self.sample_rate: int = self.config["audio"]["sample_rate"]
        espeak_voice = self.config.get("espeak", {}).get("voice", "")
        self.language: str = self.config.get("language", {}).get("code") or espeak_voice
        # Some voices were saved with the name of the enum's member, "PhonemeType.ESPEAK".
        self.phoneme_type = str(self.config.get("phoneme_type") or "espeak").rpartition(".")[2].lower()
        if self.phoneme_type not in ("espeak", "text"):
            raise ConfigError(
                f'{key}: {self.name} has phoneme_type "{self.phoneme_type}". Only "espeak" and "text" are supported.'
            )

    @property
    def speakers(self) -> dict[str, int]:
        """The id of each speaker, by name. It is empty for a voice that has only one."""
        count = self.config.get("num_speakers", 1)
        if count <= 1:
            return {}
        return self.config.get("speaker_id_map") or {str(number): number for number in range(count)}

    @property
    def default_speaker(self) -> int:
        return self.config.get("default_speaker_id", 0)

    @cached_property
    def script(self) -> Script:
        letters = self.config["phoneme_id_map"] if self.phoneme_type == "text" else None
        return Script(self.language, letters)

    def file(self, suffix: str) -> Path:
        try:
            if self._is_local:
                return Path(self._source).expanduser().with_suffix(suffix).resolve(strict=True)
            return self._hub.path(hub_filename(self.name, suffix))
        except (ValueError, OSError) as error:
            if isinstance(error, ConfigError) and not isinstance(error, MissingFile):
                raise  # The voice may well exist, and the error says why it cannot be had.
            cause = f"{self._source} is neither a voice of {HUB} nor an .onnx file with its .json"
            raise ConfigError(f"{self.key}: {cause}. Check its spelling.") from error

    def commit(self) -> dict[str, str]:
        return {} if self._is_local else self._hub.commit(hub_filename(self.name, ".onnx.json"))


class VoiceChoice(NamedTuple):
    """What a caller chooses by name: a voice, and one of its speakers."""

    voice: VoiceFile
    speaker: int


def choices(voices: Sequence[VoiceFile]) -> dict[str, VoiceChoice]:
    """Each voice under its own name, with its default speaker, and each of several speakers as VOICE/SPEAKER."""
    named = {voice.name: VoiceChoice(voice, voice.default_speaker) for voice in voices}
    for voice in voices:
        for speaker, number in voice.speakers.items():
            named[f"{voice.name}/{speaker}"] = VoiceChoice(voice, number)
    return named
