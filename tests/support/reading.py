"""What Piper's talker makes of a text, without its models."""

from functools import cache

from ray_omni.text.clauses import Clauses
from ray_omni.text.scripts import Script
from ray_omni.text.spoken import SpokenForm


@cache
def language(code):
    return SpokenForm(code, Script(code))


def pieces(chunks, code="en_US", *, ends=True):
    """What is spoken of a text that arrives in these chunks."""
    voice, spoken = language(code), []
    clauses = Clauses(voice.is_english)
    for chunk in [*chunks, *[None] * ends]:
        clauses.end() if chunk is None else clauses.add(chunk)
        while (clause := clauses.cut(len(spoken))) and clause.text:
            spoken += filter(None, [voice.of(clause.text)])
    return spoken


def said(text, code="en_US"):
    return " ".join(pieces([text], code))
