"""The first half of Piper, which turns each clause into latent frames."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ray_omni.models.piper.voice import FRAME_SAMPLES, Voice, choices, load_onnxruntime
from ray_omni.pipeline.errors import ConfigError
from ray_omni.pipeline.protocol.graph import PoolId
from ray_omni.pipeline.worker.stage import Stage, Task, most_urgent
from ray_omni.stages.noise import noise_by_position
from ray_omni.stages.streams import AUDIO, CODES, SPEECH_TEXT
from ray_omni.text.clauses import Clauses
from ray_omni.text.spoken import SpokenForm

#: A stream with [frames, utterances] so far after each clause, by which a replay skips the speech that was heard.
CLAUSES = "clauses"


@dataclass
class PiperParams:
    voice: str
    seed: int
    max_frames: int | None


@dataclass
class _Reading:
    #: What has come and is not yet spoken, and its first clause, once that is known.
    text: Clauses
    clause: str | None = None
    clauses: int = 0
    utterances: int = 0


_PiperTask = Task[PiperParams, _Reading]


class PiperTalker(Stage[PiperParams, _Reading]):
    """A frame is its latents, then how many frames of its utterance come before it and from it on."""

    params_type = PiperParams

    def __init__(self, pool: PoolId, voices: Sequence[Voice], sample_rate: int, threads: int) -> None:
        super().__init__(pool)
        load_onnxruntime()
        try:
            # Only the talker needs the library behind this.
            from ray_omni.models.piper.phonemes import Phonemiser
        except ImportError as error:
            raise ConfigError(
                'stages.talker: Piper needs its phonemiser, which is GPL-3.0. Install the "voice" extra of ray-omni.'
            ) from error
        self._choices = choices(voices)
        self._spoken_forms = {voice: SpokenForm(voice.language, voice.script) for voice in voices}
        self._phonemisers = {voice: Phonemiser(voice) for voice in voices}
        self._halves = {voice: voice.talker_half(threads) for voice in voices}
        self._frame_seconds = FRAME_SAMPLES / sample_rate

    def _open(self, task: _PiperTask) -> None:
        voice = self._choices[task.params.voice].voice
        task.state = _Reading(Clauses(self._spoken_forms[voice].is_english))
        self.emit(task, CLAUSES, task.job.replay(CLAUSES).items)

    def _ready(self, task: _PiperTask) -> bool:
        state, incoming = task.state, task.inputs[SPEECH_TEXT]
        while state.clause is None:
            if incoming.complete and incoming.start == incoming.length:
                state.text.end()
            state.clause = state.text.cut(state.clauses)
            if state.clause is not None or incoming.start == incoming.length:
                break
            state.text.add(incoming.take(1)[0][1])
        return state.clause is not None

    def _advance(self, tasks: list[_PiperTask]) -> list[_PiperTask]:
        # Padding a batch would change the durations, so a step is one clause, for the emptiest playback buffer.
        batch = most_urgent(tasks)[:1]
        self.guard(batch[0], self._speak_next)
        return batch

    def _speak_next(self, task: _PiperTask) -> None:
        state = task.state
        voice = self._choices[task.params.voice].voice
        limit = task.params.max_frames
        clause, state.clause = state.clause or "", None
        finish = None if clause else "stop"
        if (text := self._spoken_forms[voice].of(clause)) and not self._skip_if_heard(task):
            utterances = [self._utter(task, ids) for ids in self._phonemisers[voice].utterances(text)]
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

    def _utter(self, task: _PiperTask, ids: list[int]) -> torch.Tensor:
        voice, speaker = self._choices[task.params.voice]
        half = self._halves[voice]
        tuning = voice.config["inference"]
        seed, number = task.params.seed, task.state.utterances
        task.state.utterances += 1
        latents = half(
            np.array([ids]),
            np.array([len(ids)]),
            np.array([tuning["noise_scale"], tuning["length_scale"], tuning["noise_w"]], np.float32),
            noise_by_position(seed, 0, len(ids), 2, number, 0).T[None].numpy(),
            noise_by_position(seed, 0, 4 * len(ids), half.output_shape[1], number, 1).T[None].numpy(),
            speaker=speaker,
        )
        frames = torch.from_numpy(latents[0].T)
        before = torch.arange(len(frames))[:, None]
        return torch.cat([frames, before, len(frames) - before], 1)
