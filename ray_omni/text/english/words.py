"""Addresses, abbreviations, Roman numerals and signs."""

import unicodedata

import regex
from regex import Match

from ray_omni.text.english.numbers import ReadingRule, cardinal, digits, ordinal

_MARKS = {".": "dot", "/": "slash", "@": "at", "-": "dash", "_": "underscore", "+": "plus", ":": "colon"}
#: The phonemiser knows "Mr" and "Dr", and spells these out.
_TITLES = {"Prof": "Professor", "Mt": "Mount", "Gen": "General", "Capt": "Captain", "Lt": "Lieutenant"}
_TITLES |= {"Sgt": "Sergeant", "Rev": "Reverend", "Hon": "Honorable"}
_SHORT = {"e.g": "for example", "i.e": "that is", "vs": "versus", "approx": "approximately", "Jr": "Junior"}
_SHORT |= {"Sr": "Senior", "Ave": "Avenue", "Blvd": "Boulevard", "Ph.D": "PhD"}
_BEFORE_NUMBER = {"No": "number", "Fig": "figure", "Vol": "volume", "p": "page", "pp": "pages", "ext": "extension"}
_BEFORE_NUMBER |= {"c": "circa", "ca": "circa", "max": "maximum"}
_ONES = ["", "I", "II", "III", "IV", "V", "VI", "VII", "VIII", "IX"]
_ROMAN = {"X" * (value // 10) + _ONES[value % 10]: value for value in range(1, 40)}
_RULERS = "Henry|Edward|George|Charles|James|William|Richard|Elizabeth|Louis|Philip|Paul|Pius|Leo|Benedict|Napoleon"
_NUMBERED = "War|Chapter|Part|Act|Volume|Phase|Stage|Type|Title|Article|Class"
_RAISED = "⁰¹²³⁴⁵⁶⁷⁸⁹⁻"
_POWERS = {"2": "squared", "3": "cubed"}


def _address(match: Match) -> str:
    text = regex.sub(r"\d+", lambda number: f" {digits(number[0])} ", match["said"].rstrip("/"))
    return regex.sub(r"[^\w ]|_", lambda mark: f" {_MARKS.get(mark[0], '')} ", text).strip()


def _short(match: Match) -> str:
    ends_sentence = match[0][-1] == "." and match.end() == len(match.string)
    return _SHORT.get(match[1], match[1].replace(".", "-")) + "." * ends_sentence


def _roman(match: Match) -> str:
    if not (value := _ROMAN.get(match["numeral"])):
        return match[0]
    return f"the {ordinal(value)}" if match["ruler"] else cardinal(str(value))


def _power(match: Match) -> str:
    power = unicodedata.normalize("NFKC", match[1]).replace("−", "-")
    gap = " " * match.string[match.end() :][:1].isalnum()
    return f" {_POWERS.get(power) or 'to the power of ' + power.replace('-', 'minus ')}{gap}"


def _any_of(names: dict[str, str]) -> str:
    return "|".join(map(regex.escape, names))


_HOST = r"(?:[\w-]{1,63}\.){1,8}"
#: A query is for machines, so it is left out.
_PATH = r"(?::\d+)?(?:/[^\s?#()<>\"]*)?(?<![.,;:!'’”]))(?:[?#][^\s()<>\"]+(?<![.,;:!?]))?"

ADDRESSES: list[ReadingRule] = [
    (rf"(?<![\w.+-])(?P<said>[\w.+-]++@{_HOST}[a-zA-Z]{{2,}})", _address),
    (rf"\b(?:https?|ftp|wss?)://(?:www\.)?(?P<said>[\w.-]+{_PATH}", _address),
    (rf"(?<![\w.-])(?:www\.(?P<said>{_HOST}[a-z]{{2,}}{_PATH}|(?P<said>{_HOST}(?:com|org|net|edu|gov|io|uk)\b{_PATH})",
     _address),
]  # fmt: skip

#: These go before the rules for numbers, which they make room for.
ABBREVIATIONS: list[ReadingRule] = [
    (r"(?<=\d)(?=[¼-¾⅐-⅞])", " "),
    (r"[¼-¾⅐-⅞]", lambda match: unicodedata.normalize("NFKC", match[0]).replace("⁄", "/")),
    (rf"\b({_any_of(_TITLES)})\.(?= \p{{Lu}})", lambda match: _TITLES[match[1]]),
    (rf"\b({_any_of(_SHORT)})\b(?! Maria)\.?", _short),
    (rf"(?<![\w.])({_any_of(_BEFORE_NUMBER)})\. ?(?=\d)", lambda match: f"{_BEFORE_NUMBER[match[1]]} "),
    (r"(?<![\w&])#(?=\d++\b)", "number "),
    (
        rf"(?:(?<=\b(?P<ruler>{_RULERS}) )|(?<=\b(?:{_NUMBERED}) ))(?P<numeral>[IVX]++)\b(?<! I(?= [a-z'’]|['’]))",
        _roman,
    ),
    (r"(?<=\bWorld War )I\b", "one"),
    (r"(?<=\b(?!The |An )\p{Lu}\p{Ll}+ )(?P<ruler>)(?!XXX?\b)(?P<numeral>[IVX]{2,}+)\b", _roman),
    (r"\bIV\b", "I-V"),
    (r"[~≈] ?(?=[-−]?\p{Sc}?\d)(?<![\w)] ?≈ ?|\d~)", "about "),
    (r"(?<=\d)~(?=\d)", " to "),
    (r"(?<=[\w)])(?<!\d ?[kc]?m) ?\^ ?(-?\d++|[a-z]\b)", _power),
    (rf"(?<=\d)([{_RAISED}]+)", _power),
    (r"(?<=\d ?[kc]?m)\^([23])\b", lambda match: _RAISED[int(match[1])]),
]

#: What the phonemiser would pass over, or call by its printer's name.
SIGNS: list[ReadingRule] = [
    (rf"(?<=\)|\b\p{{L}}{{1,2}})([{_RAISED}]+)", _power),
    (r" ?(?:[-=]>|[→⇒⟶]) ?", " to "),
    (r"<=", "≤"),
    (r">=", "≥"),
    (r" != ", " ≠ "),
    (r"(?<=\w) < |<(?= ?\p{Sc}?\.?\d)", " less than "),
    (r"(?<=\d|\b\w) > |>(?= ?\p{Sc}?\.?\d)", " greater than "),
    (r"(?<=[\d)]) / (?=[\d(])", " divided by "),
    (r" ?× ?", " times "),
    (r"\band/or\b", "and or"),
    (r"(?<![\w.])((?:[A-Z]\.){1,5}[A-Z])\.(?!\w)", _short),
    (r"[[\p{S}\p{No}]--[\p{ASCII}\p{Sc}°±×÷≈≠≤≥√∞©₀-₉]]|[~^]", " "),
]
