"""The ingress's side of the pipeline: admits requests, routes what comes back, and retries after a crash."""

import asyncio
import logging
import math
import uuid
from collections import Counter, defaultdict
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from ray_omni.pipeline.channel import Channel
from ray_omni.pipeline.control.attempt import Affinity, Attempt, ReplicaSet
from ray_omni.pipeline.control.frontend import Frontend
from ray_omni.pipeline.control.journal import Journal
from ray_omni.pipeline.control.plan import Plan
from ray_omni.pipeline.control.routing import LISTENING, Edge, answering, pool_names
from ray_omni.pipeline.errors import BadRequest, OmniError, Overloaded, StageLost, TimedOut
from ray_omni.pipeline.faults import public_error
from ray_omni.pipeline.protocol.events import Done, Event, Started, collect
from ray_omni.pipeline.protocol.messages import (
    ANSWER,
    AUDIO,
    CODES,
    SPEECH_TEXT,
    TRANSCRIPTS,
    Job,
    Outbox,
    StageMessage,
)
from ray_omni.pipeline.protocol.request import Audio, Message, Request, Sampling
from ray_omni.pipeline.settings import Settings

logger = logging.getLogger("ray_omni")

#: After this many crashes of one pool a request is a suspect, and no two suspects share a replica.
_CRASHES_TO_SUSPECT = 2
#: A suspect gets two tries alone, so that one unrelated crash does not condemn it.
_CRASHES_TO_FAIL = 4
_MAX_ATTEMPTS = 20
_RETRY_PAUSE_S = 0.05


