"""What `ray-omni serve --in-process` does: load every stage here, and serve the same routes with no Ray."""

import asyncio
import logging
import signal
import socket
import sys
import threading
import time

import torch
import uvloop
from transformers.utils.logging import disable_progress_bar

from ray_omni.api import create_app
from ray_omni.api.server import SWITCH_INTERVAL_S, HttpServer
from ray_omni.cli.announce import FETCHING, STOPPING, say_ready, warn_of_refusals
from ray_omni.cli.options import CommandError, say
from ray_omni.cluster.garbage import Sweeper
from ray_omni.cluster.logs import configure_logging
from ray_omni.common.errors import ConfigError
from ray_omni.config import Config, IngressSettings
from ray_omni.engines.torch import heap
from ray_omni.kernels import load_kernels
from ray_omni.media.items import Audio
from ray_omni.models.registry import open_family
from ray_omni.parts.family import Family
from ray_omni.pipeline.control.frontend import Frontend
from ray_omni.pipeline.local import LocalPipeline
from ray_omni.pipeline.settings import Placement, Pool
from ray_omni.pipeline.worker.stage import Stage

logger = logging.getLogger("ray_omni")

#: These keys place replicas or pass tensors between them. Each must be left at its default.
_CLUSTER_KEYS = {*Placement.model_fields, "gpus", "lame_duck_s", "connector"}
_CPU = torch.device("cpu")
_WATCH_PERIOD_S = 0.5
#: How long the last bytes of a reply get to leave, once its request has ended.
_FLUSH_S = 0.5


def serve_in_process(config: Config, bound: socket.socket) -> None:
    family = open_family(config)
    refuse_cluster_keys(family, config)
    family = family.with_gpus({pool.id: 0 for pool in family.pools.values()})
    family.check()
    family.check_files()
    warn_of_refusals(config.ingress.host, config)
    say("All stages run in this process, on the CPU. If one crashes, the server stops and its requests are lost.")
    say(FETCHING)
    # A first start compiles the kernels while it waits for the weights.
    threading.Thread(target=load_kernels, args=(_CPU, torch.float32), daemon=True).start()
    family.download()
    say(f"Loading the stages: {', '.join(family.pools)}...")
    configure_logging()
    disable_progress_bar()
    frontend = family.frontend()
    frontend.info = config.named(frontend.info)
    stages = [_load(family, pool) for pool in family.pools]
    heap.after_loading()
    # The routes' own threads get one core each. A stage's thread sets its own number.
    torch.set_num_threads(1)
    sys.setswitchinterval(SWITCH_INTERVAL_S)
    uvloop.run(_serve(frontend, stages, family, config, bound))


def refuse_cluster_keys(family: Family, config: Config) -> None:
    blocks: dict[str, tuple[Config | Placement, Config | Placement]] = {
        "": (config, Config(model=config.model)),
        "ingress.": (config.ingress, IngressSettings()),
    }
    blocks |= {f"{pool.id.config_key}.": (pool.settings, Pool()) for pool in family.pools.values()}
    for prefix, (block, defaults) in blocks.items():
        for key in sorted(_CLUSTER_KEYS & block.model_fields_set):
            value = getattr(block, key)
            if value and value != getattr(defaults, key):
                raise ConfigError(f"{prefix}{key}: it needs Ray, so leave out either this key or --in-process")


def _load(family: Family, pool: str) -> Stage:
    started = time.monotonic()
    threads = family.pools[pool].threads_here()
    torch.set_num_threads(threads)
    stage = family.build_stage(pool, _CPU, threads)
    logger.info("The %s is ready on cpu, and took %.0f s to load.", pool, time.monotonic() - started)
    return stage


async def _serve(frontend: Frontend, stages: list[Stage], family: Family, config: Config, bound: socket.socket) -> None:
    pipeline = LocalPipeline(frontend, config.flow, stages)
    for name, worker in pipeline.workers.items():
        worker.start(family.pools[name].threads_here())
    spans = None
    try:
        turn_model = config.open_turn_model()
        if "audio" in pipeline.info.inputs:
            turn_model.load()
        # The first request through each stage is slow, so it should not be a user's.
        for request in family.warm_ups():
            await (pipeline.transcribe(request) if isinstance(request, Audio) else pipeline.generate(request))
        if config.otlp_traces_endpoint:
            from ray_omni.cluster.spans import SpanSender

            spans = SpanSender(config.otlp_traces_endpoint, pipeline.info.name)
            pipeline.trace = spans.trace
        server = HttpServer(create_app(pipeline, config, turn_model=turn_model), config.flow)
        await server.start(bound)
        stopping = _on_first_signal()
        say_ready(family, config.ingress.host, bound.getsockname()[1])
        await _watch(pipeline, config, stopping)
        say(STOPPING)
        server.is_leaving = True
        await pipeline.drain(config.flow.drain_timeout_s)
        await asyncio.sleep(_FLUSH_S)
    finally:
        pipeline.stop()
        if spans:
            await spans.flush()


def _on_first_signal() -> asyncio.Event:
    """An event that Ctrl-C or SIGTERM sets. A second signal ends the process."""
    loop = asyncio.get_running_loop()
    stopping = asyncio.Event()
    signals = (signal.SIGINT, signal.SIGTERM)

    def stop() -> None:
        stopping.set()
        for number in signals:
            signal.signal(number, signal.SIG_DFL)

    for number in signals:
        loop.add_signal_handler(number, stop)
    return stopping


async def _watch(pipeline: LocalPipeline, config: Config, stopping: asyncio.Event) -> None:
    """Return when asked to stop. A broken stage cannot be replaced here, so it ends the server, for a restart."""
    sweeper = Sweeper()
    while not stopping.is_set():
        await asyncio.sleep(_WATCH_PERIOD_S)
        for name, worker in pipeline.workers.items():
            if worker.fault or worker.seconds_in_turn() > config.flow.step_timeout_s:
                raise CommandError(f"the {name} is broken or stuck, so the server has stopped")
        if sweeper.sweep_if_idle(pipeline.in_flight, pipeline.channel.counters["messages"]):
            await asyncio.to_thread(heap.give_back)
