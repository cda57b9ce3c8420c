"""The first half of Piper, which turns each clause into latent frames."""

import re
import threading
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ray_omni.models.piper.clauses import next_cut, speakable
from ray_omni.models.piper.voice import FRAME_SAMPLES, Voice, load_onnxruntime
from ray_omni.pipeline.errors import ConfigError
from ray_omni.pipeline.protocol.graph import PoolId
from ray_omni.pipeline.worker.stage import Stage, Task, most_urgent
from ray_omni.stages.noise import noise_by_position
from ray_omni.stages.streams import AUDIO, CODES, SPEECH_TEXT

#: A stream with [frames, utterances] so far after each clause, by which a replay skips the speech that was heard.
CLAUSES = "clauses"
#: espeak-ng keeps its voice in a global.
_ESPEAK = threading.Lock()
#: Long numbers swell into many phonemes, and Piper's memory grows with the square of their count.
_MOST_PHONEMES = 500
_BLANKS = re.compile(r"[^\S\n]{2,}")


@dataclass
class PiperParams:
    voice: str
    seed: int
    max_frames: int | None


@dataclass
class _Reading:
    #: What has come and is not yet spoken, and where its first clause ends, once that is known.
    text: str = ""
    cut: int | None = None
    clauses: int = 0
    utterances: int = 0


_PiperTask = Task[PiperParams, _Reading]


class PiperTalker(Stage[PiperParams, _Reading]):
    """A frame is its latents, then how many frames of its utterance come before it and from it on."""

    params_type = PiperParams

    def __init__(self, pool: PoolId, voices: dict[str, Voice], sample_rate: int, threads: int) -> None:
        super().__init__(pool)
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
        self._frame_seconds = FRAME_SAMPLES / sample_rate

    def _open(self, task: _PiperTask) -> None:
        task.state = _Reading()
        self.emit(task, CLAUSES, task.job.replay(CLAUSES).items)

    def _ready(self, task: _PiperTask) -> bool:
        state, incoming = task.state, task.inputs[SPEECH_TEXT]
        while state.cut is None and incoming.start < incoming.length:
            # Blank runs are shortened, or a long one would be searched again for each token.
            state.text = _BLANKS.sub(" ", state.text + incoming.take(1)[0][1]).lstrip()
            state.cut = next_cut(state.text, state.clauses, final=False)
        if state.cut is None:
            state.cut = next_cut(state.text, state.clauses, final=incoming.complete)
        if state.cut is None and incoming.complete:
            state.cut = 0
        return state.cut is not None

    def _advance(self, tasks: list[_PiperTask]) -> list[_PiperTask]:
        # Padding a batch would change the durations, so a step is one clause, for the emptiest playback buffer.
        batch = most_urgent(tasks)[:1]
        self.guard(batch[0], self._speak_next)
        return batch

    def _speak_next(self, task: _PiperTask) -> None:
        state, limit = task.state, task.params.max_frames
        clause, state.text, state.cut = state.text[: state.cut], state.text[state.cut :], None
        finish = None if clause else "stop"
        if (text := speakable(clause)) and not self._skip_if_heard(task):
            utterances = [self._utter(task, ids) for ids in self._phonemes(text, task.params.voice)]
            frames = torch.cat(utterances or [torch.empty(0)])
            state.clauses += 1
            if limit and len(frames) > limit - task.sent[CODES]:
                frames, finish = frames[: limit - task.sent[CODES]], "length"
            elif state.clauses > task.sent[CLAUSES]:
                self.emit(task, CLAUSES, [[task.sent[CODES] + len(frames), state.utterances]])
            task.add_playback(len(frames) * self._frame_seconds)
            self.emit(task, CODES, frames)
        if finish:
            self.emit(task, CLAUSES, [], finish)
            self.emit(task, CODES, [], finish)
            self.finish(task)

    def _skip_if_heard(self, task: _PiperTask) -> bool:
        """After a crash, pass over a clause whose sound was all delivered, so that the pause does not grow with it."""
        state, journaled = task.state, task.job.replay(CLAUSES).items
        if state.clauses >= len(journaled):
            return False
        frames, utterances = journaled[state.clauses]
        if frames * FRAME_SAMPLES > task.job.delivered.get(AUDIO, 0):
            return False
        state.clauses, state.utterances = state.clauses + 1, utterances
        task.skip(CODES, frames)
        return True

    def _phonemes(self, text: str, voice: str) -> list[list[int]]:
        config = self._voices[voice].config
        with _ESPEAK:
            sentences = self._phonemiser.phonemize(config["espeak"]["voice"], text)
        table = config["phoneme_id_map"]
        known = [phoneme for sentence in sentences for phoneme in (" ", *sentence) if phoneme in table][1:]
        return [self._to_ids(known[at : at + _MOST_PHONEMES], table) for at in range(0, len(known), _MOST_PHONEMES)]

    def _utter(self, task: _PiperTask, ids: list[int]) -> torch.Tensor:
        half, tuning = self._halves[task.params.voice], self._voices[task.params.voice].config["inference"]
        seed, number = task.params.seed, task.state.utterances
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
