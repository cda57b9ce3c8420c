"""Chooses the replica for a lease, in a pool that may have several."""

import random

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica


class LeaseRouter(RequestRouter):
    """Serve takes the least loaded replica of the first rank that has room."""

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        wishes = {}
        if pending_request:
            wishes = pending_request.kwargs
            # Without this, Serve would try again at once when every replica is full.
            pending_request.routing_context.should_backoff = True
        by_address = {replica.replica_id.to_full_id_str(): replica for replica in candidate_replicas}
        usable = [replica for address, replica in by_address.items() if address not in wishes.get("avoid", ())]
        preferred = [replica for address, replica in by_address.items() if address in wishes.get("prefer", ())]
        random.shuffle(usable)
        # Two at random before the rest, so that several ingresses do not all pick the same one.
        return [[replica for replica in preferred if replica in usable], usable[:2], usable[2:]]
