"""The listener stage: cuts clips into windows, and has Whisper hear those of all requests together."""

import hashlib
from collections import OrderedDict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec
import numpy as np
import torch

from ray_omni.models.checkpoint import Checkpoint
from ray_omni.models.replica import Replica
from ray_omni.models.whisper.network import Row
from ray_omni.models.whisper.recogniser import SAMPLE_RATE, Hints, Recogniser, Steps
from ray_omni.pipeline.faults import isolate
from ray_omni.pipeline.protocol.request import Audio
from ray_omni.pipeline.protocol.transcription import TranscriptDelta, join
from ray_omni.pipeline.worker.stage import Stage, Task
from ray_omni.stages.pauses import split_at_pauses

#: A stream with [the clip's number, a `TranscriptDelta`] for each window that has any sound.
TRANSCRIPTS = "transcripts"
#: Whisper hears 30 s at a time, and drops words near the end of a full window.
WINDOW_S = 25
#: The windows heard at once. One request gets at most half, so that a long recording holds up nobody.
ROWS = 8
#: A conversation sends its earlier clips again with every turn.
_REMEMBERED_WINDOWS = 1024


@dataclass(eq=False)
class ListenerParams:
    #: At `SAMPLE_RATE`.
    clips: list[torch.Tensor]
    hints: Hints


def transcript_delta(items: Sequence[Any]) -> TranscriptDelta:
    return join([msgspec.convert(delta, TranscriptDelta) for _, delta in items])


def clip_texts(items: Sequence[Any], clips: int) -> list[str]:
    return ["".join(delta["text"] for clip, delta in items if clip == number).strip() for number in range(clips)]


@dataclass(eq=False)
class _Excerpt:
    clip: int
    start_s: float
    samples: np.ndarray
    digest: bytes = b""
    result: TranscriptDelta | None = None


@dataclass
class _Listening:
    hints: Hints
    #: Those that are not yet begun, and those that are not yet sent.
    waiting: deque[_Excerpt]
    begun: deque[_Excerpt] = field(default_factory=deque)


_ListenerTask = Task[ListenerParams, _Listening]


@dataclass(eq=False)
class _Underway:
    """A window that is being heard."""

    task: _ListenerTask
    window: _Excerpt
    row: Row
    steps: Steps
    #: What it wants decoded, or None while it encodes.
    tokens: list[int] | None = None


class WhisperListener(Stage[ListenerParams, _Listening]):
    params_type = ListenerParams

    def __init__(self, checkpoint: Checkpoint, replica: Replica) -> None:
        super().__init__(replica.pool)
        self.recogniser = Recogniser(checkpoint, replica, ROWS)
        self._free = list(self.recogniser.network.rows)
        self._runs: list[_Underway] = []
        self._remembered: OrderedDict[bytes, TranscriptDelta] = OrderedDict()

    def stats(self) -> dict[str, Any]:
        return super().stats() | self.recogniser.network.graphs.stats()

    def _open(self, task: _ListenerTask) -> None:
        hints, windows = task.params.hints, []
        for number, clip in enumerate(task.params.clips):
            start = 0
            for samples in split_at_pauses(clip.clone(), SAMPLE_RATE, WINDOW_S):
                if len(samples) and not Audio(samples.numpy(), SAMPLE_RATE).is_wordless:
                    windows.append(_Excerpt(number, start / SAMPLE_RATE, samples.numpy()))
                start += len(samples)
        self.emit(task, TRANSCRIPTS, heard := task.job.replay(TRANSCRIPTS).items)
        language = self.recogniser.vocabulary.language(hints.language)
        task.state = _Listening(replace(hints, language=language), deque(windows[len(heard) :]))

    def _ready(self, task: _ListenerTask) -> bool:
        return True

    def _advance(self, tasks: list[_ListenerTask]) -> list[_ListenerTask]:
        for task in sorted(tasks, key=lambda task: task.due):  # The longest unserved first.
            self._begin_windows(task)
        batch = self._next_batch()
        if batch and batch[0].tokens is None:
            self._resume(batch[0], None)
        elif batch:
            isolate(batch, self._decode, lambda run, error: self.fail(run.task, error))
        for task in tasks:
            if task.key in self.tasks:
                self._send_results(task)
        return list(dict.fromkeys(run.task for run in batch))

    def _close(self, task: _ListenerTask) -> None:
        for run in [run for run in self._runs if run.task is task]:
            self._end(run)

    def _begin_windows(self, task: _ListenerTask) -> None:
        state = task.state
        while state.waiting:
            window = state.waiting[0]
            if not window.digest:
                key = hashlib.blake2b(repr((state.hints, window.start_s)).encode()).digest()
                window.digest = hashlib.blake2b(window.samples.data, key=key).digest()
            if window.digest in self._remembered:
                self._remembered.move_to_end(window.digest)
                window.result = self._remembered[window.digest]
            elif len(self._free) > ROWS // 2 * any(run.task is task for run in self._runs):
                steps = self.recogniser.hear(window.samples, window.start_s, state.hints, row := self._free.pop())
                self._runs.append(_Underway(task, window, row, steps))
                task.add_playback(0)
            else:
                return
            state.begun.append(state.waiting.popleft())

    def _next_batch(self) -> list[_Underway]:
        """One layer of the shortest window that is encoding, or else a token for all the others.

        Encoding first fills the batch. But a short window, such as a live turn, does not wait for one twice as long.
        """
        by_length = sorted(self._runs, key=lambda run: len(run.window.samples))
        encoding = [run for run in by_length if run.tokens is None]
        if encoding and len(encoding[0].window.samples) <= 2 * len(by_length[0].window.samples):
            return encoding[:1]
        return [run for run in by_length if run.tokens is not None]

    def _decode(self, runs: Sequence[_Underway]) -> None:
        results = self.recogniser.network.decode([run.row for run in runs], [run.tokens or [] for run in runs])
        for run, result in zip(runs, results, strict=True):
            self._resume(run, result)

    def _resume(self, run: _Underway, given: Any) -> None:
        if run not in self._runs:  # Another window of its request has failed.
            return
        try:
            run.tokens = run.steps.send(given)
        except StopIteration as stop:
            run.window.result = self._remembered[run.window.digest] = stop.value
            if len(self._remembered) > _REMEMBERED_WINDOWS:
                self._remembered.popitem(last=False)
            self.counters["windows"] += 1
            self._end(run)
        except Exception as error:
            self.fail(run.task, error)

    def _end(self, run: _Underway) -> None:
        self._runs.remove(run)
        self._free.append(run.row)

    def _send_results(self, task: _ListenerTask) -> None:
        state = task.state
        while state.begun and state.begun[0].result:
            window = state.begun.popleft()
            self.emit(task, TRANSCRIPTS, [[window.clip, msgspec.to_builtins(window.result)]])
        if not (state.begun or state.waiting):
            self.emit(task, TRANSCRIPTS, [], "stop")
            self.finish(task)
