"""Rewrites a clause of visible text as it is said, for a voice that takes phonemes and knows nothing of writing."""

from contextlib import suppress

import regex
from babel import Locale, UnknownLocaleError

from ray_omni.text.english import English
from ray_omni.text.scripts import Script, base_language, plain_letters
from ray_omni.text.sentences import ABBREVIATION

_Rules = list[tuple[regex.Pattern, str]]


def _rules(*rules: tuple[str, str]) -> _Rules:
    return [(regex.compile(pattern), replacement) for pattern, replacement in rules]


_FORMULAS = _rules(
    # Dollar signs around a formula are not money.
    (r"\$\$|(?<!\w)\$(?=[a-zA-Z\\]|[^$]{0,80}[=^\\])(?! )([^$]{1,80})(?<! )\$(?!\w)", r"\1"),
    (r"\\[dt]?frac\{([^{}]*+)\}\{([^{}]*+)\}", r" \1/\2"),
    (r"\\(?:text|mathrm|mathbf|boxed|left|right)\b", ""),
    (r"(?<=\d) ?\*\* ?(?=\d)", "^"),
    (r"(?<=[\w)])(?: \* |\*)(?=[\w(])|(?<=\d) ?\* ?(?=\d)|\\(?:times|cdot)\b", " × "),
    (r"(?<=\^)\{|\}", ""),
)
#: Nobody says these signs, which code and plain tables are full of. The phonemiser would call them by name.
_SILENT_SIGNS = _rules(
    (r"(?<![,.:;!?]) \| ", ", "),
    (r"~~|#{2,}|^[#•] |[*`\[\]\\|{]", " "),
    # An underscore within a word may be part of an address.
    (r"(?<![^\W_])_++|_++(?![^\W_])", " "),
)
_PICTURES = regex.compile(
    r"[[\p{Extended_Pictographic}\p{Emoji_Modifier}\p{So}\p{Cc}\p{Co}\p{Cs}\p{Cn}]--[°©№]]+", regex.V1
)
_TIDY = _rules(
    # The phonemiser would take an abbreviation's full stop for the end of a sentence.
    (rf"\b({ABBREVIATION})\.(?= )", r"\1"),
    (r"""\([ ,]*+\)|“ *+”|(?<!\S)" ++"(?!\w)|_""", " "),
    (r"\s+", " "),
    (r" (?=[,.;:!?)](?!\w))|(?<=\() |^[ ,;:]+", ""),
    (r",+(?=[,.;:!?])", ""),
)


class SpokenForm:
    def __init__(self, locale: str, script: Script) -> None:
        """`locale` is a locale such as en_GB, or a voice of espeak's such as en-gb-x-rp."""
        self.is_english = base_language(locale) == "en"
        self._english = English(_puts_day_first(locale)) if self.is_english else None
        self._script = script

    def of(self, clause: str) -> str:
        """The clause as it is said. It is empty if nothing is left to say."""
        text = plain_letters(_apply(_SILENT_SIGNS, _apply(_FORMULAS, clause)))
        text = " ".join(self._script.without_foreign(_PICTURES.sub(" ", text)).split())
        if self._english:
            text = self._english.in_words(text)
        text = _apply(_TIDY, text)
        return text.strip() if any(map(str.isalnum, text)) else ""


def _apply(rules: _Rules, text: str) -> str:
    for pattern, replacement in rules:
        text = pattern.sub(replacement, text)
    return text


def _puts_day_first(locale: str) -> bool:
    region = regex.split("[-_]", f"{locale}_")[1].upper()
    with suppress(UnknownLocaleError):
        pattern = Locale("en", region or "US").date_formats["short"].pattern
        return pattern.index("d") < pattern.index("M")
    return True
