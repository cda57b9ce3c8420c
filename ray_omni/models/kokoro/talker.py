"""Kokoro's talker, which turns each clause into frames."""

import torch

from ray_omni.kernels import Kernels
from ray_omni.loading.checkpoint import Checkpoint
from ray_omni.models.kokoro.frames import (
    FRAME_SAMPLES,
    SAMPLE_RATE,
    Counts,
    DecoderInput,
    heard_frames,
    phoneme_samples,
)
from ray_omni.models.kokoro.phonemes import KokoroPhonemiser, in_utterances
from ray_omni.models.kokoro.prosody import ProsodyPredictor
from ray_omni.models.kokoro.styles import Styles
from ray_omni.models.kokoro.weights import MODEL_FILE, OnnxWeights
from ray_omni.stages.clause_talker import ClauseModel, ClauseParams, ClauseSpeech, Position
from ray_omni.text.scripts import Script
from ray_omni.text.sentences import Ending
from ray_omni.text.spoken import SpokenForm


class KokoroTalker(ClauseModel):
    sample_rate = SAMPLE_RATE

    def __init__(self, checkpoint: Checkpoint, styles: Styles, kernels: Kernels) -> None:
        locales = set(map(styles.locale, styles.files))
        self._device = kernels.device
        self._styles = styles
        self._spoken_forms = {locale: SpokenForm(locale, Script(locale)) for locale in locales}
        self.phonemiser = KokoroPhonemiser(checkpoint, locales)
        self.predictor = ProsodyPredictor(OnnxWeights(checkpoint.path(MODEL_FILE), kernels))
        self._tables = styles.load(2 * self.predictor.style_width)

    def spoken_form(self, voice: str) -> SpokenForm:
        return self._spoken_forms[self._styles.locale(voice)]

    def phonemes(self, voice: str, text: str) -> list[str]:
        return self.phonemiser.phonemes(text, self._styles.locale(voice))

    def speak(self, params: ClauseParams, phonemes: list[str], ending: Ending, start: Position) -> ClauseSpeech:
        utterances = in_utterances(phonemes)
        frames = []
        spans = []
        samples = 0
        for number, own in enumerate(utterances, 1):
            own_ending = ending if number == len(utterances) else Ending.NOTHING
            speech = self._speak_utterance(params.voice, own, own_ending, start.samples + samples)
            frames.append(speech.frames)
            spans += [range(samples + span.start, samples + span.stop) for span in speech.phoneme_samples]
            samples += speech.samples
        return ClauseSpeech(torch.cat(frames or [torch.empty(0)]), samples, len(utterances), spans)

    def silence(self, voice: str, seconds: float, start: Position) -> ClauseSpeech:
        count = round(seconds * SAMPLE_RATE / FRAME_SAMPLES)
        widths = (self.predictor.phoneme_width, self.predictor.style_width, 2, 2)
        blank = DecoderInput(*(torch.zeros(count, width) for width in widths))
        counts = Counts(count, 0, count, is_pause=True, heard_before=start.samples // FRAME_SAMPLES)
        return ClauseSpeech(blank.as_frames(counts), count * FRAME_SAMPLES)

    def _speak_utterance(self, voice: str, phonemes: list[str], ending: Ending, first_sample: int) -> ClauseSpeech:
        timbre, prosody_style = self._styles.style(self._tables, voice, len(phonemes)).to(self._device).chunk(2, 1)
        prosody = self.predictor(self.phonemiser.ids(phonemes), prosody_style)
        length = len(prosody.phonemes)
        heard = heard_frames(phonemes, prosody.durations, ending)
        counts = Counts(length, heard.start, heard.stop, is_pause=False, heard_before=first_sample // FRAME_SAMPLES)
        inputs = DecoderInput(prosody.phonemes, timbre.expand(length, -1), prosody.pitch, prosody.energy)
        spans = phoneme_samples(prosody.durations, heard)
        return ClauseSpeech(inputs.as_frames(counts), len(heard) * FRAME_SAMPLES, 1, spans)
