"""Kokoro's voices. Each is a table of style vectors, in a file NAME.bin."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from ray_omni.common.errors import ConfigError
from ray_omni.pipeline.control.voice_mix import parse_mix

#: A voice has a row for each number of phonemes that an utterance can have.
STYLE_ROWS = 510
#: A name such as bf_emma starts with a letter for its language. These are the languages that are offered.
_LOCALES = {"a": "en_US", "b": "en_GB", "e": "es_ES", "f": "fr_FR", "i": "it_IT", "p": "pt_BR"}
#: Hindi, Japanese and Chinese have voices too, but no listener here has checked their speech.
_NOT_OFFERED = "hjz"
#: Its makers grade this voice highest.
_DEFAULT = "af_heart"
_OPENAI_VOICES = {
    "alloy": "af_alloy",
    "ash": "am_adam",
    "ballad": "bm_george",
    "cedar": "am_michael",
    "coral": "af_sarah",
    "echo": "am_echo",
    "fable": "bm_fable",
    "marin": "af_heart",
    "nova": "af_nova",
    "onyx": "am_onyx",
    "sage": "af_kore",
    "shimmer": "af_bella",
    "verse": "am_puck",
}


def _language_letter(name: str) -> str:
    """A voice whose name is not in the makers' form speaks US English."""
    return name[0] if name[1:3] in ("f_", "m_") else "a"


class Styles:
    def __init__(self, folder: Path, key: str) -> None:
        """`key` is the config key that an error blames."""
        self._key = key
        paths = sorted(folder.glob("[!.]*.bin"), key=lambda path: (path.stem != _DEFAULT, path.stem))
        #: The first is the default.
        self.files = {path.stem: path for path in paths if _language_letter(path.stem) not in _NOT_OFFERED}
        if not self.files:
            cure = f"Set stages.talker.voice_dir to a folder with files such as {_DEFAULT}.bin"
            raise ConfigError(f"{key}: {folder} has no Kokoro voice in a language that is offered. {cure}.")

    @cached_property
    def aliases(self) -> Mapping[str, str]:
        """OpenAI's names, for those of their voices that are here."""
        return {alias: name for alias, name in _OPENAI_VOICES.items() if name in self.files and alias not in self.files}

    def load(self, width: int) -> dict[str, torch.Tensor]:
        tables = {}
        for name, path in self.files.items():
            values = np.fromfile(path, "<f4")
            if len(values) < STYLE_ROWS * width or len(values) % width or not np.isfinite(values).all():
                cause = f"{path} is not a Kokoro voice, which is {STYLE_ROWS} rows of {width} float32 values"
                raise ConfigError(f"{self._key}: {cause}")
            tables[name] = torch.from_numpy(values).view(-1, width)
        return tables

    def terms(self, voice: str) -> list[tuple[str, float]]:
        """The names and the weights in a voice or a mix."""
        return [(voice, 1)] if voice in self.files else parse_mix(voice)

    def locale(self, voice: str) -> str:
        """A mix speaks the language of its first voice."""
        first, _ = self.terms(voice)[0]
        return _LOCALES.get(_language_letter(first), "en_US")

    def style(self, tables: Mapping[str, torch.Tensor], voice: str, phonemes: int) -> torch.Tensor:
        """The style for an utterance of this many phonemes, as (1, width). `tables` are from `load`."""
        terms = self.terms(voice)
        total = sum(weight for _, weight in terms)
        return torch.stack([tables[name][phonemes - 1] * (weight / total) for name, weight in terms]).sum(0, True)
