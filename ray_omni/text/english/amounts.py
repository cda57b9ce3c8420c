"""Money, measures and ranges. Their names come from Unicode's CLDR."""

import regex
from babel import Locale
from babel.numbers import get_currency_name
from babel.units import format_unit
from regex import Match

from ray_omni.text.english.dates import MERIDIEM
from ray_omni.text.english.numbers import END, FRACTION, NUMBER, START, ReadingRule, cardinal, fraction

_ENGLISH = Locale("en")
_SIGNS = {sign: code for code, sign in _ENGLISH.currency_symbols.items() if not sign.isalpha() and " " not in sign}
_SIGNS |= {"US$": "USD", "C$": "CAD", "AU$": "AUD", "S$": "SGD", "₽": "RUB", "₺": "TRY", "₴": "UAH", "₦": "NGN"}
#: Many other codes are words too, as in "TOP 10" and "PHP 8".
_CODE = "USD|EUR|GBP|JPY|CNY|INR|CAD|AUD|NZD|CHF|SEK|NOK|DKK|PLN|CZK|MXN|BRL|ZAR|KRW|SGD|HKD|AED|ILS|THB|NGN"
_SIGN = "|".join(map(regex.escape, sorted(_SIGNS, key=len, reverse=True)))
_HUNDREDTHS = {"dollar": ("cent", "cents"), "euro": ("cent", "cents"), "pound": ("penny", "pence")}
_SCALES = {"k": "thousand", "m": "million", "b": "billion", "t": "trillion"}
_SCALE = r"(?P<scale>[ -](?i:thousand|million|billion|trillion)|[kKmMbBT]| ?(?:bn|mn|tn))\b"

#: Only these, since many of CLDR's symbols are words or plain letters, such as "in" and "A".
_UNIT_SYMBOLS = regex.compile(
    r"[kcmμn]?m[²³]?|mi|yd|ft|(?:sq|fl) \w+|(?:ft|in)[²³]|[kmμ]?g|lb|oz|[md]?L|gal|qt|tsp|Tbsp|hr|min|sec|[mμn]s"
    r"|mp[hg]|m/s²|[kMGTP]B|[MG]b|[kMG]?Hz|[mkMG]?W|kWh|V|mA|Ω|k?J|k?cal|hp|[hkM]?Pa|atm|mmHg|ppm|px|mol|°[CF]|%"
)
_UNITS = {
    symbol: tuple(format_unit(count, unit, locale=_ENGLISH)[2:] for count in (1, 2))
    for unit in reversed(list(_ENGLISH.unit_display_names))
    if _UNIT_SYMBOLS.fullmatch(symbol := format_unit(1, unit, "short", locale=_ENGLISH)[1:].strip())
}
_SPELLINGS = {"lbs": "lb", "hrs": "hr", "h": "hr", "mins": "min", "secs": "sec", "ml": "mL", "l": "L", "KB": "kB"}
_SPELLINGS |= {"tbsp": "Tbsp", "mcg": "μg", "Kg": "kg", "° C": "°C", "° F": "°F", "sq. ft": "sq ft", "sq km": "km²"}
_UNITS |= {spelling: _UNITS[symbol] for spelling, symbol in _SPELLINGS.items() if symbol in _UNITS}
_UNITS |= {
    symbol: (name.format(""), name.format("s"))
    for symbol, name in {
        "°": "degree{}",
        "¢": "cent{}",
        "dB": "decibel{}",
        "mAh": "milliamp hour{}",
        "kph": "kilometer{} per hour",
        "kbps": "kilobit{} per second",
        "Mbps": "megabit{} per second",
        "Gbps": "gigabit{} per second",
    }.items()
}
_UNIT = "|".join(map(regex.escape, sorted(_UNITS, key=len, reverse=True)))
_PER = {"s": "second", "mo": "month", "yr": "year", "wk": "week"} | {key: names[0] for key, names in _UNITS.items()}
_PERIOD = "second|minute|hour|day|night|week|month|year|person|user|serving|gallon|liter|litre|mile|share|unit"
_RATE = rf"(?:/(?P<per>{_PERIOD}|s|mo|yr|wk|{_UNIT})(?!\w))?"
_ARTICLE = regex.compile(r"(?r)\b[Aa]n? $")


def _is_adjective(match: Match) -> bool:
    """As in "a $5 bill", which takes no plural."""
    return bool(_ARTICLE.match(match.string, 0, match.start()))


def _rate(match: Match) -> str:
    return f" per {_PER.get(match['per'], match['per'])}" if match["per"] else ""


def _money(match: Match) -> str:
    code = match["code"] or _SIGNS[match["sign"]]
    amount = match["amount"]
    one, many = (get_currency_name(code, count, _ENGLISH) for count in (1, 2))
    if not match["code"] and len(match["sign"]) == 1:
        one = one.split()[-1].lower()
        many = many.split()[-1].lower()
    many = one if _is_adjective(match) else many
    whole, _, decimals = amount.partition(".")
    hundredths = _HUNDREDTHS.get(one.split()[-1])
    if scale := match["scale"]:
        words = f"{cardinal(amount)} {_scale(scale)} {many}"
    elif decimals.strip("0") and (len(decimals) > 2 or not hundredths):
        words = f"{cardinal(amount)} {many}"
    else:
        cents = int(decimals[:2].ljust(2, "0"))
        parts = [f"{cardinal(whole or '0')} {one if whole == '1' else many}"] if whole.strip("0") or not cents else []
        if cents and hundredths:
            parts.append(f"{cardinal(str(cents))} {hundredths[cents > 1]}")
        words = " and ".join(parts)
    return words + _rate(match)


