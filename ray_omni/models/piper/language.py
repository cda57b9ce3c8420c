"""What a voice can read, going by its language."""

import unicodedata
from contextlib import suppress

import regex
from babel import Locale, UnknownLocaleError
from babel.core import get_global

from ray_omni.models.piper.english import English
from ray_omni.models.piper.markup import without_markup

#: The phonemiser would take their full stops for the ends of sentences.
ABBREVIATION = r"(?:Mrs?|Ms|Dr|Prof|Sr|Jr|St|Mt|Gen|Capt|Lt|Sgt|Rev|Hon|vs|approx|Fig|Vol|Inc|Ltd|e\.g|i\.e|[A-HJ-Z])"
#: The codes that stand for more than one of Unicode's scripts.
_MIXED_SCRIPTS = {"Hans": ["Han"], "Hant": ["Han", "Bopo"], "Jpan": ["Han", "Hira", "Kana"], "Kore": ["Hang", "Han"]}
#: Letters in a typeface of their own, such as mathematical bold, and look-alikes of plain signs.
_STYLED = regex.compile(r"[[\p{dt=Font}\p{dt=Wide}]&&[\p{L}\p{Nd}\p{Sc}％]]|[\p{Nl}µ℃℉]", regex.V1)
_INVISIBLE = regex.compile(
    r"[\p{Default_Ignorable_Code_Point}\x00\ufffd\u20e3--[\u200c\u200d]]|(?<![\p{L}\p{M}])[\u200c\u200d]", regex.V1
)
_PICTURE = r"[[\p{Extended_Pictographic}\p{Emoji_Modifier}\p{So}\p{Cc}\p{Co}\p{Cs}\p{Cn}]--[°©№]]"
_TIDY = [
    (regex.compile(pattern), replacement)
    for pattern, replacement in [
        (rf"\b({ABBREVIATION})\.(?= )", r"\1"),
        (r"""\([ ,]*+\)|“ *+”|(?<!\S)" ++"(?!\w)|_""", " "),
        (r"\s+", " "),
        (r" (?=[,.;:!?)](?!\w))|(?<=\() |^[ ,;:]+", ""),
        (r",+(?=[,.;:!?])", ""),
    ]
]


class VoiceLanguage:
    def __init__(self, code: str) -> None:
        """`code` is a locale such as en_GB, or a voice of espeak's such as en-gb-x-rp."""
        language, region = f"{code}_".lower().replace("-", "_").split("_")[:2]
        language = get_global("language_aliases").get(language, language).partition("_")[0]
        self.is_english = language == "en"
        self._english = English(_puts_day_first(region.upper())) if self.is_english else None
        self._unreadable = regex.compile(f"(?:{'|'.join([_PICTURE, *_foreign(language)])})+", regex.V1)

    def speakable(self, clause: str) -> str:
        """The clause as it is said. Empty if nothing is left to say."""
        text = unicodedata.normalize("NFC", without_markup(clause))
        text = _STYLED.sub(lambda match: unicodedata.normalize("NFKC", match[0]), _INVISIBLE.sub("", text))
        text = " ".join(self._unreadable.sub(" ", text).split())
        if self._english:
            text = self._english.in_words(text)
        for pattern, replacement in _TIDY:
            text = pattern.sub(replacement, text)
        return text.strip() if any(map(str.isalnum, text)) else ""


def _puts_day_first(region: str) -> bool:
    with suppress(UnknownLocaleError):
        pattern = Locale("en", region or "US").date_formats["short"].pattern
        return pattern.index("d") < pattern.index("M")
    return True


def _foreign(language: str) -> list[str]:
    """Patterns for the scripts that a language is not written in. None, if the language is not known."""
    if not (likely := get_global("likely_subtags").get(language)):
        return []
    script = likely.split("_")[1]
    # The phonemiser reads Latin letters in every language, and a Greek letter by itself is a symbol, as in "2π".
    scripts = ["Common", "Inherited", "Latin", "Greek", *_MIXED_SCRIPTS.get(script, [script])]
    known = "".join(rf"\p{{scx={name}}}" for name in scripts)
    return [rf"[[\p{{L}}\p{{M}}\p{{N}}]--[{known}]]", *([] if script == "Grek" else [r"\p{Greek}{2,}"])]
