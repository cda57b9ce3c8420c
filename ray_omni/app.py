"""The Serve application: `serve run ray_omni.app:build model=ID_OR_FOLDER`."""

import asyncio
import logging
import pkgutil
import sys
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing, suppress
from typing import Any

import torch
from ray import serve
from ray.serve.handle import DeploymentHandle

from ray_omni.api import create_app
from ray_omni.api.server import SWITCH_INTERVAL_S, HttpServer
from ray_omni.cluster import transport
from ray_omni.cluster.call_store import ClusterCallStore
from ray_omni.cluster.deployments import bind_pool, deployment, deployment_options
from ray_omni.cluster.garbage import Sweeper
from ray_omni.cluster.listening import listening_socket
from ray_omni.cluster.logs import configure_logging
from ray_omni.cluster.metrics import IngressMetrics
from ray_omni.cluster.periodic import repeat
from ray_omni.cluster.pieces import InboxAddress, open_inbox
from ray_omni.cluster.pinning import actor_options
from ray_omni.cluster.planner import plan_on_cluster
from ray_omni.cluster.replica_channel import open_channel
from ray_omni.cluster.replicas import ServeReplicas
from ray_omni.cluster.versions import version_of
from ray_omni.common.errors import ConfigError, OmniError
from ray_omni.config import Config, parse_config
from ray_omni.engines.torch import heap
from ray_omni.media.items import Audio
from ray_omni.models.registry import open_family, pin_revisions
from ray_omni.parts.family import Recipe
from ray_omni.pipeline.control.coordinator import Coordinator
from ray_omni.pipeline.protocol.events import Event, Reply, collect
from ray_omni.pipeline.protocol.request import Request

__all__ = ["build"]

#: Serve must let far more calls in than `flow.max_requests`, or it would queue what should get a quick 429.
_SERVE_CALLS_PER_REQUEST = 32
#: Serve kills an ingress this long after its drain, which is time enough to end its streams with an error.
_AFTER_DRAIN_S = 4
#: How often the ingress gives freed memory back to the system.
_TRIM_PERIOD_S = 5


def _is_unexpected(record: logging.LogRecord) -> bool:
    """Serve logs a traceback for whatever a handle's call raises. The service has logged its own errors already."""
    return not (record.exc_info and isinstance(record.exc_info[1], OmniError))


