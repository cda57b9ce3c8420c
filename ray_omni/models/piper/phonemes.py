"""Turns what is to be said into a voice's phoneme ids."""

import unicodedata
from functools import cache

from piper.const import BOS, EOS, PAD
from piper.phoneme_ids import phonemes_to_ids
from piper.tashkeel import TashkeelDiacritizer

from ray_omni.common.errors import ConfigError
from ray_omni.models.piper.voice_file import VoiceFile
from ray_omni.models.shared.espeak import espeak_phonemes

#: Long numbers swell into many phonemes, and Piper's memory grows with the square of their count.
_MOST_PHONEMES = 500


@cache
def _arabic_diacritiser() -> TashkeelDiacritizer:
    return TashkeelDiacritizer()


class Phonemiser:
    def __init__(self, voice: VoiceFile) -> None:
        self._voice = voice
        self._table = voice.config["phoneme_id_map"]
        self._vowel_clusters = {tuple(cluster) for cluster in voice.config.get("vowel_clusters") or ()}
        try:
            self.phonemes("a")
        except RuntimeError as error:
            raise ConfigError(f"{voice.key}: espeak-ng does not have the language of {voice.name}") from error

    def utterances(self, phonemes: list[str]) -> list[list[int]]:
        return [phonemes_to_ids(own, self._table) for own in self._in_utterances(phonemes)]

    def phonemes(self, text: str) -> list[str]:
        return [phoneme for phoneme in self._phonemes(text) if phoneme in self._table]

    def id_spans(self, phonemes: list[str]) -> list[range]:
        """Where each phoneme is among the ids of all its text's utterances, with the blank that follows it."""
        spans = []
        position = 0
        blank = len(self._table[PAD])
        for utterance in self._in_utterances(phonemes):
            position += len(self._table[BOS]) + blank
            for phoneme in utterance:
                spans.append(range(position, position + len(self._table[phoneme]) + blank))
                position = spans[-1].stop
            position += len(self._table[EOS])
        return spans

    def _in_utterances(self, phonemes: list[str]) -> list[list[str]]:
        return [phonemes[at : at + _MOST_PHONEMES] for at in range(0, len(phonemes), _MOST_PHONEMES)]

    def _phonemes(self, text: str) -> list[str]:
        if self._voice.phoneme_type == "text":
            return [
                letter if letter in self._table else letter.lower() for letter in unicodedata.normalize("NFD", text)
            ]
        language = self._voice.config["espeak"]["voice"]
        if language == "ar":
            # Arabic is written without its short vowels, and the voices were trained on text that has them.
            text = _arabic_diacritiser()(text)
        return espeak_phonemes(language, text, self._vowel_clusters or None)
