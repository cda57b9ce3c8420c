"""The ticker writes a word for each 0.4 s of speech. The word is its own start time, in hundredths of a second."""

import numpy as np

from ray_omni.engines.footprint import Footprint
from ray_omni.parts.listener import Listener
from ray_omni.pipeline.protocol.transcription import TranscriptDelta, TranscriptSegment, Word
from ray_omni.pipeline.settings import Pool
from ray_omni.stages.coverage import Draft
from ray_omni.stages.recogniser import Recogniser

_WORD_S = 0.4


class TickerSettings(Pool):
    #: What each word starts with.
    prefix: str = "t"


class Ticker(Listener):
    settings_type = TickerSettings

    def build_recogniser(self, replica):
        return TickerRecogniser(replica.settings.prefix)

    def footprint(self, replica):
        return Footprint(0, 0, suits_cpu=True)

    def check_files(self):
        """It has no weights."""

    def download(self):
        """It has no weights."""


class TickerRecogniser(Recogniser):
    # With one row and short windows, a recording of a few sentences takes several steps.
    rows = 1
    window_s = 3

    def __init__(self, prefix):
        self._prefix = prefix

    def transcribe(self, clip, hints, row):
        words = []
        for utterance in clip.utterances():
            for start in (clip.start_s + np.arange(utterance.start, utterance.end, _WORD_S)).tolist():
                text = yield start
                words.append(Word(text, start, start + _WORD_S, []))
        segments = [TranscriptSegment(word.text, word.start, word.end, [word]) for word in words]
        return Draft(TranscriptDelta("".join(word.text for word in words), [], "en", segments))

    def decode(self, rows, inputs):
        return [f" {self._prefix}{round(100 * start)}" for start in inputs]
