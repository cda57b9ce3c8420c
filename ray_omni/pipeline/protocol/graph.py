"""How a family describes one request: the work of each stage, and the streams between them."""

from collections.abc import AsyncIterable, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from ray_omni.common.errors import ContextOverflow
from ray_omni.pipeline.protocol.events import Event, FinishReason
from ray_omni.pipeline.protocol.stream import Stream

INGRESS = "ingress"


@dataclass(frozen=True)
class PoolId:
    """The replicas of one stage, or of its prefill half. Its printed name is never parsed."""

    stage: str
    role: Literal["prefill"] | None = None

    def __str__(self) -> str:
        return f"{self.stage}_{self.role}" if self.role else self.stage

    @property
    def config_key(self) -> str:
        return ".".join(filter(None, ("stages", self.stage, self.role)))

    @property
    def kv_stream(self) -> str:
        """The stream on which the stage's prefill pool hands a computed prompt to its decode pool."""
        return f"{self.stage}_kv"


@dataclass(frozen=True, eq=False)
class StreamSpec:
    name: str
    #: A stage, or `INGRESS`.
    source: str
    #: The stages that read it.
    targets: Sequence[str] = ()
    #: The ingress keeps it, and hands it back to its source after a crash. Whatever is sampled must be journaled.
    journaled: bool = False
    #: How many items its source may be ahead of its slowest reader. None is no limit.
    window: int | None = None
    #: Turns its items into an event for the caller. None keeps them from the caller.
    to_event: Callable[[Any], Event] | None = None
    #: It is part of its target's prompt, so it goes to the prefill pool if that stage is split.
    is_prompt: bool = False

    @property
    def reaches_ingress(self) -> bool:
        return self.journaled or self.to_event is not None or self.source == INGRESS


@dataclass(frozen=True)
class Work:
    """One stage's part in a request."""

    #: An instance of the stage's `params_type`.
    params: Any
    #: In a stage that has a context, the positions that the prompt takes.
    prompt_tokens: int = 0
    #: The positions that the request has asked for beyond its prompt, if it has.
    new_tokens: int | None = None
    #: The field that asked for those, for error messages.
    new_tokens_param: str = "max_tokens"
    #: The size of the media in `params`. A job that has any is packed off the event loop.
    media_bytes: int = 0
    #: The length of a second prompt that the same conversation keeps in the stage's cache. It takes from the room.
    other_prompt_tokens: int = 0

    def check_fit(self, pool: PoolId, context: int | None) -> int | None:
        """Refuse a request that could never finish in this context. Returns the room for new tokens, if limited."""
        if context is None:
            return None
        prompt = self.prompt_tokens
        new = self.new_tokens
        param = self.new_tokens_param
        if prompt >= context:
            message = f"The prompt takes {prompt} tokens in the {pool}, which has room for {context}."
            raise ContextOverflow(message, "messages")
        if pool.role == "prefill":
            return None
        if new and prompt + new > context:
            message = f"The prompt's {prompt} tokens and {new} more for {param} exceed the {pool}'s {context}."
            raise ContextOverflow(message, param)
        return max(context - prompt - self.other_prompt_tokens, 0)


class Affinity(NamedTuple):
    """Digests by which a conversation returns to the replica that has its prefix. 0 stands for none."""

    turn: int = 0
    previous_turn: int = 0


@dataclass(frozen=True)
class EndOfInput:
    """One of a plan's inputs may give this last, to say why it ends."""

    finish: FinishReason


class Usage(NamedTuple):
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


@dataclass(frozen=True)
class Plan:
    """A request's graph. Pools, routes, the order of leases, credit and resuming all follow from it."""

    #: By stage. A stage that is left out never sees the request.
    work: Mapping[str, Work] = field(default_factory=dict)
    streams: Sequence[StreamSpec] = ()
    #: Lists of items for each stream whose source is the ingress. The request stays open until these end.
    inputs: Mapping[str, AsyncIterable[list[Any] | EndOfInput]] = field(default_factory=dict)
    affinity: Affinity = field(default_factory=Affinity)
    #: What `Started` tells the caller.
    prompt_tokens: int = 0
    transcripts: Sequence[str] = ()
    left_out: Sequence[str] = ()
    #: For a text that is not known in advance: given all of it at the end, this finds `Done.left_out`.
    find_left_out: Callable[[str], list[str]] | None = None
    #: Makes a plan to run after this one, from the journaled streams. `Done` tells only of the last.
    then: Callable[[Mapping[str, Stream]], "Plan"] | None = None
    #: Whether `Started` tells of this plan although another follows it. Otherwise it tells of the last.
    starts_stream: bool = False
    #: This is awaited before any lease is taken. It is for a check so slow that it would hold up the planning threads.
    check: Callable[[], Awaitable[None]] | None = None
    #: This is entered after that check, and left when the plan ends. It opens whatever the inputs are read from.
    connect: Callable[[], AbstractAsyncContextManager[None]] | None = None
    #: For an answer whose tokens are counted elsewhere: this gives the counts at its end.
    usage: Callable[[], Usage] | None = None

    def map_chain(self, change: Callable[["Plan"], "Plan"]) -> "Plan":
        """Apply a change to this plan, and to each plan that follows it."""
        then = self.then
        return change(replace(self, then=then and (lambda streams: then(streams).map_chain(change))))

    def __add__(self, part: "Plan") -> "Plan":
        """This plan, with the work, streams and inputs of another that runs beside it."""
        return replace(
            self,
            work={**self.work, **part.work},
            streams=[*self.streams, *part.streams],
            inputs={**self.inputs, **part.inputs},
            left_out=[*self.left_out, *part.left_out],
            find_left_out=self.find_left_out or part.find_left_out,
        )
