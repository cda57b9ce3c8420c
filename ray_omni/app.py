"""The Serve application: `serve run ray_omni.app:build model=ID_OR_FOLDER`."""

import asyncio
import pkgutil
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any

import torch
from ray import serve
from ray.serve.handle import DeploymentHandle

from ray_omni.api import create_app
from ray_omni.cluster import placement, transport
from ray_omni.cluster.deployments import bind_stage, deployment_options
from ray_omni.cluster.garbage import Sweeper
from ray_omni.cluster.metrics import IngressMetrics
from ray_omni.cluster.replicas import ServeReplicas
from ray_omni.config import Config, parse_config
from ray_omni.models import family_class, open_family
from ray_omni.models.checkpoint import Checkpoint
from ray_omni.models.checks import check_settings
from ray_omni.pipeline.control.coordinator import Coordinator
from ray_omni.pipeline.control.routing import pool_names
from ray_omni.pipeline.errors import ConfigError
from ray_omni.pipeline.protocol.events import Event, Reply, collect
from ray_omni.pipeline.protocol.request import Audio, Request

__all__ = ["build"]

#: Serve must let far more calls in than `flow.max_requests`, or it would queue what should get a quick 429.
_SERVE_CALLS_PER_REQUEST = 32


@serve.ingress()
class Ingress:
    """Its public methods are the handle's."""

    async def __init__(self, config: Config, stages: Mapping[str, DeploymentHandle]) -> None:  # type: ignore[misc]
        torch.set_num_threads(1)
        channel = transport.open_channel(config.connector)
        self._config = config
        self._service = Coordinator(open_family(config), config, ServeReplicas(stages, config), channel)
        self._metrics = IngressMetrics(self._service.pools)
        self._service.on_outcome = self._metrics.observe
        self._tender = asyncio.create_task(self._tend())

    def __serve_build_asgi_app__(self) -> Any:
        # Serve's proxy sends the request id back by itself.
        return create_app(self._service, self._config, echo_request_id=False)

    async def generate(self, request: Request) -> Reply:
        return await collect(self._service.stream(request))

    async def stream(self, request: Request) -> AsyncGenerator[Event, None]:
        async with aclosing(self._service.stream(request)) as events:
            async for event in events:
                yield event

    async def transcribe(self, audio: Audio, language: str | None = None) -> str:
        return await self._service.transcribe(audio, language)

    async def status(self) -> dict[str, Any]:
        return await self._service.status()

    async def _tend(self) -> None:
        sweeper, service = Sweeper(), self._service
        while True:
            sweeper.sweep_if_idle(service.in_flight, service.channel.counters["messages"])
            self._metrics.update(service.in_flight, service.channel.counters, service.failovers)
            await asyncio.sleep(1)


def build(args: Mapping[str, Any]) -> serve.Application:
    """Check the config against the model and the cluster, and bind the ingress to its stages."""
    config = parse_config(args)
    try:
        pkgutil.resolve_name(config.connector)
    except (ImportError, AttributeError) as error:
        raise ConfigError(f"connector: cannot import {config.connector}") from error
    checkpoint = Checkpoint(config.model)
    family = family_class(checkpoint)
    pools = pool_names(family.stages_of(checkpoint), config)
    nodes, can_grow = placement.survey_cluster()
    config = placement.share_gpus(config, pools, family.gpu_shares, sum(node.get("GPU", 0) for node in nodes))
    check_settings(config)
    if not can_grow:
        placement.check_fit({"ingress": config.ingress, **{pool: config.pool(pool) for pool in pools}}, nodes)
    options = deployment_options(config.ingress, config.flow)
    calls = _SERVE_CALLS_PER_REQUEST * config.flow.max_requests + 256
    ingress: Any = serve.deployment(name="ingress", max_ongoing_requests=calls, **options)(Ingress)
    return ingress.bind(config, {pool: bind_stage(pool, config) for pool in pools})
