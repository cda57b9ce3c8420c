"""The first half of Piper, which turns each clause into latent frames."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch

from ray_omni.models.piper.halves import talker_half
from ray_omni.models.piper.voice_file import FRAME_SAMPLES, SILENT, VoiceFile, choices
from ray_omni.models.shared.espeak import load_espeak
from ray_omni.stages.clause_talker import ClauseModel, ClauseParams, ClauseSpeech, Position
from ray_omni.stages.noise import noise_by_position
from ray_omni.text.sentences import Ending
from ray_omni.text.spoken import SpokenForm


class _Synthesis(NamedTuple):
    """What the model makes of one utterance."""

    frames: torch.Tensor
    #: How many of the frames each phoneme id takes.
    durations: list[int]


class PiperTalker(ClauseModel):
    """A frame is its latents and two counts: the frames of its utterance before it, and those from it on."""

    def __init__(self, voices: Sequence[VoiceFile], sample_rate: int, threads: int) -> None:
        load_espeak()
        # The import is late because it needs the optional package that `load_espeak` has just found.
        from ray_omni.models.piper.phonemes import Phonemiser

        self.sample_rate = sample_rate
        self._choices = choices(voices)
        self._spoken_forms = {voice: SpokenForm(voice.language, voice.script) for voice in voices}
        self._phonemisers = {voice: Phonemiser(voice) for voice in voices}
        self._halves = {voice: talker_half(voice.file(".onnx"), threads) for voice in voices}

    def spoken_form(self, voice: str) -> SpokenForm:
        return self._spoken_forms[self._choices[voice].voice]

    def phonemes(self, voice: str, text: str) -> list[str]:
        return self._phonemisers[self._choices[voice].voice].phonemes(text)

    def speak(self, params: ClauseParams, phonemes: list[str], ending: Ending, start: Position) -> ClauseSpeech:
        phonemiser = self._phonemisers[self._choices[params.voice].voice]
        numbered = enumerate(phonemiser.utterances(phonemes), start.utterances)
        utterances = [self._synthesise(params, ids, number) for number, ids in numbered]
        frames = torch.cat([own.frames for own in utterances] or [torch.empty(0)])
        # This is the sample at which each phoneme id begins, and then the one at which the last ends.
        edges = [0, *accumulate(FRAME_SAMPLES * count for own in utterances for count in own.durations)]
        spans = [range(edges[ids.start], edges[ids.stop]) for ids in phonemiser.id_spans(phonemes)]
        return ClauseSpeech(frames, len(frames) * FRAME_SAMPLES, len(utterances), spans)

    def silence(self, voice: str, seconds: float, start: Position) -> ClauseSpeech:
        count = round(seconds * self.sample_rate / FRAME_SAMPLES)
        frames = torch.zeros(count, self._halves[self._choices[voice].voice].output_shape[1] + 2)
        frames[:, -2] = SILENT
        frames[:, -1] = torch.arange(count, 0, -1)
        return ClauseSpeech(frames, count * FRAME_SAMPLES)

    def _synthesise(self, params: ClauseParams, phoneme_ids: list[int], number: int) -> _Synthesis:
        voice, speaker = self._choices[params.voice]
        half = self._halves[voice]
        tuning = voice.config["inference"]
        scales = np.array([tuning["noise_scale"], tuning["length_scale"], tuning["noise_w"]], np.float32)

        seed = params.seed
        length = len(phoneme_ids)
        duration_noise = noise_by_position(seed, 0, length, 2, number, 0)
        latent_noise = noise_by_position(seed, 0, 4 * length, half.output_shape[1], number, 1)

        latents, durations = half(
            np.array([phoneme_ids]),
            np.array([length]),
            scales,
            duration_noise.T[None].numpy(),
            latent_noise.T[None].numpy(),
            speaker=speaker,
        )
        frames = torch.from_numpy(latents[0].T)
        before = torch.arange(len(frames))[:, None]
        return _Synthesis(torch.cat([frames, before, len(frames) - before], 1), durations.astype(int).ravel().tolist())
