"""Admits requests, runs their plans, routes what comes back, and tries again after a crash."""

import asyncio
import logging
import os
import uuid
from collections import Counter, defaultdict
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, aclosing, closing, contextmanager
from functools import partial
from typing import Any, TypeVar, get_args

from ray_omni.common.errors import BadRequest, OmniError, StageLost, TimedOut
from ray_omni.media.items import Audio
from ray_omni.pipeline.channel import Channel
from ray_omni.pipeline.control.admission import Admission, Ticket, confirmation, shutting_down
from ray_omni.pipeline.control.admitted import Admitted
from ray_omni.pipeline.control.attempt import Attempt, ReplicaSet
from ray_omni.pipeline.control.brake import brake
from ray_omni.pipeline.control.feed import Feed
from ray_omni.pipeline.control.frontend import Frontend
from ray_omni.pipeline.control.journal import Journal
from ray_omni.pipeline.control.priority import priority_of
from ray_omni.pipeline.control.right_of_way import RightOfWay
from ray_omni.pipeline.control.routing import Routing
from ray_omni.pipeline.control.suspicion import Suspicion
from ray_omni.pipeline.control.timings import summary
from ray_omni.pipeline.control.tracing import RequestTrace
from ray_omni.pipeline.faults import isolate, public_error
from ray_omni.pipeline.protocol.events import Done, Event, FinishReason, Started, TextDelta
from ray_omni.pipeline.protocol.graph import INGRESS, Plan, PoolId, Usage
from ray_omni.pipeline.protocol.messages import Failed, Outbox, Priority, StageMessage
from ray_omni.pipeline.protocol.request import Part, Request, decoded_bytes
from ray_omni.pipeline.protocol.transcription import Transcription
from ray_omni.pipeline.settings import Flow

logger = logging.getLogger("ray_omni")

T = TypeVar("T")

_MAX_ATTEMPTS = 20
_RETRY_PAUSE_S = 0.05
#: Media up to this size, such as a spoken turn, are prepared without waiting for a turn.
_LITTLE_MEDIA_BYTES = 4 * 2**20
#: How long the errors that end a drain may take to be sent.
_DRAIN_ERRORS_S = 1
#: Planning has threads of its own, since the loop's default executor encodes live audio.
_PLANNERS = ThreadPoolExecutor(8, thread_name_prefix="ray_omni-plan")


def _ending(outcome: str) -> str:
    return outcome if outcome in (*get_args(FinishReason), "cancelled") else f"failed: {outcome}"


