"""Which letters a voice can read, and which words of a text it therefore leaves out."""

import html
import string
import unicodedata
from collections.abc import Collection

import regex
from babel.core import get_global

from ray_omni.text.markdown import visible_text

#: The codes that stand for more than one of Unicode's scripts.
_MIXED_SCRIPTS = {"Hans": ["Han"], "Hant": ["Han", "Bopo"], "Jpan": ["Han", "Hira", "Kana"], "Kore": ["Hang", "Han"]}
#: Letters in a typeface of their own, such as mathematical bold, and look-alikes of plain signs.
_STYLED = regex.compile(r"[[\p{dt=Font}\p{dt=Wide}]&&[\p{L}\p{Nd}\p{Sc}％]]|[\p{Nl}µ℃℉]", regex.V1)
_INVISIBLE = regex.compile(
    r"[\p{Default_Ignorable_Code_Point}\x00\ufffd\u20e3--[\u200c\u200d]]|(?<![\p{L}\p{M}])[\u200c\u200d]", regex.V1
)


def base_language(locale: str) -> str:
    """The language of a locale such as en_GB, or of a voice of espeak's such as en-gb-x-rp."""
    language = regex.split("[-_]", locale.lower())[0]
    return get_global("language_aliases").get(language, language).partition("_")[0]


def plain_letters(text: str) -> str:
    """The text with its accents composed, its styled letters made plain, and no invisible characters."""
    text = _INVISIBLE.sub("", unicodedata.normalize("NFC", text))
    return _STYLED.sub(lambda match: unicodedata.normalize("NFKC", match[0]), text)


class Script:
    """The letters that one voice can read."""

    def __init__(self, locale: str, alphabet: Collection[str] | None = None) -> None:
        """A voice that reads letters rather than phonemes has an `alphabet`. It can read no other letter or digit."""
        language = base_language(locale)
        self.language = language
        if alphabet and language == "en":
            # English numbers are written out in words before the voice gets them.
            alphabet = [*alphabet, *string.digits]
        letter = _outside_alphabet(alphabet) if alphabet else _outside_scripts(language)
        #: A run of words that the voice cannot read.
        self._foreign = regex.compile(rf"(?:{letter})(?:[ \u200c\u200d]?(?:{letter})|\p{{M}})*+", regex.V1)

    def without_foreign(self, text: str) -> str:
        """`text` must have come through `plain_letters`."""
        return self._foreign.sub(" ", text)

    def left_out(self, markdown: str, code_notice: str | None = None) -> list[str]:
        """The runs of words that the voice leaves out of a text, each once, in order."""
        if not self._foreign.search(plain_letters(html.unescape(markdown))):
            # Most texts have no such letter, and need not be parsed.
            return []
        return list(dict.fromkeys(self._foreign.findall(plain_letters(visible_text(markdown, code_notice)))))

    def reads_any_of(self, markdown: str, code_notice: str | None = None) -> bool:
        return any(map(str.isalnum, self.without_foreign(plain_letters(visible_text(markdown, code_notice)))))


def _outside_scripts(language: str) -> str:
    """A pattern for the letters that a language is not written in. It matches nothing if the language is unknown."""
    likely = get_global("likely_subtags").get(language)
    if not likely:
        return "(?!)"
    script = likely.split("_")[1]
    # The phonemiser reads Latin letters in every language, and a Greek letter by itself is a symbol, as in "2π".
    scripts = ["Common", "Inherited", "Latin", "Greek", *_MIXED_SCRIPTS.get(script, [script])]
    known = "".join(rf"\p{{scx={name}}}" for name in scripts)
    foreign = rf"[[\p{{L}}\p{{M}}\p{{N}}]--[{known}]]"
    return foreign if script == "Grek" else rf"{foreign}|\p{{Greek}}{{2,}}"


def _outside_alphabet(alphabet: Collection[str]) -> str:
    """A pattern for the letters and digits that are not in an alphabet, in either case and with any accent."""
    symbols = {symbol for symbol in alphabet if len(symbol) == 1}
    # Every letter that Unicode composes from a base and accents lies below this point.
    accented = {chr(code) for code in range(0xC0, 0x3100) if unicodedata.normalize("NFD", chr(code))[0] in symbols}
    letters = "".join(symbols | accented)
    return rf"[[\p{{L}}\p{{N}}]--[{regex.escape(letters + letters.upper())}]]"
