"""The vocoder stage: turns each request's frames into sound, in batches, the emptiest playback buffers first."""

import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from ray_omni.common.errors import NumericalError
from ray_omni.engines.torch.graphs import Graphs
from ray_omni.pipeline.faults import isolate
from ray_omni.pipeline.protocol.graph import PoolId
from ray_omni.pipeline.protocol.messages import Job
from ray_omni.pipeline.protocol.stream import Stream
from ray_omni.pipeline.worker.stage import URGENT_S, Stage, Task, most_urgent
from ray_omni.stages.streams import AUDIO, CODES

#: A vocoder promises only this share of its best speed, since a stream's first chunks are short and so cost more.
_BUSY_SHARE = 0.7


@dataclass
class VocoderParams:
    voice: str
    seed: int
    #: Frames that the speech continues, such as those of a cloned voice's clip. Their own sound is left out.
    lead_in: list[list[int]] = field(default_factory=list)


@dataclass(eq=False)
class Segment:
    """The frames that one call decodes for one request."""

    job: Job[VocoderParams]
    codes: Stream
    start: int
    end: int
    #: What the vocoder carried over from the frames before `start`.
    carried: Any
    #: See `VocoderParams`.
    lead_in: Sequence[list[int]] = ()

    def is_delivered(self, frame_samples: int) -> bool:
        """Whether the caller had all of its sound before a crash."""
        return self.job.delivered.get(AUDIO, 0) >= self.end * frame_samples


class Vocoder(Protocol):
    sample_rate: int
    frame_samples: int
    #: The most frames before a segment that `decode` reads. Older ones are freed.
    lookback: int
    #: The most frames in one batch, unless a single segment has more.
    batch_frames: int

    def next_segment(self, codes: Stream, start: int, hurry: bool) -> tuple[int, Hashable] | None:
        """The end of the next segment, and a shape that all of a batch share. None waits for more frames.

        `hurry` says that playback is about to run out, so that a short segment beats an efficient one.
        """

    def decode(self, segments: Sequence[Segment]) -> list[tuple[torch.Tensor, Any]]:
        """For each segment, its float32 samples on the host and what to carry over."""

    def first_sample(self, codes: Stream, frame: int) -> int:
        """Where in the speech the sound of this frame starts. It is asked only where a talker has resumed."""
        return frame * self.frame_samples

    def rehearse(self) -> int:
        """Decode a full batch of made-up frames, and return how many there were. It is called only on a GPU."""
        return 0


def streams_fed(vocoder: Vocoder, clock: Callable[[], float] = time.perf_counter) -> int:
    """How many streams it can feed in real time. The best of a few runs counts, since neighbours may be loading."""

    def speed() -> float:
        started = clock()
        sound_s = vocoder.rehearse() * vocoder.frame_samples / vocoder.sample_rate
        return sound_s / (clock() - started)

    return max(int(_BUSY_SHARE * max(speed() for _ in range(3))), 1)


@dataclass
class _Decoding:
    #: How many frames have been decoded.
    frames: int = 0
    #: What the vocoder carries over from them.
    carried: Any = None
    #: The end and the shape of the segment that is ready to be decoded, if one is.
    next: tuple[int, Hashable] | None = None


_VocoderTask = Task[VocoderParams, _Decoding]


class VocoderStage(Stage[VocoderParams, _Decoding]):
    params_type = VocoderParams

    def __init__(self, pool: PoolId, vocoder: Vocoder, graphs: Graphs | None = None) -> None:
        super().__init__(pool)
        self.vocoder = vocoder
        self._graphs = graphs
        # A CPU is shared with the other stages, so its speed at start says little.
        if graphs and graphs.kernels.device.type == "cuda":
            self.capacity = streams_fed(vocoder)

    def stats(self) -> dict[str, Any]:
        return super().stats() | (self._graphs.stats() if self._graphs else {})

    def _open(self, task: _VocoderTask) -> None:
        task.state = _Decoding()

    def _consumed(self, task: _VocoderTask, stream: str) -> int:
        return task.state.frames

    def _ready(self, task: _VocoderTask) -> bool:
        codes = task.inputs[CODES]
        state = task.state
        if state.frames < codes.origin:  # After a crash, the talker has left out frames that were heard.
            state.frames = codes.origin
            if codes.length > codes.origin:
                task.skip(AUDIO, self.vocoder.first_sample(codes, codes.origin))
            else:
                task.skip(AUDIO, task.job.delivered.get(AUDIO, 0))
        if state.frames == codes.length:
            state.next = None
            return codes.complete
        is_urgent = task.due < time.monotonic() + URGENT_S
        state.next = self.vocoder.next_segment(codes, state.frames, hurry=is_urgent)
        return state.next is not None

    def _advance(self, tasks: list[_VocoderTask]) -> list[_VocoderTask]:
        # A step is one batch, so that its sound leaves at once and newcomers get their turn.
        batch = self._next_batch(tasks)
        isolate(batch, self._decode, self.fail)
        for task in tasks:
            codes = task.inputs[CODES]
            if task.key in self.tasks and codes.complete and task.state.frames == codes.length:
                self.emit(task, AUDIO, [], codes.finish)
                self.finish(task)
        return batch

    def _next_batch(self, tasks: list[_VocoderTask]) -> list[_VocoderTask]:
        """The most urgent request that has a segment ready, and as many others of the same shape as fit."""
        shapes = {task: task.state.next[1] for task in most_urgent(tasks) if task.state.next}
        if not shapes:
            return []
        first = next(iter(shapes))
        segment = self._segment(first)
        size = max(1, self.vocoder.batch_frames // (segment.end - segment.start))
        return [task for task, shape in shapes.items() if shape == shapes[first]][:size]

    def _segment(self, task: _VocoderTask) -> Segment:
        state = task.state
        assert state.next
        return Segment(task.job, task.inputs[CODES], state.frames, state.next[0], state.carried, task.params.lead_in)

    def _decode(self, tasks: Sequence[_VocoderTask]) -> None:
        segments = [self._segment(task) for task in tasks]
        for task, segment, (samples, carried) in zip(tasks, segments, self.vocoder.decode(segments), strict=True):
            if not samples.sum().isfinite():
                self.fail(task, NumericalError("The vocoder's output is not a number."))
                continue
            task.state.frames = segment.end
            task.state.carried = carried
            segment.codes.discard(segment.end - self.vocoder.lookback)
            # After a failover, the caller has the first samples already.
            heard = min(max(task.job.delivered.get(AUDIO, 0) - task.sent[AUDIO], 0), len(samples))
            task.sent[AUDIO] += heard
            task.add_playback((len(samples) - heard) / self.vocoder.sample_rate)
            self.emit(task, AUDIO, samples[heard:])
