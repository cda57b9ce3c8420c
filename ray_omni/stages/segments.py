"""Groups a listener's words into the segments of a transcript."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from statistics import fmean

from ray_omni.pipeline.protocol.transcription import TranscriptSegment, Word
from ray_omni.text.sentences import ends_sentence

_MOST_CHARACTERS = 84
_LONGEST_S = 8
#: A pause of this length ends a segment.
_PAUSE_S = 0.8


def in_segments(words: list[Word], logprobs: Iterable[float], no_speech: float = 0) -> list[TranscriptSegment]:
    """`logprobs` has a value for each token of the words, and `no_speech` is the chance that there was no speech."""
    remaining = iter(logprobs)
    segments = []
    for some in group(words):
        mean = fmean([next(remaining) for word in some for _ in word.tokens])
        text = "".join(word.text for word in some)
        segments.append(TranscriptSegment(text, some[0].start, some[-1].end, some, mean, no_speech))
    return segments


def group(words: list[Word]) -> Iterator[list[Word]]:
    """The words of each segment. There must be at least one word."""
    segment = words[:1]
    for last, word in pairwise(words):
        text = "".join(part.text for part in segment)
        # A sentence of less than a second is joined to the next.
        has_ended = word.start - segment[0].start >= 1 and ends_sentence(text, word.text)
        is_full = len(text + word.text) > _MOST_CHARACTERS
        follows_pause = word.start - last.end >= _PAUSE_S
        is_too_long = word.end - segment[0].start > _LONGEST_S
        if (has_ended or is_full or follows_pause or is_too_long) and word.start > segment[0].start:
            yield segment
            segment = []
        segment.append(word)
    yield segment
