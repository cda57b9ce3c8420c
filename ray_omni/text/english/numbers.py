"""Numbers as words: counts, years, ordinals, fractions and strings of digits."""

from collections.abc import Callable
from functools import lru_cache

import regex
from regex import Match
from unicode_rbnf import FormatPurpose, RbnfEngine

#: A pattern and what takes its place.
ReadingRule = tuple[str, str | Callable[[Match], str]]

#: The edges of a number that stands by itself, unlike those in "mp3" and "1.2.3".
START = r"(?<!\w|\d[.,])"
END = r"(?!\w|[.,]\d)"
_WHOLE = r"(?:\d{1,3}(?:,\d{3}){1,9}|\d\d?(?:,\d\d){1,3},\d{3}|\d++)"
NUMBER = rf"(?:{_WHOLE}(?:\.\d++)?|(?<![\w.])\.\d++)"
FRACTION = r"(?:\d{1,3}[ -](?=\d/))?\d{1,3}/\d{1,3}"

_ENGINE = RbnfEngine.for_language("en")
#: No one names a number above the trillions.
_MOST_DIGITS = 15
_IDIOMS = {"24/7", "9/11", "50/50", "20/20"}
_YEAR_BEFORE = regex.compile(r"(?ri)\b(?:in|since|year|the|circa|AD) $")
_COUNT_AFTER = regex.compile(r" (?!(?:was|has|is|as|his|its|this|does|\w+[su]s)\b)(?:[a-z]+s|people|men|women|feet)\b")
_SUM_NEAR = regex.compile(r" (?:[+÷=]|minus|times|divided)|(?<=(?:[+÷=]|minus|times|divided by) +\d+)")


@lru_cache(maxsize=4096)
def _spell(value: int, purpose: FormatPurpose = FormatPurpose.CARDINAL) -> str:
    return _ENGINE.format_number(value, purpose).text


def digits(text: str) -> str:
    """One digit at a time, with a pause between groups."""
    return ", ".join(" ".join(_spell(int(digit)) for digit in group) for group in regex.findall(r"\d+", text))


def cardinal(text: str) -> str:
    whole, _, decimals = text.replace(",", "").partition(".")
    is_count = 0 < len(whole) <= _MOST_DIGITS and whole[0] != "0"
    words = _spell(int(whole)) if is_count else digits(whole)
    return f"{words} point {digits(decimals)}".lstrip() if decimals else words


def ordinal(value: int) -> str:
    return _spell(value, FormatPurpose.ORDINAL)


def year(value: int) -> str:
    return _spell(value, FormatPurpose.YEAR)


def two_digits(text: str) -> str:
    """As in a time or a year, where 05 is "oh five"."""
    return cardinal(text).replace("zero", "oh")


def fraction(text: str) -> str:
    *whole, top, bottom = regex.split(r"[ /-]", text)
    above = int(top)
    below = int(bottom)
    if text in _IDIOMS:
        return f"{cardinal(top)} {cardinal(bottom)}"
    if below in (10, 100) and 1 < above <= below and not whole:
        words = f"{cardinal(top)} out of {cardinal(bottom)}"
    elif 0 < above < below and (below <= 10 or above == 1 or below in (16, 32, 64)):
        part = {2: "half", 4: "quarter"}.get(below) or ordinal(below).removeprefix("one ")
        one = "one" if not whole else "an" if part[0] == "e" else "a"
        words = f"{one} {part}" if above == 1 else f"{cardinal(top)} {part}s"
    else:
        return " ".join([*map(cardinal, whole), cardinal(top), "over", cardinal(bottom)])
    return " and ".join([*map(cardinal, whole), words])


def _one_by_one(match: Match) -> str:
    return digits(match[0])


def _seven_digits(match: Match) -> str:
    """555-0142 is a phone number, and 800-1200 a range."""
    first, second = match[0].split("-")
    is_range = (first[-1] == second[-1] == "0" and second[0] != "0") or int(second) == 2 * int(first)
    return match[0] if is_range else digits(match[0])


def _dotted(match: Match) -> str:
    parts = match[1].split(".")
    is_address = len(parts) == 4 and match[0][0] != "v"
    words = " dot ".join(map(digits, parts)) if is_address else " point ".join(map(cardinal, parts))
    return f"version {words}" if match[0][0] == "v" else words