@serve.ingress()
class Ingress:
    """The deployment that takes every request, over HTTP or by a handle. A handle can call its public methods."""

    async def __init__(  # type: ignore[misc]
        self, recipe: Recipe, config: Config, handles: Mapping[str, DeploymentHandle]
    ) -> None:
        torch.set_num_threads(1)
        sys.setswitchinterval(SWITCH_INTERVAL_S)
        heap.keep_no_large_buffer()
        configure_logging()
        logging.getLogger("ray.serve").addFilter(_is_unexpected)
        channel = open_channel(config.connector)
        self._config = config
        family = recipe(config)
        pools = [pool.id for pool in family.pools.values()]
        replicas = ServeReplicas(handles, family.pools, config.ingress.replicas.min)
        frontend = family.frontend()
        frontend.info = config.named(frontend.info)
        self._service = Coordinator(frontend, pools, config.flow, replicas, channel)
        self._metrics = IngressMetrics(self._service.pools)
        self._service.on_outcome = self._metrics.observe
        self._spans = None
        if config.otlp_traces_endpoint:
            # The import is late because it is slow, and most deployments never need it.
            from ray_omni.cluster.spans import SpanSender

            self._spans = SpanSender(config.otlp_traces_endpoint, frontend.info.name)
            self._service.trace = self._spans.trace
        self._turn_model = config.open_turn_model()
        if "audio" in self._service.info.inputs:
            self._turn_model.load()
        self._sweeper = Sweeper()
        self._duties = [asyncio.create_task(repeat(1, duty)) for duty in (self._tend, self._end_with_serve)]
        self._duties.append(asyncio.create_task(repeat(_TRIM_PERIOD_S, self._trim)))
        self._call_store = ClusterCallStore()
        self._server = None
        if config.ingress.port:
            server = HttpServer(self._create_app(echo_request_id=True), config.flow)
            await server.start(listening_socket(config.ingress.host, config.ingress.port))
            self._server = server

    def __serve_build_asgi_app__(self) -> Any:
        # Serve's proxy sends the request id back by itself.
        return self._create_app(echo_request_id=False)

    def _create_app(self, echo_request_id: bool) -> Any:
        return create_app(
            self._service,
            self._config,
            echo_request_id=echo_request_id,
            turn_model=self._turn_model,
            call_store=self._call_store,
        )

    def record_autoscaling_stats(self) -> dict[str, float]:
        admission = self._service.admission
        return {"requests": admission.in_flight, "call_load": admission.calls.load}

    async def generate(self, request: Request) -> Reply:
        return await collect(self._service.stream(request))

    async def stream(self, request: Request) -> AsyncGenerator[Event, None]:
        async with aclosing(self._service.stream(request)) as events:
            async for event in events:
                yield event

    async def _stream_open(self, request: Request) -> AsyncGenerator[Event | InboxAddress, None]:
        """Yield the address to which the caller sends more text, and then the events."""
        with open_inbox(self._service.channel.address) as (address, more):
            yield address
            async with aclosing(self._service.stream(request, more)) as events:
                async for event in events:
                    yield event

    async def transcribe(self, audio: Audio, language: str | None = None) -> str:
        return await self._service.transcribe(audio, language)

    async def status(self) -> dict[str, Any]:
        return await self._service.status() | self._turn_model.status()

    async def __del__(self) -> None:
        """Serve calls this once it has drained its own requests, and also if the replica failed to start."""
        if server := vars(self).get("_server"):
            await self._stop_listening(server)
        if spans := vars(self).get("_spans"):
            await spans.flush()

    async def _stop_listening(self, server: HttpServer) -> None:
        """Serve does not know of the requests that came by `ingress.port`, so they are waited for here."""
        server.is_leaving = True
        await asyncio.sleep(self._config.ingress.lame_duck_s)
        with suppress(TimeoutError):
            # `_end_with_serve` ends whatever outlasts the drain.
            async with asyncio.timeout(self._config.flow.drain_timeout_s + _AFTER_DRAIN_S):
                await server.drain()

    async def _trim(self) -> None:
        await asyncio.to_thread(heap.give_back)

    async def _drain(self) -> None:
        await self._service.drain(self._config.flow.drain_timeout_s)
        if self._spans:
            await self._spans.flush()

    async def _tend(self) -> None:
        """Collect garbage and update the metrics."""
        service = self._service
        self._sweeper.sweep_if_idle(service.in_flight, service.channel.counters["messages"])
        self._metrics.update(service.admission.status(), service.channel.counters, service.failovers)

    async def _end_with_serve(self) -> None:
        """Once Serve is stopping this replica, give its requests their time to drain, and then end them.

        Serve sends no new callers here meanwhile, so nobody needs to be refused.
        """
        if await transport.is_stopping(self._service.channel.address):
            if self._server:
                self._server.is_leaving = True
            await asyncio.sleep(self._config.ingress.lame_duck_s + self._config.flow.drain_timeout_s)
            await self._service.drain(0)


def build(args: Mapping[str, Any]) -> serve.Application:
    """Check the config against the model and the cluster, and bind the ingress to its stages."""
    config = parse_config(args)
    try:
        pkgutil.resolve_name(config.connector)
    except (ImportError, AttributeError) as error:
        raise ConfigError(f"connector: cannot import {config.connector}") from error
    config = pin_revisions(config)
    family = open_family(config)
    plan = plan_on_cluster(family, config.ingress)
    config = config.with_pool_key("gpus", plan.gpus(family))
    family = family.recipe()(config)
    family.check()
    # What is wrong with the model's files should fail here, and not in each replica.
    family.check_files()
    config.named(family.frontend().info)
    options = deployment_options(config.ingress, config.flow, "ray_omni.cluster.scaling:by_requests_and_calls")
    options["graceful_shutdown_timeout_s"] += config.ingress.lame_duck_s + _AFTER_DRAIN_S
    calls = _SERVE_CALLS_PER_REQUEST * config.flow.max_requests + 256
    ingress = deployment(Ingress, "ingress", config.ingress, version_of(family, "ingress"), calls, options)
    pools = {pool: bind_pool(family, pool, pinning) for pool, pinning in actor_options(plan).items()}
    return ingress.bind(family.recipe(), config, pools)
