"""Checks that a listener's words cover the speech, and has the listener transcribe again where they do not.

A recogniser can stop early, skip a sentence that repeats, or drop whatever is in a second language, and still be sure
of its text. A voice detector knows where the speech is, so any speech with no word on it shows such a loss.

The times of words are least reliable next to a loss. So no words are spliced into the first transcript. The clip is
cut at pauses instead, and every piece is transcribed again. The pieces do not overlap, so no word can come twice.
"""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from ray_omni.pipeline.protocol.transcription import TranscriptDelta, Word, join
from ray_omni.stages.pauses import split_at_pauses

#: The voice detector's score above which a frame is speech.
_SPEECH = 0.5
#: A silence of this length separates two utterances.
_PAUSE_S = 0.15
#: A word covers this much on each side of its own times, which are not exact.
_MARGIN_S = 0.15
#: This much speech with no word on it is a loss. It is about the length of the shortest words.
_LEAST_LOSS_S = 0.25
#: A clip with no pause is cut in two only if it is at least this long.
_SHORTEST_TO_HALVE_S = 3
#: How many times a piece may be tried again. This bounds the work on song, or on anything else that has no transcript.
_RETRIES = 4


class Utterance(NamedTuple):
    """A run of speech between pauses, in seconds from the start of a clip."""

    start: float
    end: float


class Surroundings(NamedTuple):
    """The samples on each side of a piece of a recording. They are not the piece's to transcribe."""

    before: np.ndarray = np.zeros(0, np.float32)
    after: np.ndarray = np.zeros(0, np.float32)
    #: The most samples that each side has.
    reach: int = 0

    def of_piece(self, samples: np.ndarray, first: int, end: int) -> "Surroundings":
        """Those of a piece of the samples that these surround."""
        before = np.concatenate([self.before, samples[max(first - self.reach, 0) : first]])
        after = np.concatenate([samples[end : end + self.reach], self.after])
        return Surroundings(before[max(len(before) - self.reach, 0) :], after[: self.reach], self.reach)


@dataclass(frozen=True, eq=False)
class Clip:
    """Some sound to transcribe, and what is known of it."""

    samples: np.ndarray
    sample_rate: int
    #: Where the clip starts in its recording, in seconds. The times of words count from the recording's start.
    start_s: float
    #: For each frame of `frame_s` seconds, the chance that it is speech.
    voice_scores: np.ndarray
    frame_s: float
    #: Text that could have come before the speech.
    prompt: str = ""
    #: The language of the speech around the clip. A short clip alone says little about its language.
    likely_language: str | None = None
    surroundings: Surroundings = field(default_factory=Surroundings)

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.sample_rate

    def utterances(self) -> list[Utterance]:
        """The runs of speech between pauses."""
        spans: list[Utterance] = []
        for first, end in runs(self.voice_scores >= _SPEECH):
            start_s = first * self.frame_s
            if spans and start_s - spans[-1].end < _PAUSE_S:
                start_s = spans.pop().start
            spans.append(Utterance(start_s, end * self.frame_s))
        return spans

    def cut(self, times: Sequence[float]) -> list["Clip"]:
        """The pieces between these times, each of which is rounded to a frame."""
        frame_samples = round(self.frame_s * self.sample_rate)
        frames = [round(time / self.frame_s) for time in times]
        pieces = []
        for first, end in pairwise([0, *frames, len(self.voice_scores)]):
            piece = replace(
                self,
                samples=self.samples[first * frame_samples : end * frame_samples],
                start_s=self.start_s + first * self.frame_s,
                voice_scores=self.voice_scores[first:end],
                surroundings=self.surroundings.of_piece(self.samples, first * frame_samples, end * frame_samples),
            )
            pieces.append(piece)
        return pieces


@dataclass(frozen=True)
class Draft:
    """A listener's first transcript of a clip. Its segments must have words."""

    transcript: TranscriptDelta
    #: The utterances that the listener itself doubts, such as those that seem to be in another language.
    doubted: Sequence[Utterance] = ()


#: A listener. It is a generator, so that its stage can batch its steps. What it yields and is sent passes through.
Transcribe = Callable[[Clip], Generator[Any, Any, Draft]]


def transcribe_all_speech(
    clip: Clip, transcribe: Transcribe, retries: int = _RETRIES
) -> Generator[Any, Any, list[TranscriptDelta]]:
    """The clip's transcript, in one part or in one for each piece that it was cut into."""
    draft = yield from transcribe(clip)
    first = draft.transcript
    words = [word for segment in first.segments for word in segment.words]
    suspects = {*draft.doubted, *uncovered_utterances(clip, words)}
    if not suspects or not retries:
        return [first]
    clip = replace(clip, likely_language=first.language or clip.likely_language)
    parts = []
    for piece in _pieces_to_retry(clip, suspects):
        parts += yield from transcribe_all_speech(piece, transcribe, retries - 1)
    # The first transcript had more context. So it stands, unless the pieces found something that it lacks.
    has_more = _letters(join(parts).text) > _letters(first.text)
    has_another_language = any(part.language not in (None, first.language) for part in parts)
    return parts if has_more or has_another_language else [first]


def uncovered_utterances(clip: Clip, words: Sequence[Word]) -> list[Utterance]:
    """The utterances that hold a stretch of speech with no word on it."""
    times = (np.arange(len(clip.voice_scores)) + 0.5) * clip.frame_s
    is_covered = np.zeros(len(times), bool)
    for word in words:
        start = word.start - clip.start_s
        # An aligner stretches a word over any speech beside it that the recogniser skipped.
        length = min(word.end - word.start, _longest_seconds(word.text))
        is_covered |= (start - _MARGIN_S <= times) & (times <= start + length + _MARGIN_S)
    is_lost = (clip.voice_scores >= _SPEECH) & ~is_covered
    found = []
    for utterance in clip.utterances():
        is_inside = (utterance.start <= times) & (times < utterance.end)
        if any((end - first) * clip.frame_s >= _LEAST_LOSS_S for first, end in runs(is_lost & is_inside)):
            found.append(utterance)
    return found


def runs(flags: np.ndarray) -> list[list[int]]:
    """The first index and the end of each run of true values."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2).tolist()


def _pieces_to_retry(clip: Clip, suspects: set[Utterance]) -> list[Clip]:
    """The gentlest change that gives the listener a different problem. It is empty if there is none left."""
    pauses = list(pairwise(clip.utterances()))
    beside_suspects = [(before, after) for before, after in pauses if (before in suspects) != (after in suspects)]
    if pauses:
        return clip.cut([(before.end + after.start) / 2 for before, after in beside_suspects or pauses])
    if clip.prompt:
        # A recogniser skips speech that repeats its prompt.
        return [replace(clip, prompt="")]
    if clip.seconds >= _SHORTEST_TO_HALVE_S:
        first_half, *_ = split_at_pauses(torch.from_numpy(clip.samples), clip.sample_rate, 0.7 * clip.seconds)
        return clip.cut([len(first_half) / clip.sample_rate])
    if len(clip.surroundings.before) or len(clip.surroundings.after):
        return [replace(clip, surroundings=Surroundings())]
    return []


def _longest_seconds(word: str) -> float:
    """How long a slow speaker may take over a word. A digit or a sign can stand for several syllables."""
    letters = sum(len(character.encode()) for character in word if character.isalpha())
    figures = sum(character.isdigit() or character in "%$€£@&+=/" for character in word)
    return 0.5 + 0.08 * letters + 0.5 * figures


def _letters(text: str) -> int:
    return sum(map(str.isalnum, text))
