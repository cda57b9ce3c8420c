"""The talker stage of a voice that takes phonemes, and speaks one clause at a time with no memory of the others."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ray_omni.pipeline.protocol.events import SpokenWord, WordsDelta
from ray_omni.pipeline.protocol.graph import PoolId
from ray_omni.pipeline.worker.stage import Stage, Task, most_urgent
from ray_omni.stages.streams import AUDIO, CODES, SPEECH_TEXT
from ray_omni.text.alignment import word_spans
from ray_omni.text.clauses import Clause, Clauses
from ray_omni.text.sentences import Ending
from ray_omni.text.spoken import SpokenForm

#: A stream with an item for each clause: the `Position` at its end, and its words as [text, start_s, end_s] if those
#: are wanted. After a crash, the talker skips the clauses that the caller has heard.
CLAUSES = "clauses"
#: The silence that is added before a paragraph, a heading or an item, beyond that which ends any sentence.
BLOCK_PAUSE_S = 0.5


def words_delta(clauses: Sequence[Any]) -> WordsDelta:
    return WordsDelta([SpokenWord(*word) for _, words in clauses for word in words])


@dataclass
class ClauseParams:
    voice: str
    seed: int
    max_frames: int | None
    times_words: bool
    #: What is said in place of a block of code. With None, the code is read.
    code_notice: str | None


class Position(NamedTuple):
    """How far a reading has come."""

    frames: int = 0
    samples: int = 0
    #: How many runs of the model it has taken. A very long clause takes several.
    utterances: int = 0


class ClauseSpeech(NamedTuple):
    """What a model makes of a clause, or of a pause."""

    #: What the vocoder gets.
    frames: torch.Tensor
    #: How long their sound is.
    samples: int
    utterances: int = 0
    #: For each of the clause's phonemes, the samples of this sound in which it is said.
    phoneme_samples: Sequence[range] = ()


class ClauseModel(ABC):
    """`voice` is always the name that a request gave."""

    sample_rate: int

    @abstractmethod
    def spoken_form(self, voice: str) -> SpokenForm: ...

    @abstractmethod
    def phonemes(self, voice: str, text: str) -> list[str]:
        """The phonemes of a text in its spoken form, with its spaces and punctuation."""

    @abstractmethod
    def speak(self, params: ClauseParams, phonemes: list[str], ending: Ending, start: Position) -> ClauseSpeech:
        """The result must follow from the arguments alone, since a clause is spoken again after a crash."""

    @abstractmethod
    def silence(self, voice: str, seconds: float, start: Position) -> ClauseSpeech: ...


@dataclass
class _ClauseState:
    #: The text that has arrived and is not yet spoken.
    text: Clauses
    #: The next clause to speak, once it is complete.
    next_clause: Clause | None = None
    #: How many clauses have been spoken, and where the last of them ended.
    clauses: int = 0
    position: Position = field(default_factory=Position)
    #: Whether a block has begun since the last clause that had something to say.
    is_pause_due: bool = False


_ClauseTask = Task[ClauseParams, _ClauseState]


class ClauseTalker(Stage[ClauseParams, _ClauseState]):
    params_type = ClauseParams

    def __init__(self, pool: PoolId, model: ClauseModel) -> None:
        super().__init__(pool)
        self.model = model

    def _open(self, task: _ClauseTask) -> None:
        is_english = self.model.spoken_form(task.params.voice).is_english
        task.state = _ClauseState(Clauses(is_english, task.params.code_notice))
        self.emit(task, CLAUSES, task.job.replay(CLAUSES).items)

    def _ready(self, task: _ClauseTask) -> bool:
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

    def _advance(self, tasks: list[_ClauseTask]) -> list[_ClauseTask]:
        # Padding a batch would change the durations, so a step is one clause, for the emptiest playback buffer.
        task = most_urgent(tasks)[0]
        self.guard(task, self._take_next_clause)
        return [task]

    def _take_next_clause(self, task: _ClauseTask) -> None:
        state = task.state
        clause = state.next_clause
        state.next_clause = None
        if not (clause and clause.text):
            self._end(task, "stop")
            return
        state.is_pause_due = state.is_pause_due or clause.starts_block
        spoken = self.model.spoken_form(task.params.voice).of(clause.text)
        if not spoken:
            return
        if not self._skip_if_heard(task):
            self._speak(task, clause, spoken)
        state.clauses += 1
        state.is_pause_due = False

    def _speak(self, task: _ClauseTask, clause: Clause, spoken: str) -> None:
        params = task.params
        state = task.state
        before = state.position
        frames = []
        if state.is_pause_due and state.clauses:
            frames.append(self._move_past(state, self.model.silence(params.voice, BLOCK_PAUSE_S, before)))
        start = state.position
        phonemes = self.model.phonemes(params.voice, spoken)
        speech = self.model.speak(params, phonemes, clause.ending, start)
        frames.append(self._move_past(state, speech))

        if params.max_frames and state.position.frames > params.max_frames:
            self.emit(task, CODES, torch.cat(frames)[: params.max_frames - before.frames])
            self._end(task, "length")
            return
        # After a crash, the journal may have this clause's item already.
        if state.clauses >= task.sent[CLAUSES]:
            words = self._time_words(params.voice, clause, phonemes, speech, start) if params.times_words else []
            self.emit(task, CLAUSES, [[list(state.position), words]])
        task.add_playback((state.position.samples - before.samples) / self.model.sample_rate)
        self.emit(task, CODES, torch.cat(frames))

    def _move_past(self, state: _ClauseState, speech: ClauseSpeech) -> torch.Tensor:
        """Add some speech to the reading's position, and return its frames."""
        frames, samples, utterances = state.position
        state.position = Position(frames + len(speech.frames), samples + speech.samples, utterances + speech.utterances)
        return speech.frames

    def _time_words(
        self, voice: str, clause: Clause, phonemes: list[str], speech: ClauseSpeech, start: Position
    ) -> list[Any]:
        """Each written word of the clause, with its times. A word that is not said, such as a dash, is left out."""
        model = self.model
        words = clause.text.split()
        alone = [model.phonemes(voice, model.spoken_form(voice).of(word)) for word in words]
        timed = []
        for word, span in zip(words, word_spans(alone, phonemes), strict=True):
            if span:
                edges = (speech.phoneme_samples[span[0]].start, speech.phoneme_samples[span[-1]].stop)
                timed.append([word, *((start.samples + edge) / model.sample_rate for edge in edges)])
        return timed

    def _end(self, task: _ClauseTask, reason: str) -> None:
        self.emit(task, CLAUSES, [], reason)
        self.emit(task, CODES, [], reason)
        self.finish(task)

    def _skip_if_heard(self, task: _ClauseTask) -> bool:
        """After a crash, pass over a clause whose sound was all delivered, so that the pause does not grow with it."""
        state = task.state
        journaled = task.job.replay(CLAUSES).items
        if state.clauses >= len(journaled):
            return False
        end = Position(*journaled[state.clauses][0])
        if end.samples > task.job.delivered.get(AUDIO, 0):
            return False
        state.position = end
        task.skip(CODES, end.frames)
        return True
