"""The Serve replica that holds one stage on its own device."""

import asyncio
import logging
import os
import time
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import ray
import torch
from ray import serve

from ray_omni.cluster import devices, transport
from ray_omni.cluster.garbage import Sweeper
from ray_omni.cluster.logs import configure_logging
from ray_omni.cluster.metrics import StageMetrics
from ray_omni.cluster.periodic import repeat
from ray_omni.cluster.replica_channel import open_channel
from ray_omni.engines.torch import heap
from ray_omni.parts.family import Recipe
from ray_omni.pipeline.protocol.messages import Lease
from ray_omni.pipeline.settings import Settings
from ray_omni.pipeline.worker.loop import Worker

logger = logging.getLogger("ray_omni")

_WATCH_PERIOD_S = 0.5
_REMEMBERED_TURNS = 4096


class StageReplica:
    async def __init__(self, recipe: Recipe, settings: Settings, pool: str) -> None:  # type: ignore[misc]
        started = time.monotonic()
        devices.claim_cards(ray.get_runtime_context().get_node_id(), f"{serve.get_replica_context().app_name}-{pool}")
        configure_logging()
        channel = open_channel(settings.connector)
        family = recipe(settings)
        spec = family.pools[pool]
        threads = spec.threads_here()
        torch.set_num_threads(threads)
        device = torch.device(devices.choose_device(spec.settings, spec.id.config_key))
        logger.debug("Loading the %s on %s...", pool, device)
        self._worker = Worker(family.build_stage(pool, device, threads), channel)
        heap.after_loading()
        self._location = {
            "node": ray.get_runtime_context().get_node_id(),
            "device": str(device),
            "gpu_ids": ray.get_runtime_context().get_accelerator_ids().get("GPU", []),
            "visible_devices": os.environ.get("CUDA_VISIBLE_DEVICES"),
        }
        self._step_timeout_s = settings.flow.step_timeout_s
        self._metrics = StageMetrics(pool)
        self._worker.start(threads)
        self._sweeper = Sweeper()
        self._has_had_bulk = False
        self._watcher = asyncio.create_task(repeat(_WATCH_PERIOD_S, self._watch))
        self._turns: deque[int] = deque(maxlen=_REMEMBERED_TURNS)
        transport.publish(report=self._report, has_turn=self._turns.__contains__)
        logger.info("The %s is ready on %s, and took %.0f s to load.", pool, device, time.monotonic() - started)

    async def lease(
        self, key: str, ingress: str, alone: bool, turn: int, is_bulk: bool = False, **routing: Any
    ) -> AsyncGenerator[Lease, None]:
        """The call stays open while the request is here, which is how Serve counts, limits and drains requests.

        `routing` is for the `LeaseRouter`.
        """
        self._has_had_bulk |= is_bulk
        if turn:
            self._turns.append(turn)
        async with aclosing(self._worker.lease(key, ingress, alone, is_bulk)) as call:
            async for lease in call:
                yield lease

    def record_autoscaling_stats(self) -> dict[str, float]:
        return {"runnable": self._worker.stage.runnable + self._worker.waiting}

    def __del__(self) -> None:
        if hasattr(self, "_watcher"):
            self._watcher.cancel()
            self._worker.stop()

    def _report(self) -> dict[str, Any]:
        return self._worker.report() | self._location

    async def _watch(self) -> None:
        if self._worker.fault or self._worker.seconds_in_turn() > self._step_timeout_s:
            # A thread cannot be stopped. Dying moves the requests at once, and Serve starts a new replica.
            logger.error("The %s is broken or stuck, and exits to be replaced.", self._worker.stage.pool)
            os._exit(1)
        # Ray does not cancel the calls of a caller that has died.
        for ingress in self._worker.ingresses():
            if await transport.is_dead(ingress):
                self._worker.evict(ingress)
        report = self._worker.report()
        self._metrics.update(report)
        self._sweeper.sweep_if_idle(report["leases"], report["link"])
        # Files leave far more freed memory behind than a usual step will use again.
        if self._has_had_bulk and not report["leases"]:
            self._has_had_bulk = False
            await asyncio.to_thread(heap.give_back)