class Coordinator:
    """The `Service` over any `ReplicaSet`. Build it on the event loop that will use it."""

    def __init__(self, frontend: Frontend, settings: Settings, replicas: ReplicaSet, channel: Channel) -> None:
        self.info = frontend.info
        self.pools = pool_names(frontend.stages, settings)
        self.channel = channel
        self.in_flight = 0
        #: Called with each request's outcome (a finish reason, an error code or "cancelled") and its timings.
        self.on_outcome: Callable[[str, dict[str, Any]], None] = lambda outcome, timings: None
        self.failovers: Counter[str] = Counter()
        self._frontend = frontend
        self._flow = flow = settings.flow
        self._replicas = replicas
        self._windows = {
            ANSWER: flow.tokens_ahead,
            SPEECH_TEXT: flow.tokens_ahead,
            CODES: math.ceil(flow.seconds_ahead / frontend.frame_seconds),
            AUDIO: math.ceil(flow.seconds_ahead * self.info.sample_rate),
        }
        self._attempts: dict[str, Attempt] = {}
        self._outbox: Outbox = defaultdict(list)
        self._loop = asyncio.get_running_loop()
        channel.deliver = self._deliver

    async def stream(self, request: Request) -> AsyncGenerator[Event, None]:
        if not isinstance(request, Request):
            raise BadRequest(f"Expected a ray_omni.Request, not a {type(request).__name__}.", "request")
        journal = Journal(self.info.sample_rate, request.return_codes)
        with self._admitted(journal) as route_id:
            plan = Plan(request, request.request_id or route_id, self._frontend)
            # A task of its own, so that timeouts and failover go on while the caller is not reading.
            driver = asyncio.create_task(self._report_to(journal, plan, self._answer(route_id, plan, journal)))
            try:
                while not isinstance(event := await journal.events.get(), Done):
                    if isinstance(event, OmniError):
                        raise event
                    yield event
                    journal.mark_taken(event)
                    if attempt := self._attempts.get(route_id):
                        attempt.give_credit()
            finally:
                driver.cancel()
        yield event

    async def transcribe(self, audio: Audio, language: str | None = None) -> str:
        if "listener" not in self.pools:
            ask = f"Transcribe the speech{f' (language: {language})' if language else ''}. Write nothing else."
            # More tokens than anyone says, so that a model that loops ends soon.
            sampling = Sampling(temperature=0, max_tokens=32 + math.ceil(12 * audio.seconds))
            request = Request([Message("user", [audio, ask])], thinker=sampling)
            return "" if audio.is_wordless else (await collect(self.stream(request))).text.strip()
        journal = Journal(self.info.sample_rate)
        with self._admitted(journal) as route_id:
            (text,) = await self._listen(route_id, route_id, [audio], journal, language)
            return text

    async def status(self) -> dict[str, Any]:
        reports = await asyncio.gather(*map(self._replicas.reports, self.pools))
        return {
            "model": self.info.name,
            "ingress": {
                "in_flight": self.in_flight,
                "failovers": dict(self.failovers),
                "link": dict(self.channel.counters),
            },
            "stages": {pool: {"replicas": found} for pool, found in zip(self.pools, reports, strict=True)},
        }

    async def missing_stages(self) -> list[str]:
        return [pool for pool, stage in (await self.status())["stages"].items() if not stage["replicas"]]

    @contextmanager
    def _admitted(self, journal: Journal) -> Iterator[str]:
        """Count a request in and out, and give it the id that its messages are routed by."""
        outcome = "cancelled"
        self.in_flight += 1
        try:
            if self.in_flight > self._flow.max_requests:
                raise Overloaded("Too many requests are in flight. Try again shortly.")
            yield uuid.uuid4().hex
            outcome = journal.finish_reason
        except OmniError as error:
            outcome = error.code
            raise
        finally:
            self.in_flight -= 1
            journal.timings.setdefault("total_s", journal.age())
            self.on_outcome(outcome, journal.timings)

    async def _report_to(self, journal: Journal, plan: Plan, work: Coroutine[Any, Any, Done]) -> None:
        """Whatever happens, the stream ends with `Done` or an error."""
        deadline = asyncio.timeout(plan.request.timeout_s)
        try:
            async with deadline:
                journal.events.put_nowait(await work)
        except Exception as error:
            late = TimedOut("The request passed its deadline.", "timeout_s")
            shown = late if deadline.expired() else public_error(error, "ingress", plan.request_id)
            logger.info("request %s failed: %s", plan.request_id, shown.code)
            journal.events.put_nowait(shown)

    async def _answer(self, route_id: str, plan: Plan, journal: Journal) -> Done:
        transcripts = await self._listen(route_id, plan.request_id, plan.clips, journal) if plan.clips else []
        await asyncio.to_thread(plan.write_prompt, transcripts)
        prompt_tokens = len(plan.prompt.token_ids)
        unsent = [Started(plan.request_id, prompt_tokens, transcripts)]

        def jobs(attempt: Attempt) -> list[Job]:
            plan.check_fit(attempt.leases)
            if unsent:
                journal.events.put_nowait(unsent.pop())
            return [plan.job(pool, journal) for pool in attempt.pools]

        edges = answering(self.pools, plan.prompt, plan.request.speak, self._frontend.samples_codes)
        await self._run(route_id, plan.request_id, edges, journal, jobs, plan.affinity())
        journal.timings["total_s"] = journal.age()
        return Done(journal.finish_reason, prompt_tokens, journal.streams[ANSWER].length, journal.timings)

    async def _listen(
        self, route_id: str, request_id: str, clips: list[Audio], journal: Journal, language: str | None = None
    ) -> list[str]:
        prompt = await asyncio.to_thread(self._frontend.clips, clips)
        job = Job("", request_id, "", {}, [], prompt, Sampling(), language=language)
        await self._run(route_id, request_id, LISTENING, journal, lambda attempt: [job], Affinity())
        return journal.streams[TRANSCRIPTS].read()

    async def _run(
        self,
        route_id: str,
        request_id: str,
        edges: list[Edge],
        journal: Journal,
        jobs: Callable[[Attempt], list[Job]],
        affinity: Affinity,
    ) -> None:
        """Make attempts until one ends without losing a stage."""
        crashes: Counter[str] = Counter()
        while True:
            key = f"{route_id}.{journal.timings['attempts']}"
            attempt = Attempt(key, edges, journal, self._windows, self.channel.address, self._send_soon)
            self._attempts[route_id] = attempt
            try:
                suspected = [pool for pool, count in crashes.items() if count >= _CRASHES_TO_SUSPECT]
                await attempt.take_leases(self._replicas, suspected, affinity, self._flow.stall_timeout_s)
                for pool, job in zip(attempt.pools, jobs(attempt), strict=True):
                    await self._send_job(attempt.leases[pool].address, attempt.address_job(job, pool))
                await attempt.follow(self._flow.stall_timeout_s)
                return
            except StageLost as lost:
                logger.warning("request %s: %s", request_id, lost)
                if crashed := attempt.crashed:
                    crashes[crashed] += 1
                    self.failovers[crashed] += 1
                    if crashes[crashed] >= _CRASHES_TO_FAIL:
                        raise StageLost(f"The {crashed} crashed each time that it ran this request.") from None
                if journal.timings["attempts"] >= _MAX_ATTEMPTS:
                    raise
            finally:
                del self._attempts[route_id]
                attempt.close()
            await asyncio.sleep(_RETRY_PAUSE_S * journal.timings["attempts"])
            journal.begin_again()

    async def _send_job(self, address: str, job: Job) -> None:
        if job.prompt.media:
            await asyncio.to_thread(self.channel.send, address, [job])
        else:
            self._send_soon(address, job)

    def _send_soon(self, address: str, message: StageMessage) -> None:
        """Messages from one pass of the event loop share a message."""
        if not self._outbox:
            self._loop.call_soon(self._flush)
        self._outbox[address].append(message)

    def _flush(self) -> None:
        outbox, self._outbox = self._outbox, defaultdict(list)
        for address, messages in outbox.items():
            self.channel.send(address, messages)

    def _deliver(self, messages: list[StageMessage]) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(partial(self._route, messages))

    def _route(self, messages: list[StageMessage]) -> None:
        for message in messages:
            attempt = self._attempts.get(message.key.partition(".")[0])
            if attempt and attempt.key == message.key:
                attempt.mailbox.put_nowait(message)
