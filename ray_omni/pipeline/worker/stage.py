"""A stage: a plain object that holds requests and advances all that can move in one step."""

import time
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch

from ray_omni.pipeline.faults import public_error
from ray_omni.pipeline.protocol.graph import PoolId
from ray_omni.pipeline.protocol.messages import (
    Chunk,
    Credit,
    Failed,
    Finished,
    Idle,
    Job,
    MakeWay,
    Outbox,
    Pause,
    Progress,
    StageMessage,
)
from ray_omni.pipeline.protocol.stream import Stream
from ray_omni.pipeline.worker.bulk_gate import BulkGate

P = TypeVar("P")
S = TypeVar("S")

#: A request is urgent when it has less than this many seconds of speech left to play.
URGENT_S = 0.5
#: While any request is urgent, one that has this many seconds more than that must wait.
COMFORTABLE_S = 4.0
#: Long work with no output yet, such as a prefill or a transcription, tells the ingress this often that it is moving.
HEARTBEAT_S = 1.0
#: A request is idle once it has been unable to move for this long, with none of its speech left to play.
IDLE_S = 2.0


class Task(Generic[P, S]):
    """A request inside a stage. The types of `params` and `state` are the stage's own."""

    state: S

    def __init__(self, job: Job[P]) -> None:
        self.job = job
        self.key = job.key
        self.inputs = {name: Stream() for name in job.inputs}
        #: The offset of each output stream's next item.
        self.sent: Counter[str] = Counter()
        #: The offset at which each output stream began. See `skip`.
        self.origins: Counter[str] = Counter()
        #: The credit: the offset that each output stream may reach.
        self.limits = dict(job.limits)
        #: What the next chunk will have been made from. See `Chunk.depends_on`.
        self.depends_on: dict[str, int] = {}
        #: The last progress that was sent to the ingress.
        self.reported = Progress(job.key, "", dict.fromkeys(job.report_every, 0), not job.inputs)
        self.reported_at = time.monotonic()
        self.timings: dict[str, float] = defaultdict(float, start=time.time())
        #: When playback will reach the end of what this stage has made, on the monotonic clock.
        self.due = time.monotonic()
        #: When a `Pause` ends, on the same clock.
        self.paused_until = 0.0
        #: When it last had the input and the credit to move, on the same clock.
        self.last_ready = time.monotonic()
        #: How many items of each output its readers have been sent. An end counts as one more.
        self.emitted: dict[str, int] = {}
        #: The last `Idle` that was sent to the ingress.
        self.reported_idle: Idle | None = None

    @property
    def params(self) -> P:
        return self.job.params

    @property
    def has_all_input(self) -> bool:
        return all(stream.complete for stream in self.inputs.values())

    @property
    def has_credit(self) -> bool:
        """A stream may always send its first item, by which its readers learn of any `skip`."""
        if time.monotonic() < self.paused_until:
            return False
        return all(self.sent[name] < max(limit, self.origins[name] + 1) for name, limit in self.limits.items())

    @property
    def is_bulk(self) -> bool:
        return self.job.priority == "bulk"

    def add_playback(self, seconds: float) -> None:
        self.due = max(self.due, time.monotonic()) + seconds

    def skip(self, stream: str, count: int) -> None:
        """Leave out the first items of an output, whose results were delivered. Call it before any `emit`."""
        self.origins[stream] = count
        self.sent[stream] = count


def most_urgent(tasks: Sequence[Task[P, S]]) -> list[Task[P, S]]:
    """The emptiest playback buffers first, and without the full ones if any is about to run dry."""
    ordered = sorted(tasks, key=lambda task: task.due)
    now = time.monotonic()
    if ordered and ordered[0].due < now + URGENT_S:
        return [task for task in ordered if task.due < now + URGENT_S + COMFORTABLE_S]
    return ordered


