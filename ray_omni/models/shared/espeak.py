"""espeak-ng, which writes a text in the International Phonetic Alphabet."""

import threading
from functools import cache
from typing import Any

from ray_omni.common.errors import ConfigError
from ray_omni.loading.onnx import load_onnxruntime

#: espeak-ng keeps its voice in a global.
_LOCK = threading.Lock()


@cache
def load_espeak() -> Any:
    load_onnxruntime()  # The package that has espeak-ng imports it too, and would leave its telemetry on.
    try:
        # The import is late because only a talker needs this optional package.
        from piper.phonemize_espeak import EspeakPhonemizer
    except ImportError as error:
        raise ConfigError(
            'stages.talker: this voice needs a phonemiser, which is GPL-3.0. Install the "voice" extra of ray-omni.'
        ) from error
    return EspeakPhonemizer()


def espeak_phonemes(language: str, text: str, vowel_clusters: set[tuple[str, ...]] | None = None) -> list[str]:
    """The text's symbols, with its spaces and punctuation. Each of `vowel_clusters` is joined into one symbol."""
    with _LOCK:
        sentences = load_espeak().phonemize(language, text, vowel_clusters=vowel_clusters)
    return [phoneme for sentence in sentences for phoneme in (" ", *sentence)][1:]
