"""Dates and times of day."""

from functools import partial

from babel.dates import get_day_names, get_month_names
from regex import Match

from ray_omni.text.english.numbers import END, START, ReadingRule, cardinal, ordinal, two_digits, year

_MONTHS = list(get_month_names(locale="en").values())
_WEEKDAYS = list(get_day_names(locale="en").values())
MONTH = rf"(?:{'|'.join(_MONTHS)}|(?:Sept|{'|'.join(name[:3] for name in _MONTHS if name != 'May')})\b\.?)"
WEEKDAY = f"(?:{'|'.join(_WEEKDAYS)})"
MERIDIEM = r"(?:[ap]\.m\b\.?|[AP]\.M\b\.?|[ap]m\b|[AP]M\b)"
SHORT_WEEKDAY = r"(?:Mon|Tues?|Wed|Thu(?:rs?)?|Fri|Sat|Sun)"
_DAY = r"(?:3[01]|[12]\d|0?[1-9])"
_DAYS = rf"(?P<day>{_DAY})(?:st|nd|rd|th)?(?:(?:-| ?– ?| to )(?P<day>{_DAY})(?:st|nd|rd|th)?)?"
_YEAR = rf"(?:,? (?P<year>[12]\d{{3}}){END})?"
#: What shows that the number after a month is an amount or a time.
_NOT_A_DAY = rf"(?![%°:/]| ?{MERIDIEM}| (?:[mb]illion|thousand|percent|people|times)\b)"


def _full(names: list[str], short: str) -> str:
    return next(name for name in names if name.startswith(short[:3]))


def _date(month: str, days: list[str], in_year: str | None, day_first: bool) -> str:
    ordinals = [ordinal(int(day)) for day in days]
    words = f"the {' to the '.join(ordinals)} of {month}" if day_first else f"{month} {' to '.join(ordinals)}"
    if in_year:
        words += f", {year(int(in_year)) if len(in_year) == 4 else two_digits(in_year)}"
    return words


def _in_figures(day_first: bool, match: Match) -> str:
    month = match["first"]
    day = match["second"]
    year_leads = 0 <= match.start("year") < match.start("first")
    # Where only one order makes a date, that one is meant.
    if not year_leads and (int(month) > 12 or (day_first and int(day) <= 12)):
        month, day = day, month
    return match[0] if int(month) > 12 else _date(_MONTHS[int(month) - 1], [day], match["year"], day_first)


def _named(day_first: bool, match: Match) -> str:
    words = _date(_full(_MONTHS, match["month"]), match.captures("day"), match["year"], day_first)
    return words.capitalize()[0] + words[1:] if match[0].startswith("The") else words


def _time(match: Match) -> str:
    hour = int(match["hour"])
    minutes = match["minutes"] or "00"
    seconds = int(match["seconds"] or 0)
    words = [cardinal(str(hour))]
    if minutes != "00":
        words.append(two_digits(minutes))
    elif not match["half"]:
        words = ["midnight"] if hour in (0, 24) else [*words, "o'clock" if hour <= 12 else "hundred"]
    if seconds:
        words.append(f"and {cardinal(str(seconds))} second{'s' * (seconds > 1)}")
    if match["half"]:
        words.append(f"{match['half'][0].upper()}M")
    ends_sentence = match[0][-1] == "." and match.end() == len(match.string)
    return " ".join(words) + "." * ends_sentence


def dates(day_first: bool) -> list[ReadingRule]:
    in_figures = partial(_in_figures, day_first)
    first = f"(?P<first>{_DAY})"
    second = f"(?P<second>{_DAY})"
    return [
        (rf"\b({SHORT_WEEKDAY}|{WEEKDAY}) ?[-–] ?({SHORT_WEEKDAY}|{WEEKDAY})\b",
         lambda match: f"{_full(_WEEKDAYS, match[1])} to {_full(_WEEKDAYS, match[2])}"),
        (rf"\b{SHORT_WEEKDAY}\b\.?(?=,? (?:{MONTH} \d|\d\d? {MONTH}))", lambda match: _full(_WEEKDAYS, match[0])),
        # 2027-03-04T09:30Z, then 2027-03-04, 03/04/2027 and "on 3/4"
        (r"(?<=\d{4}-\d\d-\d\d)T(\d\d:\d\d(?::\d\d)?)(?:\.\d+)?(Z)?", lambda m: f" at {m[1]}{' UTC' * bool(m[2])}"),
        (rf"{START}(?P<year>[12]\d{{3}})([-/]){first}\2{second}{END}(?!-\d)", in_figures),
        (rf"{START}(?<!\d[-/]){first}([-/.]){second}\2(?P<year>[12]\d{{3}}|(?<=/)\d\d){END}(?!/)", in_figures),
        (rf"(?<=\b(?i:on|due|until) ){first}/{second}(?P<year>){END}(?!/| of\b)", in_figures),
        # 3 March, then March 3 and March 2027
        (rf"{START}(?:[Tt]he )?(?<![\d:]){_DAYS} (?:of )?(?P<month>{MONTH})(?!\w| {_DAY}{END}){_YEAR}",
         partial(_named, True)),
        (rf"\b(?P<month>{MONTH}) {_DAYS}{END}{_NOT_A_DAY}{_YEAR}", partial(_named, False)),
        (rf"\b({MONTH})(,? )([12]\d{{3}}){END}", lambda m: f"{_full(_MONTHS, m[1])}{m[2]}{year(int(m[3]))}"),
    ]  # fmt: skip


_SECONDS = r"(?::(?P<seconds>[0-5]\d))?"
TIMES: list[ReadingRule] = [
    (rf"{START}(?<!\d:)(?P<hour>1[0-2]|0?[1-9])(?:[:.](?P<minutes>[0-5]\d){_SECONDS})? ?(?P<half>{MERIDIEM})", _time),
    (rf"{START}(?<!\d:)(?P<hour>2[0-4]|[01]?\d):(?P<minutes>[0-5]\d){_SECONDS}{END}(?P<half>)(?: o'clock)?", _time),
]
