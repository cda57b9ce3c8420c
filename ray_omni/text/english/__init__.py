"""Writes out in words what an English speaker does not read letter by letter."""

import unicodedata

import regex

from ray_omni.text.english.amounts import AMOUNTS, DASHES
from ray_omni.text.english.dates import TIMES, dates
from ray_omni.text.english.numbers import CODES, NUMBERS, ReadingRule
from ray_omni.text.english.words import ABBREVIATIONS, ADDRESSES, SIGNS

#: The phonemiser spells out a word that has a rare Latin letter, such as "Nguyễn".
_PLAIN_LETTERS: ReadingRule = (
    r"[\p{Latin}--[\x00-\u017f]]|\p{M}",
    lambda match: unicodedata.normalize("NFKD", match[0]).encode("ascii", "ignore").decode(),
)


class English:
    def __init__(self, day_first: bool) -> None:
        # Each kind takes its digits out of the text, so the more particular ones go first.
        kinds = ADDRESSES, dates(day_first), CODES, ABBREVIATIONS, DASHES, TIMES, AMOUNTS, SIGNS, NUMBERS
        rules = [_PLAIN_LETTERS, *(rule for kind in kinds for rule in kind)]
        self._rules = [(regex.compile(pattern, regex.V1), replacement) for pattern, replacement in rules]

    def in_words(self, text: str) -> str:
        for pattern, replacement in self._rules:
            text = pattern.sub(replacement, text)
        return text
