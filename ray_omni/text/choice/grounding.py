"""Tells whether the value of an argument comes from the conversation, or whether the model made it up.

A small model fills in whatever a tool needs, and is as sure of "John Doe" as of a name that it was told. So its
confidence cannot tell the two apart, and only the conversation's own words can.
"""

import calendar
import unicodedata
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import date
from typing import Any

import regex

from ray_omni.pipeline.protocol.request import Message
from ray_omni.text.chat.instructions import in_plain_words
from ray_omni.text.chat.json_schema import properties_of
from ray_omni.text.english import numbers

#: A term is a number, a word, or one character of a script that has no spaces between its words.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_TERM = regex.compile(rf"\d+|{_UNSPACED}|[\p{{L}}--{_UNSPACED}]+", regex.V1)
_THOUSANDS_COMMA = regex.compile(r"(?<=\d),(?=\d{3}\b)")
_ISO_DATE = regex.compile(r"\b(\d{4}-\d\d-\d\d)T?")
_CLOCK_TIME = regex.compile(r"\b(\d\d?):(\d\d)(?::00)?")
#: A value with more terms than this is a text that the model composed, such as a query or a message.
_MOST_QUOTED_TERMS = 5
#: Two words that agree for this many letters, and differ only in a short ending, are forms of one word.
_STEM_LETTERS = 4
_ENDING_LETTERS = 3
#: These join the words of a value, and nobody needs to have said them.
_FILLERS = {"a", "an", "the", "of", "and", "at", "on", "in", "to", "for", "am", "pm", "s", "z"}
_ROLES = ("system", "user", "assistant", "tool")
_RELATIVE_DAYS = ("today", "tonight", "tomorrow", "yesterday")
#: No number with more digits is said as one English number.
_MOST_SPELLED_DIGITS = 9


class Evidence:
    """What a conversation has given for arguments to be taken from.

    That is all that the user and the tools have said, and whatever the assistant has proposed in a question. The
    instructions count only in a sentence that names the argument, since opening hours, for example, are full of days
    and times that nobody asked for.
    """

    def __init__(self, messages: Sequence[Message]) -> None:
        texts = {role: [_text_of(own) for own in messages if own.role == role] for role in _ROLES}
        self._from_user = texts["user"]
        questions = [sentence for sentence in _sentences(texts["assistant"]) if sentence.endswith(("?", "？"))]
        self._offers = [*texts["tool"], *questions]
        self._instructions = _sentences(texts["system"])
        self._everything = _Terms(*map(_text_of, messages))

    def supports(self, value: Any, schema: Any, key: str) -> bool:
        """Whether the conversation gives this value. `key` is the argument's name."""
        schema = schema if isinstance(schema, Mapping) else {}
        if isinstance(value, list):
            return all(self.supports(item, schema.get("items"), key) for item in value)
        if isinstance(value, dict):
            return all(self.supports(item, properties_of(schema).get(name), name) for name, item in value.items())
        options = list(map(str, schema["enum"])) if isinstance(schema.get("enum"), list) else []
        is_settled = "const" in schema or len(options) == 1 or ("default" in schema and value == schema["default"])
        if value is None or isinstance(value, bool) or is_settled:
            return True

        written = f"{value:.15g}" if isinstance(value, float) else str(value)
        name = _Terms(in_plain_words(key))
        # A model that has no value often writes the argument's own name, such as "Product Name".
        if not options and set(_Terms(written).terms) <= {*name.terms, *_FILLERS, "name", "your"}:
            return False
        if not all(self._knows_year(int(day[:4])) for day in _ISO_DATE.findall(written)):
            return False
        others = [*self._offers, *(sentence for sentence in self._instructions if _Terms(sentence).has_any(name))]
        # A text that lists several of the options picks none of them.
        others = [text for text in others if sum(map(_Terms(text).mention, options)) <= 1]
        said = _Terms(*self._from_user, *others)
        return said.mention(written) or (isinstance(value, float) and said.mention(f"{value:.2f}"))

    def _knows_year(self, year: int) -> bool:
        """A model cannot know what year it is unless it is told. A date may also be in the year after that."""
        return self._everything.mention(str(year)) or self._everything.mention(str(year - 1))


