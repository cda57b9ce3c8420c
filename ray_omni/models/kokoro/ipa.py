"""Rewrites espeak-ng's phonemes in the symbols that Kokoro was trained on."""

import re
from collections.abc import Mapping

from ray_omni.models.shared.espeak import espeak_phonemes

_ESPEAK_VOICES = {
    "en_US": "en-us",
    "en_GB": "en-gb-x-rp",
    "es_ES": "es",
    "fr_FR": "fr",
    "it_IT": "it",
    "pt_BR": "pt-br",
}
#: Kokoro writes a diphthong or an affricate as one symbol.
_JOINED = {"aɪ": "I", "aʊ": "W", "eɪ": "A", "oʊ": "O", "ɔɪ": "Y", "tʃ": "ʧ", "dʒ": "ʤ"}
#: Its English lexicons have fewer symbols than espeak-ng, so the others become the nearest one.
_ENGLISH = _JOINED | {"ɚ": "əɹ", "ɐ": "ə", "r": "ɹ", "x": "k", "ɬ": "l", "e": "A", "o": "ɔ", "ʲ": "", "\u0303": ""}
_ENGLISH |= {"n\u0329": "ᵊn", "l\u0329": "ᵊl"}
_CHANGES: dict[str, Mapping[str, str]] = {
    "en_US": _ENGLISH | {"ɜːɹ": "ɜɹ", "ɜː": "ɜɹ", "ː": ""},
    "en_GB": _ENGLISH | {"əʊ": "Q", "eə": "ɛː", "iə": "ɪə", "æ": "a"},
    "it_IT": _JOINED | {"ts": "ʦ", "dz": "ʣ", "ss": "S"},
}


def by_espeak(text: str, locale: str) -> str:
    changes = _CHANGES.get(locale, _JOINED)
    longest_first = "|".join(sorted(changes, key=len, reverse=True))
    ipa = "".join(espeak_phonemes(_ESPEAK_VOICES[locale], text))
    return re.sub(longest_first, lambda match: changes[match[0]], ipa).strip()
