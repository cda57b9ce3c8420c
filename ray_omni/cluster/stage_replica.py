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
from ray_omni.cluster.lease_calls import LeaseCalls, LeaseRequest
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
        if device.type == "cuda" and not devices.has_bfloat16():
            family.check_needs_no_bfloat16(pool)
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
        self._calls = LeaseCalls(self._worker, spec.settings.max_requests, self._note_request)
        self._sweeper = Sweeper()
        self._has_had_bulk = False
        self._watcher = asyncio.create_task(repeat(_WATCH_PERIOD_S, self._watch))
        self._turns: deque[int] = deque(maxlen=_REMEMBERED_TURNS)
        transport.publish(report=self._report, has_turn=self._turns.__contains__)
        logger.info("The %s is ready on %s, and took %.0f s to load.", pool, device, time.monotonic() - started)

    async def lease(self, ingress: str, request: LeaseRequest, **routing: Any) -> AsyncGenerator[Lease, None]:
        """The call stays open while a request is here, which is how Serve counts, limits and drains requests.

        `routing` is for the `LeaseRouter`.
        """
        async with aclosing(self._calls.serve(ingress, request)) as call:
            async for lease in call:
                yield lease

    def record_autoscaling_stats(self) -> dict[str, float]:
        return {"runnable": self._worker.stage.runnable + self._worker.waiting}

    def __del__(self) -> None:
        if hasattr(self, "_watcher"):
            self._watcher.cancel()
            self._worker.stop()

    def _note_request(self, request: LeaseRequest) -> None:
        self._has_had_bulk |= request.is_bulk
        if request.turn:
            self._turns.append(request.turn)

    def _report(self) -> dict[str, Any]:
        report = self._worker.report() | self._location
        if self._location["device"] == "cuda":
            report["gpu_peak_bytes"] = torch.cuda.max_memory_reserved()
        return report

    async def _watch(self) -> None:
        if self._worker.fault or self._worker.seconds_in_turn() > self._step_timeout_s:
            # A thread cannot be stopped. Dying moves the requests at once, and Serve starts a new replica.
            logger.error("The %s is broken or stuck, and exits to be replaced.", self._worker.stage.pool)
            os._exit(1)
        if self._calls.may_keep_spares and await transport.is_stopping(self._worker.channel.address):
            self._calls.keep_no_spares()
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
