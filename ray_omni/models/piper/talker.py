"""The cascade's talker: the first half of Piper, which turns each clause into latent frames."""

import threading
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ray_omni.models.piper.clauses import next_cut, speakable
from ray_omni.models.piper.voice import Voice, load_onnxruntime
from ray_omni.pipeline.errors import ConfigError
from ray_omni.pipeline.protocol.messages import CODES, SPEECH_TEXT
from ray_omni.pipeline.worker.stage import Stage, Task, most_urgent
from ray_omni.stages.noise import noise_by_position

#: espeak-ng keeps its voice in a global.
_ESPEAK = threading.Lock()
#: Long numbers swell into many phonemes, and Piper's memory grows with the square of their count.
_MOST_PHONEMES = 500


@dataclass
class _Reading:
    text: str = ""
    words_read: int = 0
    pieces: int = 0
    utterances: int = 0
    cut: int | None = None


class PiperTalker(Stage[_Reading]):
    """A frame is its latents, then how many frames of its utterance come before it and from it on."""

    paced_input = SPEECH_TEXT

    def __init__(self, voices: dict[str, Voice], frame_seconds: float, threads: int) -> None:
        super().__init__("talker")
        load_onnxruntime()
        try:
            from piper.phoneme_ids import phonemes_to_ids
            from piper.phonemize_espeak import EspeakPhonemizer
        except ImportError as error:
            raise ConfigError(
                'stages.talker: Piper needs its phonemiser, which is GPL-3.0. Install the "voice" extra of ray-omni.'
            ) from error
        self._phonemiser: Any = EspeakPhonemizer()
        self._to_ids = phonemes_to_ids
        self._voices = voices
        self._halves = {name: voice.talker_half(threads) for name, voice in voices.items()}
        self._frame_seconds = frame_seconds

    def _open(self, task: Task[_Reading]) -> None:
        task.state = _Reading()

    def _used(self, task: Task[_Reading]) -> int:
        return task.state.words_read

    def _ready(self, task: Task[_Reading]) -> bool:
        state, words = task.state, task.inputs[SPEECH_TEXT]
        while state.cut is None and state.words_read < words.length:
            state.text += words.read(state.words_read, state.words_read + 1)[0][1]
            state.words_read += 1
            state.cut = next_cut(state.text, state.pieces, final=False)
        if state.cut is None and words.complete:
            state.cut = next_cut(state.text, state.pieces, final=True) or 0
        return state.cut is not None

    def _advance(self, tasks: list[Task[_Reading]]) -> None:
        # Padding a batch would change the durations, so a step is one clause, for the most urgent listener.
        self.guard(most_urgent(tasks)[0], self._speak_next)

    def _speak_next(self, task: Task[_Reading]) -> None:
        state, limit = task.state, task.job.sampling.max_tokens
        piece, state.text, state.cut = state.text[: state.cut], state.text[state.cut :], None
        finish = None if piece else "stop"
        if text := speakable(piece):
            state.pieces += 1
            frames = torch.cat(
                [self._utter(task, ids) for ids in self._phonemes(text, task.job.voice)] or [torch.empty(0)]
            )
            if limit and len(frames) > limit - task.sent[CODES]:
                frames, finish = frames[: limit - task.sent[CODES]], "length"
            task.add_playback(len(frames) * self._frame_seconds)
            self.emit(task, CODES, frames)
        if finish:
            self.emit(task, CODES, [], finish)
            self.finish(task)

    def _phonemes(self, text: str, voice: str) -> list[list[int]]:
        config = self._voices[voice].config
        with _ESPEAK:
            sentences = self._phonemiser.phonemize(config["espeak"]["voice"], text)
        table = config["phoneme_id_map"]
        known = [phoneme for sentence in sentences for phoneme in (" ", *sentence) if phoneme in table][1:]
        return [self._to_ids(known[at : at + _MOST_PHONEMES], table) for at in range(0, len(known), _MOST_PHONEMES)]

    def _utter(self, task: Task[_Reading], ids: list[int]) -> torch.Tensor:
        half, tuning = self._halves[task.job.voice], self._voices[task.job.voice].config["inference"]
        seed, number = task.job.sampling.seed, task.state.utterances
        task.state.utterances += 1
        latents = half(
            np.array([ids]),
            np.array([len(ids)]),
            np.array([tuning["noise_scale"], tuning["length_scale"], tuning["noise_w"]], np.float32),
            noise_by_position(seed, 0, len(ids), 2, number, 0).T[None].numpy(),
            noise_by_position(seed, 0, 4 * len(ids), half.output_shape[1], number, 1).T[None].numpy(),
        )
        frames = torch.from_numpy(latents[0].T)
        before = torch.arange(len(frames))[:, None]
        return torch.cat([frames, before, len(frames) - before], 1)
