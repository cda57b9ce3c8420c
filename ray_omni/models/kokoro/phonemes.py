"""Turns what is to be said into Kokoro's phonemes and their ids."""

import textwrap
from collections.abc import Collection

from ray_omni.loading.checkpoint import Checkpoint
from ray_omni.models.kokoro.english import EnglishLexicon
from ray_omni.models.kokoro.ipa import by_espeak
from ray_omni.models.shared.espeak import load_espeak

#: The model takes 510, but hurries through the longest utterances.
_MOST_PHONEMES = 400
#: This id begins and ends every utterance.
_EDGE = "$"


class KokoroPhonemiser:
    def __init__(self, checkpoint: Checkpoint, locales: Collection[str]) -> None:
        load_espeak()
        # The tokenizers library cannot load this file.
        self._ids: dict[str, int] = checkpoint.json("tokenizer.json")["model"]["vocab"]
        self._lexicons = {locale: EnglishLexicon(locale) for locale in locales if locale.startswith("en")}

    def phonemes(self, text: str, locale: str) -> list[str]:
        lexicon = self._lexicons.get(locale)
        written = lexicon.phonemes(text) if lexicon else by_espeak(text, locale)
        known = "".join(symbol for symbol in written if symbol in self._ids and symbol != _EDGE)
        return list(" ".join(known.split()))

    def ids(self, phonemes: list[str]) -> list[int]:
        return [self._ids[symbol] for symbol in (_EDGE, *phonemes, _EDGE)]


def in_utterances(phonemes: list[str]) -> list[list[str]]:
    """Cut a clause that long numbers have swollen, between two words. No symbol is dropped."""
    return list(map(list, textwrap.wrap("".join(phonemes), _MOST_PHONEMES, drop_whitespace=False)))