def _decade(match: Match) -> str:
    words = year(int(match[1])).removeprefix("one ")
    return f"{words[:-1]}ies" if words[-1] == "y" else f"{words}s"


def _bare(match: Match) -> str:
    text = match[0]
    around = match.string
    if len(text) == 4 and text.isdigit() and "1000" < text < "2100":
        is_count = text < "1100" or _COUNT_AFTER.match(around, match.end()) or _SUM_NEAR.match(around, match.end())
        if not is_count or _YEAR_BEFORE.match(around, 0, match.start()):
            return year(int(text))
    is_code = len(text) > 6 and text.isdigit() and not text.endswith("000")
    return digits(text) if is_code else cardinal(text)


#: Digits that name something rather than count it. They go first, or their dashes would be read as ranges.
CODES: list[ReadingRule] = [
    # +44 20 7946 0958
    (rf"(?<!\w)\+(?!\d+\.\d+{END})(?=(?:[ ().-]{{0,2}}\d){{8}})\d++(?:[ .-]?\(\d+\) ?\d+|[ .-]\d++){{0,6}}{END}",
     lambda match: f"plus {digits(match[0])}"),
    # (555) 123-4567
    (rf"{START}(?:1[ .-])?(?:\(\d{{3}}\) ?|\d{{3}}[ .-])\d{{3}}[ .-]\d{{4}}{END}", _one_by_one),
    # 020 7946 0958, a card number and a long ZIP code
    (rf"{START}(?:0\d{{2,4}}(?: \d{{3,6}}){{1,2}}|(?!19|20)\d{{4}}(?: \d{{4}}){{3}}|\d{{5}}-(?!\d\d00)\d{{4}}){END}",
     _one_by_one),
    # 123-45-6789
    (rf"{START}(?<!\d-)(?=(?:-?\d){{7}})\d++(?:-\d++){{2,}}{END}", _one_by_one),
    (rf"{START}(?<!\p{{Sc}})[2-9]\d\d-\d{{4}}{END}", _seven_digits),
    # A number that the words before it show to be a code
    (rf"(?i)\b(?:call|dial|(?:zip|postal|area|verification|security|access) code|passcode|zip|port|pin|otp|id|ext"
     rf"|extension|(?:order|account|phone|tracking|serial|flight) number)(?: is|[:.])? #?\K"
     rf"\d{{3,}}{END}(?![%-]| (?:[a-z]{{3,}}s|people)\b)", _one_by_one),
    # CA 94103
    (rf"(?<=, [A-Z]{{2}} )\d{{5}}{END}", _one_by_one),
    # 1.2.3, then v2 and version 2.10
    (rf"{START}v?(\d++(?:\.\d++){{2,}}){END}", _dotted),
    (rf"{START}(?:v|(?<=(?:[Vv]ersion|Python) ))(\d++(?:\.\d++)?){END}", _dotted),
]  # fmt: skip

#: Whatever numbers are left.
NUMBERS: list[ReadingRule] = [
    (rf"{START}(\d{{1,3}}(?:,\d{{3}}){{1,4}}|\d{{1,15}})(?:st|nd|rd|th)\b",
     lambda match: ordinal(int(match[1].replace(",", "")))),
    (rf"{START}['’]?((?:1\d|20)\d0|[1-9]0)['’]?s\b", _decade),
    # 4.5/5, then 1 1/2, 16:9 and 1e-5
    (rf"{START}(\d(?:\.\d)?)/(5(?= stars)|(?<=\.\d/)(?:5|10)){END}", r"\1 out of \2"),
    (rf"{START}(?<!/){FRACTION}{END}(?!/)", lambda match: fraction(match[0])),
    (rf"{START}(\d++):(?=\d++{END})", r"\1 to "),
    (rf"{START}({NUMBER})[eE]([-+]?)(\d{{1,3}}){END}",
     lambda match: f"{match[1]} times ten to the power of {'minus ' * (match[2] == '-')}{match[3]}"),
    (rf"{START}{NUMBER}{END}", _bare),
]  # fmt: skip