def _scale(text: str) -> str:
    text = text.strip(" -").lower()
    return text if len(text) > 2 else _SCALES[text[0]]


def _price_range(match: Match) -> str:
    """The currency is said once, at the end, unless there are cents before it."""
    keeps_sign = "." in match["low"] and not match["scale"]
    return f"{match['sign'] * keeps_sign}{match['low']} to {match['sign']}{match['high']}{match['scale'] or ''}"


def _measure(match: Match) -> str:
    amount = match["amount"]
    one, many = _UNITS[match["unit"]]
    if regex.fullmatch(r"[1-7]/[2-8]", amount) and amount[0] < amount[2]:
        share = "half" if amount == "1/2" else f"{fraction(amount)} of"
        words = f"{share} {'an' if one in ('ounce', 'hour', 'atmosphere', 'ohm') else 'a'} {one}"
    else:
        is_one = amount == "1" or match["gap"] == "-" or _is_adjective(match)
        words = f"{fraction(amount) if '/' in amount else cardinal(amount)} {one if is_one else many}"
    return words + _rate(match)


def _height(match: Match) -> str:
    feet = match[1]
    inches = match[2]
    return f"{feet} {'foot' if feet == '1' else 'feet'} {inches} inch{'es' * (inches != '1')}"


_TAIL = rf"(?: ?(?:{MERIDIEM}|{_UNIT})|[kKMBs]|st|nd|rd|th)?"

#: A dash between numbers, or before one.
DASHES: list[ReadingRule] = [
    # $5-10
    (rf"(?P<sign>{_SIGN})(?P<low>{NUMBER})(?:[-–]| ?[-–] ?(?P=sign))(?P<high>{NUMBER})(?:{_SCALE}|{END}(?!%))",
     _price_range),
    # 5 - 3 = 2
    (r"(?<=\d) ?[-–−] ?(?=[\d.,]+ ?=)|(?<=[\w)]) ?− ?(?=[\w(])(?<!\p{L} −)|(?<=\b[a-z]) - (?=\d)", " minus "),
    # 15 - 5, since a range would rise.
    (rf"{START}(\d{{1,3}}) - (?=(\d{{1,3}}){END}(?!:| ?{MERIDIEM}))",
     lambda match: f"{match[1]} minus " if int(match[1]) > int(match[2]) else match[0]),
    # 50-50
    (rf"{START}(?<!\w-)(\d++)-(?=\1{END})", r"\1 "),
    # 9am-5pm, but not 1-2-3 or 2-1/2
    (rf"{START}(?<!\w-)(\d[\d.,:/]*+{_TAIL})(?:[-–]| [-–] )(?=\p{{Sc}}?\d)(?!(?<={START}\d-)\d/|\d++-\d)", r"\1 to "),
    # -5 and -$5
    (r"(?<![^\s(=:~≈\"“])(?:[-−–](\p{Sc}?)|(\p{Sc})[-−])(?=\.?\d)", r"minus \1\2"),
]  # fmt: skip

AMOUNTS: list[ReadingRule] = [
    # $5 and USD 5, then 5 USD
    (rf"{START}(?:(?P<code>{_CODE}) ?(?:{_SIGN})?|(?P<sign>{_SIGN}) ?)(?P<amount>{NUMBER})(?:{_SCALE}|{END})"
     rf"(?: (?P<code>{_CODE})\b| dollars\b)?{_RATE}", _money),
    (rf"{START}(?P<amount>{NUMBER})(?:{_SCALE})? ?(?:(?P<code>{_CODE})|(?P<sign>{_SIGN}))(?!\w){_RATE}", _money),
    # 5'10", then inches where "in" cannot be the word
    (rf"{START}(\d)(?:['′’] ?| ?ft\.? )(\d\d?)(?:[\"″”]|''| ?in\b(?:\.(?= [a-z]))?)", _height),
    (rf"{START}({NUMBER}) ?(?:″|in\.(?= [a-z])|in(?=[),]| [x×] ))", lambda m: f"{m[1]} inch{'es' * (m[1] != '1')}"),
    # 1920x1080, then 3x
    (rf"{START}(?!0x)({NUMBER})x(?=\d)", r"\1 by "),
    (rf"{START}({NUMBER})(?:x\b(?! ?[-+=^²³]| minus)| x(?= \d))", r"\1 times"),
    # 5 km, but not 3 V-shaped
    (rf"{START}(?P<amount>{FRACTION}|{NUMBER})(?P<gap>[ -]?)(?P<unit>{_UNIT})(?![\w'’&]|-[a-z]{{4}}(?<=\b\w-\w+))"
     rf"{_RATE}(?:\.(?= [a-z]))?", _measure),
    # "30s" is a decade unless it is shown to be a time.
    (rf"{START}(\d+\.\d+|(?<=\b(?:in|for|after|every|takes|took) )\d{{1,3}})s\b", r"\1 seconds"),
    # 2.5M, but not the names 3M and 221B
    (rf"{START}(\d+\.\d+(?=[MB])|\d\d++(?=M))([MB])\b", lambda match: f"{match[1]} {_scale(match[2])}"),
    (rf"(?<=\d [a-z]+)/(?=(?:{_PERIOD})\b)", " per "),
]  # fmt: skip
