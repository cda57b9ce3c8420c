"""Writes cues as SubRip or WebVTT."""

import html
import re
from collections.abc import Iterable
from typing import Literal

from ray_omni.text.subtitles.cues import Cue

#: SubRip has no escapes. These are the places where players would see a tag, an override or a cue's times begin.
_INSIDE_MARKUP = re.compile(r"(?<=[<{\\])|(?<=--)(?=>)|(?<=&)(?=#?\w+;)")
#: This character shows nothing, and allows no line break.
_WORD_JOINER = "\u2060"


def write_subtitles(cues: Iterable[Cue], format: Literal["srt", "vtt"]) -> str:
    blocks = ["WEBVTT"] if format == "vtt" else []
    for number, cue in enumerate(cues, 1):
        text = "\n".join(cue.lines)
        if format == "vtt":
            blocks.append(f"{_clock(cue.start, '.')} --> {_clock(cue.end, '.')}\n{html.escape(text, quote=False)}")
        else:
            times = f"{_clock(cue.start, ',')} --> {_clock(cue.end, ',')}"
            blocks.append(f"{number}\n{times}\n{_INSIDE_MARKUP.sub(_WORD_JOINER, text)}")
    return "".join(f"{block}\n\n" for block in blocks)


def _clock(seconds: float, point: str) -> str:
    whole, milliseconds = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{milliseconds:03}"
