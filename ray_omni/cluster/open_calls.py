"""The Serve calls that hold leases, as the ingress sees them. `cluster/lease_calls.py` explains why they stay open."""

import asyncio
import contextvars
from collections import Counter
from collections.abc import AsyncGenerator, Sequence
from enum import Enum, auto
from typing import Any

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from ray_omni.cluster import transport
from ray_omni.cluster.lease_calls import LeaseRequest
from ray_omni.cluster.liveness import Liveness
from ray_omni.common.errors import StageLost
from ray_omni.pipeline.protocol.messages import Lease


class LeaseState(Enum):
    #: A lease has been asked for.
    WAITING = auto()
    LEASED = auto()
    #: Its lease has ended, and it can be asked for another.
    SPARE = auto()
    ENDED = auto()


class OpenCall:
    """One call, which holds one lease after another. Making it asks for the first."""

    def __init__(self, handle: DeploymentHandle, ingress: str, request: LeaseRequest, **routing: Any) -> None:
        self._key = request.key
        self.state = LeaseState.WAITING
        #: The latest lease that was granted.
        self.lease: Lease | None = None
        self._changed = asyncio.Event()
        # The call outlives its first request. In that request's context, Serve would cancel it along with the request.
        following = self._follow(handle, ingress, request, routing)
        self.task = asyncio.create_task(following, context=contextvars.Context())
        self.task.add_done_callback(lambda _: self._enter(LeaseState.ENDED))

    @property
    def address(self) -> str | None:
        return self.lease.address if self.lease else None

    def ask_again(self, request: LeaseRequest) -> None:
        assert self.state is LeaseState.SPARE and self.address
        transport.post(self.address, "lease_again", self._key, tuple(request))
        self._key = request.key
        self._enter(LeaseState.WAITING)

    async def leave(self, state: LeaseState) -> None:
        """Wait until the call is no longer in this state."""
        while self.state is state:
            self._changed.clear()
            await self._changed.wait()

    def on_granted(self, lease: Lease) -> None:
        if self.state is LeaseState.WAITING:
            self.lease = lease
            self._enter(LeaseState.LEASED)

    def on_lease_ended(self) -> None:
        if self.state is LeaseState.LEASED:
            self._enter(LeaseState.SPARE)
        elif self.state is LeaseState.WAITING:
            # The lease ended before word of it came, so it was not ended from here.
            self.task.cancel()

    def _enter(self, state: LeaseState) -> None:
        self.state = state
        self._changed.set()

    async def _follow(
        self, handle: DeploymentHandle, ingress: str, request: LeaseRequest, routing: dict[str, Any]
    ) -> None:
        call: Any = handle.remote(ingress, request, **routing)
        try:
            async for lease in call:
                self.on_granted(lease)
        except (RayError, RayServeException):
            pass  # The replica is gone, which the end of the call says.
        except BaseException:
            call.cancel()
            raise


class PoolCalls:
    """This ingress's calls to the replicas of one pool."""

    def __init__(self, pool: str, handle: DeploymentHandle, liveness: Liveness) -> None:
        self._pool = pool
        self._handle = handle.options(method_name="lease", stream=True)
        self._liveness = liveness
        #: The calls that are asked for a lease or hold one, by its key.
        self._busy: dict[str, OpenCall] = {}
        #: The spare calls, oldest first. Some may have ended.
        self._spares: list[OpenCall] = []

    async def lease(self, ingress: str, request: LeaseRequest, homes: Sequence[str]) -> AsyncGenerator[Lease, None]:
        """Yield one lease, and end when it does. `homes` are the replicas to prefer."""
        try:
            call = await self._granted_call(ingress, request, homes)
            assert call.lease
            yield call.lease
            await self._leave(call, LeaseState.LEASED)
        finally:
            call = self._busy.pop(request.key)
            if call.state is LeaseState.SPARE:
                self._spares.append(call)
            else:
                call.task.cancel()

    def on_granted(self, key: str, fields: Sequence[Any]) -> None:
        if call := self._busy.get(key):
            call.on_granted(Lease(*fields))

    def on_ended(self, key: str) -> None:
        if call := self._busy.get(key):
            call.on_lease_ended()

    async def _granted_call(self, ingress: str, request: LeaseRequest, homes: Sequence[str]) -> OpenCall:
        if call := self._take_spare(homes):
            self._busy[request.key] = call
            call.ask_again(request)
            await self._leave(call, LeaseState.WAITING)
            if call.state is not LeaseState.ENDED:
                return call
        call = OpenCall(self._handle, ingress, request, prefer=list(homes), avoid=list(self._liveness.silent))
        self._busy[request.key] = call
        await self._leave(call, LeaseState.WAITING)
        if not call.lease:
            raise StageLost(f"The {self._pool} was lost.")
        return call

    def _take_spare(self, homes: Sequence[str]) -> OpenCall | None:
        """The newest spare call to a replica that a new call could rightly go to: a home, or else the least loaded."""
        self._spares = [call for call in self._spares if call.state is LeaseState.SPARE]
        loads = Counter(call.address for call in self._busy.values())
        # A pool of one replica is not watched, and so has none that is known to be responsive.
        known = self._liveness.responsive or {call.address for call in self._spares if call.address}
        least = min((loads[address] for address in known), default=0)
        suitable = set(homes) or {address for address in known if loads[address] == least}
        for call in reversed(self._spares):
            if call.address in suitable - self._liveness.silent:
                self._spares.remove(call)
                return call
        return None

    async def _leave(self, call: OpenCall, state: LeaseState) -> None:
        try:
            async with self._liveness.watching(call.address):
                await call.leave(state)
        except TimeoutError:
            raise StageLost(f"The {self._pool} has gone silent.") from None
