"""Turns what is to be said into a voice's phoneme ids."""

import threading
import unicodedata
from functools import cache

from piper.phoneme_ids import phonemes_to_ids
from piper.phonemize_espeak import EspeakPhonemizer
from piper.tashkeel import TashkeelDiacritizer

from ray_omni.common.errors import ConfigError
from ray_omni.models.piper.voice_file import VoiceFile

#: espeak-ng keeps its voice in a global.
_ESPEAK = threading.Lock()
#: Long numbers swell into many phonemes, and Piper's memory grows with the square of their count.
_MOST_PHONEMES = 500


@cache
def _espeak() -> EspeakPhonemizer:
    return EspeakPhonemizer()


@cache
def _arabic_diacritiser() -> TashkeelDiacritizer:
    return TashkeelDiacritizer()


class Phonemiser:
    def __init__(self, voice: VoiceFile) -> None:
        self._voice = voice
        self._table = voice.config["phoneme_id_map"]
        self._vowel_clusters = {tuple(cluster) for cluster in voice.config.get("vowel_clusters") or ()}
        try:
            self.utterances("a")
        except RuntimeError as error:
            raise ConfigError(f"{voice.key}: espeak-ng does not have the language of {voice.name}") from error

    def utterances(self, text: str) -> list[list[int]]:
        known = [phoneme for phoneme in self._phonemes(text) if phoneme in self._table]
        starts = range(0, len(known), _MOST_PHONEMES)
        return [phonemes_to_ids(known[at : at + _MOST_PHONEMES], self._table) for at in starts]

    def _phonemes(self, text: str) -> list[str]:
        if self._voice.phoneme_type == "text":
            return [
                letter if letter in self._table else letter.lower() for letter in unicodedata.normalize("NFD", text)
            ]
        language = self._voice.config["espeak"]["voice"]
        if language == "ar":
            # Arabic is written without its short vowels, and the voices were trained on text that has them.
            text = _arabic_diacritiser()(text)
        with _ESPEAK:
            sentences = _espeak().phonemize(language, text, vowel_clusters=self._vowel_clusters or None)
        return [phoneme for sentence in sentences for phoneme in (" ", *sentence)][1:]
