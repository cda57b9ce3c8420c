"""Pronounces English from the lexicons that Kokoro was trained with, which its makers publish in `misaki`.

A word that is not in them is made from its stem, or else left to espeak-ng. Figures and signs are words by now.
"""

import json
from collections.abc import Sequence
from difflib import SequenceMatcher
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path

import regex

from ray_omni.common.errors import ConfigError
from ray_omni.models.kokoro.ipa import by_espeak

_TOKEN = regex.compile(r"(?P<word>[\p{L}\p{N}]+(?:'\p{L}+)*)|(?P<other>.)", regex.S)
_CAMEL_CASE = regex.compile(r"(?<=\p{Ll})(?=\p{Lu})")
_VOWELS = "AIOQWYaiuæɐɑɒɔəɛɜɪʊʌᵻ"
_PRIMARY = "ˈ"
_SECONDARY = "ˌ"
#: A word before one of these is the last of its phrase.
_PAUSES = ".,;:!?—…"
#: These words are weak within a phrase. Each has a form for before a consonant, and one for before a vowel.
_WEAK_FORMS = {"a": ("ɐ", "ɐ"), "an": ("ɐn", "ɐn"), "am": ("ɐm", "ɐm"), "the": ("ðə", "ði"), "to": ("tə", "tʊ")}
#: How many of the words before a heteronym espeak-ng is shown.
_CONTEXT_WORDS = 3

#: A pronunciation, or several by part of speech. In those, None stands for spelling the word out.
_LexiconEntry = str | dict[str, str | None]


def _read_lexicon(locale: str) -> dict[str, _LexiconEntry]:
    try:
        package = distribution("misaki")
    except PackageNotFoundError:
        cure = (
            'Install the "voice" extra. From Python 3.13, also: pip install --no-deps --ignore-requires-python misaki'
        )
        raise ConfigError(f"stages.talker: Kokoro needs the lexicons in the package misaki. {cure}") from None
    region = "gb" if locale == "en_GB" else "us"
    # The gold lexicon is the better one, so its entries replace the silver ones.
    silver, gold = (
        Path(str(package.locate_file(f"misaki/data/{region}_{grade}.json"))) for grade in ("silver", "gold")
    )
    return json.loads(silver.read_text("utf-8")) | json.loads(gold.read_text("utf-8"))


class EnglishLexicon:
    def __init__(self, locale: str) -> None:
        self._locale = locale
        self._entries = _read_lexicon(locale)
        #: The vowel of the endings in "boxes" and "needed".
        self._ending_vowel = "ɪ" if locale == "en_GB" else "ᵻ"

    def phonemes(self, text: str) -> str:
        tokens = list(_TOKEN.finditer(text.replace("’", "'")))
        pieces: list[str] = []
        # Some words depend on the sound after them, so the text is read backwards.
        next_sound = None
        for token in reversed(tokens):
            if token["other"]:
                pieces.append(" " if token[0] in "-/" else token[0])
                next_sound = None if token[0] in _PAUSES else next_sound
                continue
            before = text[: token.start()].split()[-_CONTEXT_WORDS:]
            pieces.append(self._in_phrase(token[0], before, next_sound))
            next_sound = pieces[-1].lstrip(_PRIMARY + _SECONDARY)[:1] or next_sound
        # Version 1.0 was trained with these two symbols for a flap and a glottal stop.
        return "".join(reversed(pieces)).replace("ɾ", "T").replace("ʔ", "t")

    def _in_phrase(self, word: str, before: Sequence[str], next_sound: str | None) -> str:
        """`next_sound` is None at the end of a phrase."""
        # A capital A within a sentence is the letter, as in "plan A is".
        is_letter = word == "A" and bool(before) and before[-1][-1].isalnum() and not before[-1].isupper()
        if word == "a" and not next_sound:
            return self._spelt(word)
        if next_sound and word.lower() in _WEAK_FORMS and word != "AM" and not is_letter:
            before_consonant, before_vowel = _WEAK_FORMS[word.lower()]
            return before_vowel if next_sound in _VOWELS else before_consonant
        if word == "I":
            return f"{_SECONDARY}I"
        return self._word(word, before, is_last=not next_sound)

    def _word(self, word: str, before: Sequence[str], is_last: bool) -> str:
        choices = self._choices(word, is_last) or self._inflected(word)
        if len(choices) > 1:
            # espeak-ng tells "to record" from "a record" by the words before. Its sounds pick among the lexicon's.
            guess = by_espeak(" ".join([*before, word]), self._locale).rpartition(" ")[2]
            return max(choices, key=lambda choice: SequenceMatcher(None, choice, guess).ratio())
        if choices:
            return choices[0]
        parts = _CAMEL_CASE.split(word)
        if len(parts) > 1:
            return "".join(self._word(part, [], is_last) for part in parts)
        return by_espeak(word, self._locale)

    def _choices(self, word: str, is_last: bool = False) -> list[str]:
        """The lexicon's pronunciations of a word, the usual one first."""
        # Two capitals that are not listed are initials. A longer word in capitals may only be emphasised.
        spellings = [word] if word.isupper() and len(word) <= 2 else [word, word.lower(), word.capitalize()]
        entry = next((self._entries[own] for own in spellings if own in self._entries), None)
        if entry is None:
            return [self._spelt(word)] if word.isupper() and len(word) <= 2 and word.isalpha() else []
        if isinstance(entry, str):
            return [entry]
        if None in entry.values() and word.isupper():
            return [self._spelt(word)]
        if is_last and entry.get("None"):
            return [str(entry["None"])]
        kinds = ["DEFAULT", *(kind for kind in entry if kind != "None")]
        return list(dict.fromkeys(sound for kind in kinds if (sound := entry[kind])))

    def _inflected(self, word: str) -> list[str]:
        """The pronunciations of a plural, a possessive or a past tense whose stem is in the lexicon."""
        endings = [("'s", ""), ("s", ""), ("es", ""), ("ies", "y"), ("d", ""), ("ed", ""), ("ied", "y")]
        for ending, restored in endings:
            stem = word.removesuffix(ending) + restored
            is_regular = word.endswith(ending) and not word.endswith("ss") and (ending != "d" or word.endswith("ed"))
            if is_regular and (len(stem) > 2 or stem.isupper() or ending == "'s") and (stems := self._choices(stem)):
                add = self._with_s if ending.endswith("s") else self._with_ed
                return [add(sound) for sound in stems]
        return []

    def _with_s(self, stem: str) -> str:
        if stem[-1] in "szʃʒʧʤ":
            return f"{stem}{self._ending_vowel}z"
        return stem + ("s" if stem[-1] in "fkptθ" else "z")

    def _with_ed(self, stem: str) -> str:
        if stem[-1] in "dt":
            return f"{stem}{self._ending_vowel}d"
        return stem + ("t" if stem[-1] in "fkpsθʃʧ" else "d")

    def _spelt(self, word: str) -> str:
        """The names of the word's letters, with the main stress on the last."""
        *first, last = (self._letter(letter) for letter in word.upper())
        return "".join(first).replace(_PRIMARY, _SECONDARY) + last

    def _letter(self, letter: str) -> str:
        entry = self._entries.get(letter)
        return entry if isinstance(entry, str) else by_espeak(letter, self._locale)