class Stage(ABC, Generic[P, S]):
    """Does the bookkeeping of streams, credit and failure. A subclass supplies the hooks at the end."""

    #: The dataclass that a family gives for this stage in a `Work`.
    params_type: type[P]
    #: The most positions that one request can take here, if there is a limit.
    context: int | None = None
    #: The most requests that it can keep up with, if it knows. Others wait for their lease.
    capacity: int | None = None
    #: Whether it computes on the CPU, where its work slows the other stages. The family sets this.
    shares_cores = True

    def __init__(self, pool: PoolId) -> None:
        self.pool_id = pool
        self.pool = str(pool)
        self.tasks: dict[str, Task[P, S]] = {}
        #: How many requests could move at the last step.
        self.runnable = 0
        #: Whether any of them was allowed to.
        self.has_moved = False
        #: Its type is `Any` because it also counts seconds, and a `Counter` is typed for whole numbers.
        self.counters: Any = Counter()
        #: The worker sets this. It sends at once, from any thread, for output that cannot wait for the step's end.
        self.send_now: Callable[[str, list[StageMessage]], object] | None = None
        #: The worker sets this. It asks for a step soon, from any thread, when work that a request waited for is done.
        self.wake: Callable[[], None] = lambda: None
        self._outbox: Outbox = defaultdict(list)
        self._bulk_gate = BulkGate()

    def add(self, job: Job, convert: Callable[[Any], P] = lambda params: params) -> None:
        """`convert` gives the job's params their type back, if they have come through a connector."""

        def begin(task: Task[P, S]) -> None:
            job.params = convert(job.params)
            self._open(task)

        self.tasks[job.key] = Task(job)
        self.guard(self.tasks[job.key], begin)

    def feed(self, chunk: Chunk) -> None:
        if task := self.tasks.get(chunk.key):
            for stream, count in chunk.depends_on.items():
                task.depends_on[stream] = max(task.depends_on.get(stream, 0), count)
            self.guard(task, lambda task: task.inputs[chunk.stream].accept(chunk))

    def add_credit(self, credit: Credit) -> None:
        if task := self.tasks.get(credit.key):
            for stream, limit in credit.limits.items():
                task.limits[stream] = max(task.limits[stream], limit)

    def pause(self, pause: Pause) -> None:
        if task := self.tasks.get(pause.key):
            task.paused_until = time.monotonic() + pause.seconds

    def make_way(self, message: MakeWay) -> None:
        if self.shares_cores:
            self._bulk_gate.make_way(message.seconds)

    def abort(self, key: str) -> None:
        """Drop a request and free what it holds. Every request leaves this way, finished or not."""
        if task := self.tasks.pop(key, None):
            self._close(task)

    def step(self) -> Outbox:
        """Advance the requests that have input and credit, and return the messages that are to be sent."""
        ready = [task for task in list(self.tasks.values()) if task.has_credit and self.guard(task, self._ready)]
        self.runnable = len(ready)
        allowed = self._allowed(ready)
        self.has_moved = bool(allowed)
        batch: Sequence[Task[P, S]] = ()
        if allowed:
            started = time.perf_counter()
            batch = self._advance(allowed)
            seconds = time.perf_counter() - started
            self.counters.update(steps=int(bool(batch)), stepped_requests=len(batch), busy_s=seconds)
            for task in batch:
                task.timings["busy_s"] += seconds

        now = time.monotonic()
        for task in ready:
            task.last_ready = now
        starved = {key for key, task in self.tasks.items() if task.has_credit} - {task.key for task in ready}
        moved = {task.key for task in batch}
        if batch:
            # A bulk request that waits behind others has not stalled.
            moved |= {task.key for task in ready if task.is_bulk}
        for task in self.tasks.values():
            self._report(task, task.key in starved, task.key in moved)
            if now - max(task.last_ready, task.due, task.paused_until) >= IDLE_S:
                self._report_idle(task)
        outbox = self._outbox
        self._outbox = defaultdict(list)
        return outbox

    def stats(self) -> dict[str, Any]:
        return {"in_flight": len(self.tasks), "runnable": self.runnable, "kv_blocks_used": 0, **self.counters}

    def close(self) -> None:
        for key in list(self.tasks):
            self.abort(key)

    # For subclasses.

    def emit(self, task: Task[P, S], stream: str, items: Any, finish: str | None = None) -> None:
        """Send the stream's next items. Emit a journaled stream before whatever is made from it."""
        addresses = task.job.routes.get(stream)
        if not addresses or not (len(items) or finish):
            return
        offset = task.sent[stream]
        end = offset + len(items)
        task.sent[stream] = end
        task.emitted[stream] = end + 1 if finish else end
        if task.job.ingress in addresses:
            task.depends_on[stream] = task.emitted[stream]
        total = end if finish else None
        chunk = Chunk(task.key, stream, offset, items, finish, total, dict(task.depends_on), task.origins[stream])
        for address in addresses:
            self._outbox[address].append(chunk)
        task.timings.setdefault("first_output", time.time())
        task.timings["transfer_bytes"] += chunk.tensor_bytes
        self.counters[f"sent_{stream}"] += len(items)

    def finish(self, task: Task[P, S]) -> None:
        task.timings["end"] = time.time()
        self._outbox[task.job.ingress].append(Finished(task.key, self.pool, task.timings))
        self.abort(task.key)

    def fail(self, task: Task[P, S], error: Exception) -> None:
        if isinstance(error, torch.AcceleratorError):
            raise error  # The device is unusable for every request, so the replica must be replaced.
        shown = public_error(error, self.pool, task.job.request_id)
        self._outbox[task.job.ingress].append(Failed(task.key, self.pool, shown.code, shown.message, shown.param))
        self.abort(task.key)

    def guard(self, task: Task[P, S], work: Callable[[Task[P, S]], Any]) -> Any:
        """Do work for one request, which alone fails if it raises."""
        try:
            return work(task)
        except Exception as error:
            self.fail(task, error)
            return None

    def _allowed(self, ready: list[Task[P, S]]) -> list[Task[P, S]]:
        """The ready requests, without the bulk ones if a call is short of sound."""
        soon = time.monotonic() + URGENT_S
        has_urgent_call = any(task.job.priority == "call" and task.due < soon for task in ready)
        if self._bulk_gate.is_open(has_urgent_call):
            return ready
        return [task for task in ready if not task.is_bulk]

    def _report_idle(self, task: Task[P, S]) -> None:
        received = {name: stream.length for name, stream in task.inputs.items() if not stream.complete}
        idle = Idle(task.key, self.pool, received, dict(task.emitted), dict(task.limits))
        if idle != task.reported_idle:
            task.reported_idle = idle
            self._outbox[task.job.ingress].append(idle)

    def _report(self, task: Task[P, S], starved: bool, moved: bool) -> None:
        """Tell the ingress how far the inputs are consumed, so that their sources get credit."""
        last = task.reported
        every = task.job.report_every
        inputs = task.inputs
        consumed = {name: max(self._consumed(task, name), last.consumed[name]) for name in every}
        if starved and consumed:
            # The request may need more than a window of some input before it can move. So the open input that has
            # the fewest unread items counts as wholly consumed, and its source gets more credit.
            name = min(consumed, key=lambda name: (inputs[name].complete, inputs[name].length - consumed[name]))
            consumed[name] = inputs[name].length
        is_due = any(consumed[name] - last.consumed[name] >= every[name] for name in every)
        is_silent = moved and time.monotonic() - task.reported_at >= HEARTBEAT_S
        if is_due or is_silent or task.has_all_input != last.has_all_input:
            task.reported_at = time.monotonic()
            task.reported = Progress(task.key, self.pool, consumed, task.has_all_input)
            self._outbox[task.job.ingress].append(task.reported)

    @abstractmethod
    def _open(self, task: Task[P, S]) -> None:
        """Set `task.state`."""

    @abstractmethod
    def _ready(self, task: Task[P, S]) -> bool:
        """Whether the request has the input it needs to move."""

    @abstractmethod
    def _advance(self, tasks: list[Task[P, S]]) -> Sequence[Task[P, S]]:
        """Move these requests, or some of them, and return that batch. If this raises, the stage is broken."""

    def _consumed(self, task: Task[P, S], stream: str) -> int:
        """How many items of an input the request is done with. By default, those that it has discarded."""
        return task.inputs[stream].start

    def _close(self, task: Task[P, S]) -> None:
        """Free what the request holds outside `task.state`, which may be unset."""
