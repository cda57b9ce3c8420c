"""A mix of voices, as Kokoro-FastAPI writes it: af_bella(2)+af_sky(1)."""

import re

from ray_omni.common.errors import BadRequest

_MOST_VOICES = 16
_TERM = re.compile(r"([^()]+)(?:\(\s*(\d{1,6}(?:\.\d{0,6})?|\.\d{1,6})\s*\))?")


def is_mix(text: str) -> bool:
    return "+" in text or "(" in text


def parse_mix(text: str) -> list[tuple[str, float]]:
    """Each name with its weight, which is 1 unless it is given."""
    terms: list[tuple[str, float]] = []
    for term in text.split("+", _MOST_VOICES):
        match = _TERM.fullmatch(term.strip())
        if not match or len(terms) == _MOST_VOICES:
            rule = f"up to {_MOST_VOICES} voices joined by +, each with an optional weight, as in first(2)+second(1)"
            raise BadRequest(f"A mix of voices must be {rule}.", "voice")
        terms.append((match[1].strip(), float(match[2] or 1)))
    if not any(weight for _, weight in terms):
        raise BadRequest("A mix of voices needs a weight above zero.", "voice")
    return terms


def write_mix(terms: list[tuple[str, float]]) -> str:
    return "+".join(f"{name}({weight:f})" for name, weight in terms)
