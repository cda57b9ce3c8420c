"""Subtitles that are ready to publish, from words and their times."""

from ray_omni.text.subtitles.cues import Cue, TimedWord, make_cues
from ray_omni.text.subtitles.formats import write_subtitles

__all__ = ["Cue", "TimedWord", "make_cues", "write_subtitles"]
