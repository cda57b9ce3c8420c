"""A short cut: the talker decodes a request's first frame itself and sends the sound straight to the ingress.

The vocoder still decodes that frame. The ingress keeps whichever copy comes first, as with any resent chunk.
"""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

import torch

from ray_omni.pipeline.faults import public_error
from ray_omni.pipeline.protocol.messages import Chunk, Failed, Job, Outbox
from ray_omni.pipeline.protocol.stream import Stream
from ray_omni.pipeline.worker.stage import Stage, Task
from ray_omni.stages.streams import AUDIO, CODES
from ray_omni.stages.vocoder import Segment, Vocoder


@dataclass(eq=False)
class _FirstFrame:
    """All that delivery needs, so that it outlasts the request's stay in the talker."""

    job: Job
    frame: list[int]
    depends_on: dict[str, int]


class FirstAudio:
    def __init__(self, vocoder: Vocoder, stage: Stage) -> None:
        self._vocoder = vocoder
        self._stage = stage
        self._pending: list[_FirstFrame] = []
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="ray_omni-first-audio")

    def take(self, task: Task, frame: list[int]) -> None:
        if task.key in self._stage.tasks and self._stage.send_now:
            self._pending.append(_FirstFrame(task.job, frame, dict(task.depends_on)))

    def submit(self) -> Future[None] | None:
        """Decode the frames of this step, off the step loop."""
        batch = self._pending
        self._pending = []
        return self._thread.submit(self._serve, batch) if batch else None

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    @torch.inference_mode()
    def _serve(self, batch: Sequence[_FirstFrame]) -> None:
        assert self._stage.send_now
        unserved = {first.job.key: first.job for first in batch}
        try:
            outbox: Outbox = defaultdict(list)
            results = self._vocoder.decode([_first_segment(first) for first in batch])
            for first, (samples, _) in zip(batch, results, strict=True):
                if samples.sum().isfinite():
                    chunk = Chunk(first.job.key, AUDIO, 0, samples, depends_on=first.depends_on)
                    outbox[first.job.ingress].append(chunk)
            for address, chunks in outbox.items():
                self._stage.send_now(address, chunks)
                self._stage.counters["first_audio"] += len(chunks)
                for served in chunks:
                    del unserved[served.key]
        except Exception as error:
            for key, job in unserved.items():
                shown = public_error(error, self._stage.pool, job.request_id)
                # An ingress that cannot be reached must not keep the others from being told.
                with suppress(Exception):
                    self._stage.send_now(job.ingress, [Failed(key, self._stage.pool, shown.code, shown.message)])


def _first_segment(first: _FirstFrame) -> Segment:
    codes = Stream()
    codes.accept(Chunk(first.job.key, CODES, 0, [first.frame]))
    return Segment(first.job, codes, 0, 1, None)
