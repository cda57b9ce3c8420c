"""The listener stage. It cuts clips into windows, and has a recogniser transcribe those of all requests together."""

import hashlib
from collections import deque
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import msgspec
import numpy as np
import torch
from cachetools import LRUCache

from ray_omni.media import silero
from ray_omni.media.items import Audio
from ray_omni.pipeline.faults import isolate
from ray_omni.pipeline.protocol.graph import PoolId
from ray_omni.pipeline.protocol.transcription import TranscriptDelta, join
from ray_omni.pipeline.worker.stage import Stage, Task
from ray_omni.stages.coverage import Clip, Surroundings, transcribe_all_speech
from ray_omni.stages.pauses import split_at_pauses
from ray_omni.stages.recogniser import SAMPLE_RATE, EncoderStep, Hints, Recogniser

#: A stream with an item for each window that has any sound: the number of its clip, and its `TranscriptDelta`.
TRANSCRIPTS = "transcripts"
#: A conversation sends its earlier clips again with every turn, so this many transcripts are cached.
_CACHED_WINDOWS = 1024
#: A quieter window is amplified to this peak.
_LEAST_PEAK = 0.1


@dataclass(eq=False)
class ListenerParams:
    #: Each clip's samples, at `SAMPLE_RATE`.
    clips: list[torch.Tensor]
    hints: Hints


def transcript_delta(items: Sequence[Any]) -> TranscriptDelta:
    return join([msgspec.convert(delta, TranscriptDelta) for _, delta in items])


def clip_texts(items: Sequence[Any], clips: int) -> list[str]:
    """The whole text of each clip, from the items of `TRANSCRIPTS`."""
    texts = [""] * clips
    for clip, delta in items:
        texts[clip] += delta["text"]
    return [text.strip() for text in texts]


@dataclass(eq=False)
class _ClipWindow:
    """A piece of a clip that the recogniser takes at once."""

    clip: int
    start_s: float
    samples: np.ndarray
    surroundings: Surroundings
    #: Its key in the cache of transcripts. It is computed when the window's turn comes.
    digest: bytes = b""
    transcript: TranscriptDelta | None = None


@dataclass
class _ListenerState:
    hints: Hints
    #: The windows that have not been started.
    waiting: deque[_ClipWindow]
    #: The windows that have been started, and whose transcripts are not yet sent.
    started: deque[_ClipWindow] = field(default_factory=deque)


_ListenerTask = Task[ListenerParams, _ListenerState]


@dataclass(eq=False)
class _RunningWindow:
    task: _ListenerTask
    window: _ClipWindow
    row: int
    steps: Generator[Any, Any, TranscriptDelta]
    #: What `steps` last yielded. See `Recogniser.transcribe`.
    request: Any = None

    @property
    def length(self) -> int:
        return len(self.window.samples)

    @property
    def layer(self) -> int | None:
        """The layer of the encoder at which the window waits, if it does."""
        return self.request.layer if isinstance(self.request, EncoderStep) else None

    @property
    def is_encoding(self) -> bool:
        return self.request is None or self.layer is not None


