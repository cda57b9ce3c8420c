"""The first half of Piper, which turns each clause into latent frames."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch

from ray_omni.common.errors import ConfigError
from ray_omni.loading.onnx import load_onnxruntime
from ray_omni.models.piper.halves import talker_half
from ray_omni.models.piper.voice_file import FRAME_SAMPLES, VoiceFile, choices
from ray_omni.pipeline.protocol.events import SpokenWord, WordsDelta
from ray_omni.pipeline.protocol.graph import PoolId
from ray_omni.pipeline.worker.stage import Stage, Task, most_urgent
from ray_omni.stages.noise import noise_by_position
from ray_omni.stages.streams import AUDIO, CODES, SPEECH_TEXT
from ray_omni.text.alignment import word_spans
from ray_omni.text.clauses import Clauses
from ray_omni.text.spoken import SpokenForm

#: A stream with an item for each clause: how many frames and utterances there are by its end, and its words as
#: [text, start_s, end_s] if those are wanted. After a crash, the talker skips the clauses that the caller has heard.
CLAUSES = "clauses"


def words_delta(clauses: Sequence[Any]) -> WordsDelta:
    return WordsDelta([SpokenWord(*word) for _, _, words in clauses for word in words])


@dataclass
class PiperParams:
    voice: str
    seed: int
    max_frames: int | None
    times_words: bool


@dataclass
class _PiperState:
    #: The text that has arrived and is not yet spoken.
    text: Clauses
    #: The next clause to speak, once it is complete. It is empty at the end of the text.
    next_clause: str | None = None
    #: How many clauses have been spoken.
    clauses: int = 0
    #: How many runs of the model those took. A very long clause takes several.
    utterances: int = 0


class _Synthesis(NamedTuple):
    """What the model makes of one utterance."""

    frames: torch.Tensor
    #: How many of the frames each phoneme id takes.
    durations: list[int]


_PiperTask = Task[PiperParams, _PiperState]


class PiperTalker(Stage[PiperParams, _PiperState]):
    """A frame is its latents and two counts: the frames of its utterance before it, and those from it on."""

    params_type = PiperParams

    def __init__(self, pool: PoolId, voices: Sequence[VoiceFile], sample_rate: int, threads: int) -> None:
        super().__init__(pool)
        load_onnxruntime()  # The phonemiser's package imports it too, and would leave its telemetry on.
        try:
            # The import is late because only the talker needs this optional package.
            from ray_omni.models.piper.phonemes import Phonemiser
        except ImportError as error:
            raise ConfigError(
                'stages.talker: Piper needs its phonemiser, which is GPL-3.0. Install the "voice" extra of ray-omni.'
            ) from error
        self._choices = choices(voices)
        self._spoken_forms = {voice: SpokenForm(voice.language, voice.script) for voice in voices}
        self._phonemisers = {voice: Phonemiser(voice) for voice in voices}
        self._halves = {voice: talker_half(voice.file(".onnx"), threads) for voice in voices}
        self._frame_seconds = FRAME_SAMPLES / sample_rate

    def _open(self, task: _PiperTask) -> None:
        voice = self._choices[task.params.voice].voice
        task.state = _PiperState(Clauses(self._spoken_forms[voice].is_english))
        self.emit(task, CLAUSES, task.job.replay(CLAUSES).items)

    def _ready(self, task: _PiperTask) -> bool:
        """Take text until a clause is complete. Taking no more than that keeps the text's source waiting for credit."""
        state = task.state
        incoming = task.inputs[SPEECH_TEXT]
        while state.next_clause is None:
            is_drained = incoming.start == incoming.length
            if is_drained and incoming.complete:
                state.text.end()
            state.next_clause = state.text.cut(state.clauses)
            if state.next_clause is not None or is_drained:
                break
            (item,) = incoming.take(1)
            state.text.add(item[1])
        return state.next_clause is not None

    def _advance(self, tasks: list[_PiperTask]) -> list[_PiperTask]:
        # Padding a batch would change the durations, so a step is one clause, for the emptiest playback buffer.
        task = most_urgent(tasks)[0]
        self.guard(task, self._speak_next_clause)
        return [task]

    def _speak_next_clause(self, task: _PiperTask) -> None:
        state = task.state
        clause = state.next_clause
        state.next_clause = None
        if not clause:
            self._end(task, "stop")
            return
        voice = self._choices[task.params.voice].voice
        text = self._spoken_forms[voice].of(clause)
        if not text or self._skip_if_heard(task):
            return

        utterances = [self._synthesise(task, ids) for ids in self._phonemisers[voice].utterances(text)]
        frames = torch.cat([own.frames for own in utterances] or [torch.empty(0)])
        state.clauses += 1

        limit = task.params.max_frames
        if limit and task.sent[CODES] + len(frames) > limit:
            self._send_frames(task, frames[: limit - task.sent[CODES]])
            self._end(task, "length")
            return
        # After a crash, the journal may have this clause's item already.
        if state.clauses > task.sent[CLAUSES]:
            words = self._time_words(task, clause, text, utterances) if task.params.times_words else []
            self.emit(task, CLAUSES, [[task.sent[CODES] + len(frames), state.utterances, words]])
        self._send_frames(task, frames)

    def _time_words(self, task: _PiperTask, clause: str, spoken: str, utterances: list[_Synthesis]) -> list[Any]:
        """Each written word of the clause that is about to be sent, with its times."""
        voice = self._choices[task.params.voice].voice
        phonemiser = self._phonemisers[voice]
        durations = [frames for own in utterances for frames in own.durations]
        # This is the time at which each phoneme id begins, and then the time at which the last ends.
        edges_s = [frames * self._frame_seconds for frames in accumulate(durations, initial=task.sent[CODES])]
        phonemes = phonemiser.phonemes(spoken)
        ids = phonemiser.id_spans(phonemes)
        words = clause.split()
        spans = word_spans([phonemiser.phonemes(self._spoken_forms[voice].of(word)) for word in words], phonemes)
        timed = [(word, span) for word, span in zip(words, spans, strict=True) if span]
        return [[word, edges_s[ids[span[0]].start], edges_s[ids[span[-1]].stop]] for word, span in timed]

    def _send_frames(self, task: _PiperTask, frames: torch.Tensor) -> None:
        task.add_playback(len(frames) * self._frame_seconds)
        self.emit(task, CODES, frames)

    def _end(self, task: _PiperTask, reason: str) -> None:
        self.emit(task, CLAUSES, [], reason)
        self.emit(task, CODES, [], reason)
        self.finish(task)

    def _skip_if_heard(self, task: _PiperTask) -> bool:
        """After a crash, pass over a clause whose sound was all delivered, so that the pause does not grow with it."""
        state = task.state
        journaled = task.job.replay(CLAUSES).items
        if state.clauses >= len(journaled):
            return False
        frames, utterances, _ = journaled[state.clauses]
        if frames * FRAME_SAMPLES > task.job.delivered.get(AUDIO, 0):
            return False
        state.clauses += 1
        state.utterances = utterances
        task.skip(CODES, frames)
        return True

    def _synthesise(self, task: _PiperTask, phoneme_ids: list[int]) -> _Synthesis:
        voice, speaker = self._choices[task.params.voice]
        half = self._halves[voice]
        tuning = voice.config["inference"]
        scales = np.array([tuning["noise_scale"], tuning["length_scale"], tuning["noise_w"]], np.float32)

        seed = task.params.seed
        number = task.state.utterances
        task.state.utterances += 1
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