class _Terms:
    def __init__(self, *texts: str) -> None:
        unaccented = regex.sub(r"\p{Mn}", "", unicodedata.normalize("NFKD", " ".join(texts).casefold()))
        self.terms: list[str] = _TERM.findall(_THOUSANDS_COMMA.sub("", unaccented))
        self._text = unaccented
        self._distinct = set(self.terms)
        self._spaced = f" {' '.join(self.terms)} "

    def has_any(self, other: "_Terms") -> bool:
        return any(self._has_word(term) for term in other.terms if term not in _FILLERS)

    def mention(self, value: str) -> bool:
        """Whether these terms have the value, in any of the ways in which it might be said."""
        if not all(map(self._has_date, _ISO_DATE.findall(value))):
            return False
        rest = _ISO_DATE.sub(" ", value)
        if not all(self._has_time(int(hour), int(minute)) for hour, minute in _CLOCK_TIME.findall(rest)):
            return False
        terms = [term for term in _Terms(_CLOCK_TIME.sub(" ", rest)).terms if term not in _FILLERS]
        found = [self._has_number(term) if term.isdecimal() else self._has_word(term) for term in terms]
        if len(terms) > _MOST_QUOTED_TERMS:
            # A composed text need only be about something that was said.
            return any(is_found for term, is_found in zip(terms, found, strict=True) if len(term) >= _STEM_LETTERS)
        return all(found)

    def _has_word(self, word: str) -> bool:
        if word in self._distinct or any(_share_stem(word, other) for other in self._distinct):
            return True
        return self._has_run(word)

    def _has_run(self, joined: str) -> bool:
        """Whether neighbouring terms make this one, as the groups of a telephone number or spelled letters do."""
        # A colon is no such gap, since 6:30 is not 630.
        pieces = (f" {' '.join(_TERM.findall(piece))} " for piece in self._text.split(":"))
        return any(map(regex.compile(" " + " ?".join(map(regex.escape, joined)) + " ").search, pieces))

    def _has_number(self, digits: str) -> bool:
        is_written = digits in self._distinct or digits.lstrip("0") in self._distinct or self._has_run(digits)
        return is_written or any(f" {words} " in self._spaced for words in _in_english(digits))

    def _has_time(self, hour: int, minute: int) -> bool:
        hours = [str(own) for own in (hour, hour % 12 or 12)]
        if not minute:
            # Someone who said 10:30 has not said 10:00.
            on_the_hour = _Terms(_CLOCK_TIME.sub(lambda time: " " if int(time[2]) else time[1], self._text))
            return any(map(on_the_hour._has_number, hours)) or (hour == 12 and "noon" in self._distinct)
        # A listener may write 10:30 as 1030.
        is_joined = any(self._has_number(f"{own}{minute:02}") for own in hours)
        return is_joined or (any(map(self._has_number, hours)) and self._has_number(f"{minute:02}"))

    def _has_date(self, written: str) -> bool:
        """Whether the day was named, by its number, its weekday or a word such as "tomorrow"."""
        with suppress(ValueError):
            day = date.fromisoformat(written)
            names = (calendar.day_name[day.weekday()].lower(), *_RELATIVE_DAYS)
            return self._has_number(str(day.day)) or not self._distinct.isdisjoint(names)
        return False


def _sentences(texts: Sequence[str]) -> list[str]:
    return [sentence.strip() for text in texts for sentence in regex.split(r"(?<=[.!?]\s|[。？\n])", text)]


def _text_of(message: Message) -> str:
    return "".join(part for part in message.parts if isinstance(part, str))


def _share_stem(first: str, second: str) -> bool:
    shared = max(_STEM_LETTERS, len(first) - _ENDING_LETTERS, len(second) - _ENDING_LETTERS)
    is_plural = first.removesuffix("s") == second.removesuffix("s")
    return is_plural or (len(first) >= shared and first[:shared] == second[:shared])


def _in_english(digits: str) -> list[str]:
    """A number's terms when it is said: digit by digit, as a whole, in pairs like a year, and as an ordinal."""
    forms = [numbers.digits(digits)]
    if len(digits) <= _MOST_SPELLED_DIGITS:
        forms += [numbers.cardinal(str(int(digits))), numbers.year(int(digits)), numbers.ordinal(int(digits))]
    return [" ".join(_Terms(form).terms) for form in forms]