class Coordinator:
    """The `Service` over any `ReplicaSet`. Build it on the event loop that will use it."""

    def __init__(
        self, frontend: Frontend, pools: Sequence[PoolId], flow: Flow, replicas: ReplicaSet, channel: Channel
    ) -> None:
        self.info = frontend.info
        self.pools = list(map(str, pools))
        self.channel = channel
        #: This is called with each request's outcome (a finish reason, an error code or "cancelled") and its timings.
        self.on_outcome: Callable[[str, dict[str, Any]], None] = lambda outcome, timings: None
        #: This is called with each request's label as it arrives.
        self.trace: Callable[[str], RequestTrace] = RequestTrace
        self.failovers: Counter[str] = Counter()
        self.admission = Admission(flow)
        self.admission.on_refusal = lambda error: self.on_outcome(error.code, {})
        self._frontend = frontend
        self._pool_ids = pools
        self._flow = flow
        self._replicas = replicas
        self._requests: dict[str, Admitted] = {}
        self._right_of_way = RightOfWay(self._requests.values())
        #: How many transcriptions of normal priority are in flight.
        self._short_files = 0
        self._outbox: Outbox = defaultdict(list)
        self._loop = asyncio.get_running_loop()
        channel.deliver = self._deliver

    @property
    def in_flight(self) -> int:
        return self.admission.in_flight

    async def stream(self, request: Request, more: AsyncIterable[str] | None = None) -> AsyncGenerator[Event, None]:
        if not isinstance(request, Request):
            raise BadRequest(f"Expected a ray_omni.Request, not a {type(request).__name__}.", "request")
        make_plan = partial(self._frontend.plan, request, more)
        parts = [part for message in request.messages for part in message.parts]
        priority = priority_of(parts, request.say or "")
        async with aclosing(self._events(make_plan, parts, priority, request.request_id, request.timeout_s)) as events:
            async for event in events:
                yield event

    async def listen(self, request: Transcription) -> AsyncGenerator[Event, None]:
        make_plan = partial(self._frontend.plan_transcription, request)
        priority = priority_of([request.audio], other_files=self._short_files)
        counted = int(priority == "normal")
        self._short_files += counted
        try:
            async with aclosing(self._events(make_plan, [request.audio], priority, request.request_id)) as events:
                async for event in events:
                    yield event
        finally:
            self._short_files -= counted

    async def transcribe(self, audio: Audio, language: str | None = None) -> str:
        async with aclosing(self.listen(Transcription(audio, language))) as events:
            return "".join([event.text async for event in events if isinstance(event, TextDelta)]).strip()

    async def status(self) -> dict[str, Any]:
        reports = await asyncio.gather(*map(self._replicas.reports, self.pools))
        return {
            "model": self.info.name,
            "ingress": {
                "pid": os.getpid(),
                **self.admission.status(),
                "failovers": dict(self.failovers),
                "link": dict(self.channel.counters),
            },
            "stages": {pool: {"replicas": found} for pool, found in zip(self.pools, reports, strict=True)},
        }

    async def missing_stages(self) -> list[str]:
        return [pool for pool, stage in (await self.status())["stages"].items() if not stage["replicas"]]

    async def drain(self, timeout_s: float) -> None:
        """Refuse new requests, and end with an error any that are still running after this long."""
        await self.admission.drain(timeout_s)
        for request in self._requests.values():
            request.journal.tell(shutting_down())
        await self.admission.until_empty(_DRAIN_ERRORS_S)

    async def _events(
        self,
        make_plan: Callable[[], Plan],
        parts: Sequence[Part],
        priority: Priority,
        label: str | None = None,
        timeout_s: float | None = None,
    ) -> AsyncGenerator[Event, None]:
        with self._admit(label, priority) as request:
            # The driver is a task of its own, so that timeouts and failover go on while the caller is not reading.
            driver = asyncio.create_task(self._drive(request, make_plan, parts, timeout_s))
            try:
                while True:
                    event, stream = await request.journal.take()
                    if isinstance(event, Done):
                        break
                    request.caller_acted.set()
                    if request.attempt:
                        request.attempt.give_credit(stream)
                    yield event
            finally:
                driver.cancel()
        # `Done` comes after the request has given up its place, since the caller may send its next one at once.
        yield event

    @contextmanager
    def _admit(self, label: str | None, priority: Priority) -> Iterator[Admitted]:
        """Count a request in and out."""
        with self.admission.admit() as ticket:
            outcome = "cancelled"
            own_id = uuid.uuid4().hex
            label = label or own_id
            request = Admitted(own_id, label, priority, ticket, self.trace(label))
            self._requests[own_id] = request
            if priority == "call":
                self._right_of_way.claim()
            journal = request.journal
            confirmed = confirmation.get()
            if own_brake := brake.get():
                own_brake.pause = request.pause
            try:
                yield request
                outcome = journal.finish_reason
            except OmniError as error:
                outcome = error.code
                raise
            finally:
                del self._requests[own_id]
                self.admission.finish(ticket)
                journal.timings.setdefault("total_s", journal.age())
                request.trace.ended(outcome, journal.timings)
                was_speculative = confirmed is not None and not confirmed.is_set()
                if not (outcome == "cancelled" and was_speculative):
                    logger.info("request %s %s: %s", request.label, _ending(outcome), summary(journal.timings))
                    self.on_outcome(outcome, journal.timings)

    async def _drive(
        self, request: Admitted, make_plan: Callable[[], Plan], parts: Sequence[Part], timeout_s: float | None
    ) -> None:
        """Whatever happens, the caller's stream ends with `Done` or an error."""
        journal = request.journal
        deadline = asyncio.timeout(timeout_s)
        try:
            async with deadline:
                plan = await self._prepare(request.ticket, make_plan, parts)
                await self._run(request, plan)
                while plan.then:
                    plan = await self._off_loop(plan.then, journal.streams)
                    await self._run(request, plan)
                left_out = plan.left_out
                if plan.find_left_out:
                    left_out = await self._off_loop(plan.find_left_out, "".join(journal.texts))
            journal.timings["total_s"] = journal.age()
            counted = Usage(plan.prompt_tokens, journal.completion_tokens, journal.cached_tokens)
            usage = plan.usage() if plan.usage else counted
            done = Done(
                journal.finish_reason,
                usage.prompt_tokens,
                usage.completion_tokens,
                journal.timings,
                cached_tokens=usage.cached_tokens,
                left_out=left_out,
            )
            journal.tell(done)
        except Exception as error:
            if deadline.expired():
                journal.tell(TimedOut("The request passed its deadline.", "timeout_s"))
            else:
                journal.tell(public_error(error, INGRESS, request.label))

    async def _prepare(self, ticket: Ticket, make_plan: Callable[[], Plan], parts: Sequence[Part]) -> Plan:
        """Make the request's first plan, and count its media against the budget."""
        size = sum(map(decoded_bytes, parts))
        if size > _LITTLE_MEDIA_BYTES:
            await self.admission.begin_preparing(ticket)
        ticket.media_bytes = size
        plan = await self._off_loop(make_plan)
        ticket.media_bytes += sum(work.media_bytes for work in plan.work.values())
        self.admission.end_preparing(ticket)
        return plan

    async def _run(self, request: Admitted, plan: Plan) -> None:
        """Make attempts at a plan until one finishes. An attempt may also lose a stage, or be left idle."""
        if plan.check:
            await plan.check()
        routing = Routing(plan, self._pool_ids)
        journal = request.journal
        suspicion = Suspicion()
        journal.open_streams(plan.streams)
        async with AsyncExitStack() as stack:
            if plan.connect:
                await stack.enter_async_context(plan.connect())
            feeds = {name: stack.enter_context(closing(Feed(name, plan.inputs[name], journal))) for name in plan.inputs}
            while True:
                key = f"{request.id}.{next(request.attempt_numbers)}"
                attempt = Attempt(key, request.priority, routing, journal, feeds, self.channel.address, self._send_soon)
                request.attempt = attempt
                attempt.probation = suspicion.probation()
                is_idle = False
                try:
                    await attempt.take_leases(self._replicas, plan.affinity, self._flow.stall_timeout_s)
                    await self._start(request, attempt, plan, routing)
                    if await attempt.follow(self._flow.stall_timeout_s) == "finished":
                        return
                    is_idle = True
                except StageLost as lost:
                    logger.warning("request %s: %s", request.label, lost)
                    if crashed := attempt.crashed:
                        self.failovers[crashed] += 1
                        beside_suspects = attempt.leases[crashed].has_suspects
                        suspicion.record_crash(crashed, crashed in attempt.probation, beside_suspects)
                    if journal.timings["attempts"] >= _MAX_ATTEMPTS:
                        raise
                finally:
                    request.attempt = None
                    attempt.close()
                    for visit in attempt.visits(journal.timings["attempts"]):
                        request.trace.visited(visit)
                if is_idle:
                    await self._park(request, feeds.values())
                else:
                    await self._back_off(journal, suspicion)
                journal.begin_again()

    async def _park(self, request: Admitted, feeds: Iterable[Feed]) -> None:
        """Wait for the caller to read or to send more. The request then resumes as it would after a crash."""
        request.caller_acted.clear()
        for feed in feeds:
            feed.on_change = request.caller_acted.set
        timeout_s = self._flow.stall_timeout_s
        with self.admission.parked(request.ticket):
            try:
                async with asyncio.timeout(timeout_s):
                    await request.caller_acted.wait()
            except TimeoutError:
                raise TimedOut(f"The request waited {timeout_s:g} s for more text, or to be read.") from None

    async def _back_off(self, journal: Journal, suspicion: Suspicion) -> None:
        pause_s = _RETRY_PAUSE_S * journal.timings["attempts"]
        if suspicion.has_strikes:
            pause_s /= 2  # The likeliest cause retries first, so that it runs with no other suspect there.
        await asyncio.sleep(pause_s)
        journal.timings["attempts"] += 1

    async def _start(self, request: Admitted, attempt: Attempt, plan: Plan, routing: Routing) -> None:
        """Send each pool its job, if the request fits the replicas that it was given."""
        pools = routing.pools.items()
        rooms = [plan.work[pool.stage].check_fit(pool, attempt.leases[name].context) for name, pool in pools]
        # The caller is told of only one plan, and only of its first attempt.
        if not request.has_started and (plan.starts_stream or not plan.then):
            request.has_started = True
            room = min((room for room in rooms if room is not None), default=None)
            started = Started(request.label, plan.prompt_tokens, list(plan.transcripts), room, left_out=plan.left_out)
            request.journal.tell(started)
        for name, pool in pools:
            work = plan.work[pool.stage]
            address = attempt.leases[name].address
            job = attempt.job(name, request.label, work.params)
            if work.media_bytes:
                await self._off_loop(self.channel.send, address, [job])
            else:
                self._send_soon(address, job)

    async def _off_loop(self, work: Callable[..., T], *args: Any) -> T:
        return await self._loop.run_in_executor(_PLANNERS, work, *args)

    def _send_soon(self, address: str, message: StageMessage) -> None:
        """Messages from one pass of the event loop are sent together."""
        if not self._outbox:
            self._loop.call_soon(self._flush)
        self._outbox[address].append(message)

    def _flush(self) -> None:
        outbox = self._outbox
        self._outbox = defaultdict(list)
        for address, messages in outbox.items():
            isolate(messages, partial(self.channel.send, address), self._undeliverable)

    def _undeliverable(self, message: StageMessage, error: Exception) -> None:
        request = self._request_of(message)
        shown = public_error(error, "connector", request.label if request else message.key)
        self._route([Failed(message.key, INGRESS, shown.code, shown.message)])

    def _request_of(self, message: StageMessage) -> Admitted | None:
        request_id, _, _ = message.key.partition(".")
        return self._requests.get(request_id)

    def _deliver(self, messages: list[StageMessage]) -> None:
        """The channel calls this from any thread."""
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(partial(self._route, messages))

    def _route(self, messages: list[StageMessage]) -> None:
        for message in messages:
            request = self._request_of(message)
            if request and request.attempt and request.attempt.key == message.key:
                request.attempt.inbox.put_nowait(message)
