"""How much of an answer's text the user heard before its sound was stopped."""

from collections.abc import Sequence

import regex

from ray_omni.pipeline.protocol.events import SpokenWord

#: A word counts as played if no more than this was left of it, which is about its last consonant.
_SLACK_S = 0.05
#: A longer run with no space is taken to be in a script that has none.
_LONGEST_WORD = 20


def played_by_times(text: str, words: Sequence[SpokenWord], seconds: float, is_whole: bool) -> str:
    """`words` are those that the voice read in `text`. With `is_whole`, it has read all that it is going to."""
    played = [word for word in words if word.end_s <= seconds + _SLACK_S]
    if is_whole and len(played) == len(words):
        return text
    end = 0
    for word in played:
        # The text is Markdown, so emphasis may stand between a word and its punctuation.
        pattern = "[*_`~]*".join(map(regex.escape, word.text))
        if found := regex.search(f"{pattern}[*_`~]*", text, pos=end):
            end = found.end()
    return text[:end]


def played_by_pace(text: str, characters: float) -> str:
    """An estimate, for a voice that tells no times."""
    end = round(characters)
    if end >= len(text):
        return text
    # The cut moves back to the start of its word, unless the script has no spaces.
    word_start = text.rfind(" ", 0, end + 1)
    if " " in text and end - word_start < _LONGEST_WORD:
        end = max(0, word_start)
    return text[:end]
