"""Everything that travels between the ingress and the stages.

A `key` names one attempt at one request, as "<id>.<attempt>". The ingress makes the id, so keys never collide,
and a message for a key that its receiver does not hold is dropped.
"""

from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar

import torch

P = TypeVar("P")

#: "call" is a live call's work. "bulk" is a file or a long reading, which yields to that.
Priority = Literal["call", "normal", "bulk"]
#: Bulk requests may take this share of a replica's places. The rest are kept for the others.
BULK_SHARE = 0.75


@dataclass(eq=False)
class Replay:
    """What the journal holds of a stream. Its source must give the same again, and then go on."""

    items: Any = field(default_factory=list)
    finish: str | None = None


@dataclass(eq=False)
class Job(Generic[P]):
    """One stage's part in an attempt."""

    key: str
    request_id: str
    ingress: str
    params: P
    #: The addresses that each output stream goes to.
    routes: dict[str, list[str]] = field(default_factory=dict)
    inputs: list[str] = field(default_factory=list)
    #: The first `Credit`.
    limits: dict[str, int] = field(default_factory=dict)
    #: For each input with a window: send `Progress` each time this many more items are consumed.
    report_every: dict[str, int] = field(default_factory=dict)
    #: The stage's own journaled streams, where an earlier attempt made some of them.
    replays: dict[str, Replay] = field(default_factory=dict)
    #: How many items of each stream the ingress has already. A stage may leave out work that leads only to those.
    delivered: dict[str, int] = field(default_factory=dict)
    priority: Priority = "normal"

    def replay(self, stream: str) -> Replay:
        return self.replays.get(stream) or Replay()


@dataclass(eq=False)
class Chunk:
    """Items of a stream, from `offset` on. The last chunk has the finish reason and the stream's total."""

    key: str
    stream: str
    offset: int
    items: Any
    finish: str | None = None
    total: int | None = None
    #: How many items of each stream that goes to the ingress this chunk was made from. An end counts as one more.
    depends_on: dict[str, int] = field(default_factory=dict)
    #: Where the stream begins in this attempt. Earlier items are not coming, since their results were delivered.
    origin: int = 0

    @property
    def tensor_bytes(self) -> int:
        if isinstance(self.items, torch.Tensor):
            return self.items.nbytes
        return sum(t.nbytes for item in self.items if isinstance(item, dict) for t in item.values())


@dataclass
class Credit:
    """The stage may go on until one of these streams has reached its limit."""

    key: str
    limits: dict[str, int]


@dataclass
class Pause:
    """The stage leaves the request alone for this long, whatever credit it has."""

    key: str
    seconds: float


@dataclass
class MakeWay:
    """A call is waiting for some stage. For this long, a stage that shares its cores holds back its bulk work."""

    key: str
    seconds: float


@dataclass
class Abort:
    key: str


@dataclass
class Cleared:
    """The request's probation is over, so the replica may take the next suspect."""

    key: str


@dataclass
class Progress:
    """How much of each input a stage has consumed. It also says that the stage is still at work on the request."""

    key: str
    pool: str
    consumed: dict[str, int]
    has_all_input: bool


@dataclass
class Idle:
    """The request has long been unable to move in this stage. The counts show whether anything is on its way to it."""

    key: str
    pool: str
    #: How many items it has of each input that has not ended.
    received: dict[str, int]
    #: How many items it has sent of each output. An end counts as one more.
    sent: dict[str, int]
    #: The credit that it has.
    limits: dict[str, int]


@dataclass
class Finished:
    key: str
    pool: str
    #: Wall-clock marks, and totals of seconds and bytes.
    timings: dict[str, float]


@dataclass
class Failed:
    key: str
    pool: str
    code: str
    message: str
    param: str | None = None


StageMessage = Job | Chunk | Credit | Pause | MakeWay | Abort | Cleared | Progress | Idle | Finished | Failed
#: Messages by the address that they go to.
Outbox = dict[str, list[StageMessage]]


@dataclass(frozen=True)
class Lease:
    """Room for one attempt in one replica."""

    address: str
    #: The most positions that one request can take there, if there is a limit.
    context: int | None
    #: Whether the replica already holds requests that came on probation.
    has_suspects: bool = False