class ListenerStage(Stage[ListenerParams, _ListenerState]):
    params_type = ListenerParams

    def __init__(self, pool: PoolId, recogniser: Recogniser) -> None:
        super().__init__(pool)
        self.recogniser = recogniser
        self._free_rows = list(range(recogniser.rows))
        self._running: list[_RunningWindow] = []
        self._cache: LRUCache[bytes, TranscriptDelta] = LRUCache(_CACHED_WINDOWS)
        # This loads the voice detector, so that the first request does not wait for it.
        silero.score_clip(np.zeros(SAMPLE_RATE, np.float32))

    def stats(self) -> dict[str, Any]:
        return super().stats() | self.recogniser.stats()

    def _open(self, task: _ListenerTask) -> None:
        windows = self._cut_into_windows(task.params.clips)
        # After a crash, the windows that were already transcribed are sent again from the journal.
        journaled = task.job.replay(TRANSCRIPTS).items
        self.emit(task, TRANSCRIPTS, journaled)
        hints = self.recogniser.checked(task.params.hints)
        task.state = _ListenerState(hints, deque(windows[len(journaled) :]))

    def _ready(self, task: _ListenerTask) -> bool:
        return True

    def _advance(self, tasks: list[_ListenerTask]) -> list[_ListenerTask]:
        # The request that has gone longest without a row gets the first free one.
        for task in sorted(tasks, key=lambda task: task.due):
            self._start_windows(task)

        batch = self._next_batch(tasks)
        if batch and batch[0].request is None:
            self._resume(batch[0], None)
        else:
            isolate(batch, self._step, lambda running, error: self.fail(running.task, error))

        for task in tasks:
            if task.key in self.tasks:
                self._send_transcripts(task)
        return list(dict.fromkeys(running.task for running in batch))

    def _close(self, task: _ListenerTask) -> None:
        for running in list(self._running):
            if running.task is task:
                self._release(running)

    def _cut_into_windows(self, clips: Sequence[torch.Tensor]) -> list[_ClipWindow]:
        """Windows with no sound are left out, since recognisers make up words for them."""
        windows = []
        nothing_around = Surroundings(reach=round(self.recogniser.surroundings_s * SAMPLE_RATE))
        for number, shared in enumerate(clips):
            clip = shared.clone()  # A tensor from the object store gives no NumPy array.
            start = 0
            for samples in split_at_pauses(clip, SAMPLE_RATE, self.recogniser.window_s):
                if len(samples) and not Audio(samples.numpy(), SAMPLE_RATE).is_wordless:
                    surroundings = nothing_around.of_piece(clip.numpy(), start, start + len(samples))
                    windows.append(_ClipWindow(number, start / SAMPLE_RATE, samples.numpy(), surroundings))
                start += len(samples)
        return windows

    def _start_windows(self, task: _ListenerTask) -> None:
        """Start the request's next windows, for as long as each is in the cache or gets a row."""
        state = task.state
        while state.waiting:
            window = state.waiting[0]
            window.digest = window.digest or _digest(window, state.hints)
            if window.digest in self._cache:
                window.transcript = self._cache[window.digest]
            elif self._has_row_for(task):
                row = self._free_rows.pop()
                steps = self._transcribe(window, state.hints, row)
                self._running.append(_RunningWindow(task, window, row, steps))
                task.add_playback(0)  # This sets `task.due` to now.
            else:
                return
            state.started.append(state.waiting.popleft())

    def _has_row_for(self, task: _ListenerTask) -> bool:
        """A request that has a row, or is a bulk one, leaves half of the rows free. So recordings hold up no turn."""
        has_a_row = any(running.task is task for running in self._running)
        reserved = self.recogniser.rows // 2 if has_a_row or task.is_bulk else 0
        return len(self._free_rows) > reserved

    def _transcribe(self, window: _ClipWindow, hints: Hints, row: int) -> Generator[Any, Any, TranscriptDelta]:
        peak = max(np.abs(window.samples).max(), 1e-6)
        gain = np.float32(max(1, _LEAST_PEAK / peak))
        samples = window.samples * gain
        before, after, reach = window.surroundings
        scores = silero.score_clip(samples)
        clip = Clip(samples, SAMPLE_RATE, window.start_s, scores, silero.FRAME_S, hints.prompt, hints.likely_language)
        clip = replace(clip, surroundings=Surroundings(before * gain, after * gain, reach))
        parts = yield from transcribe_all_speech(clip, partial(self.recogniser.transcribe, hints=hints, row=row))
        transcript = join(parts)
        return transcript if hints.timed else replace(transcript, segments=[])

    def _next_batch(self, tasks: list[_ListenerTask]) -> list[_RunningWindow]:
        """Either the shortest windows that are being encoded, or all the windows that are being decoded.

        Encoding goes first, since that fills the batch for decoding. But a short window, such as a live turn, does not
        wait for the encoding of one that is over twice as long.
        """
        # If these requests have no row, the others must go on until they free one.
        windows = [running for running in self._running if running.task in tasks] or self._running
        by_length = sorted(windows, key=lambda running: running.length)
        encoding = [running for running in by_length if running.is_encoding]
        if encoding and encoding[0].length <= 2 * by_length[0].length:
            return self._encoder_batch(encoding)
        return [running for running in by_length if not running.is_encoding]

    def _encoder_batch(self, by_length: list[_RunningWindow]) -> list[_RunningWindow]:
        """The shortest window, and as many others as fit of those that wait at the same layer."""
        shortest, *others = by_length
        if shortest.layer is None:
            return [shortest]
        batch = [shortest]
        room = self.recogniser.encoder_batch_s * SAMPLE_RATE - shortest.length
        for running in others:
            if running.length > room:
                break
            if running.request is None and shortest.layer == 0:
                return [running]  # It takes its first step now, so that it can join the batch.
            if running.layer == shortest.layer:
                batch.append(running)
                room -= running.length
        return batch

    def _step(self, batch: Sequence[_RunningWindow]) -> None:
        requests = [running.request for running in batch]
        layer = batch[0].layer
        if layer is None:
            results = self.recogniser.decode([running.row for running in batch], requests)
        else:
            results = self.recogniser.encode(layer, [request.states for request in requests])
        for running, result in zip(batch, results, strict=True):
            self._resume(running, result)

    def _resume(self, running: _RunningWindow, result: Any) -> None:
        """Run the window's generator up to its next step, or to its end."""
        if running not in self._running:
            return  # Another window of its request has failed.
        try:
            running.request = running.steps.send(result)
        except StopIteration as stop:
            running.window.transcript = stop.value
            self._cache[running.window.digest] = stop.value
            self.counters["windows"] += 1
            self._release(running)
        except Exception as error:
            self.fail(running.task, error)

    def _release(self, running: _RunningWindow) -> None:
        self._running.remove(running)
        self._free_rows.append(running.row)

    def _send_transcripts(self, task: _ListenerTask) -> None:
        """Windows can finish in any order, but their transcripts go in the order of the sound."""
        state = task.state
        while state.started and state.started[0].transcript:
            window = state.started.popleft()
            self.emit(task, TRANSCRIPTS, [[window.clip, msgspec.to_builtins(window.transcript)]])
        if not state.started and not state.waiting:
            self.emit(task, TRANSCRIPTS, [], "stop")
            self.finish(task)


def _digest(window: _ClipWindow, hints: Hints) -> bytes:
    """A digest of all that a window's transcript depends on."""
    key = hashlib.blake2b(repr((hints, window.start_s, len(window.samples))).encode()).digest()
    digest = hashlib.blake2b(key=key)
    for samples in (window.surroundings.before, window.samples, window.surroundings.after):
        digest.update(samples.data)
    return digest.digest()
