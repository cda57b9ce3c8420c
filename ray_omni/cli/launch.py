"""What `ray-omni serve` does once the model is known to be served: start Ray, deploy, and wait for Ctrl-C."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ray
from ray import serve
from rich.console import Console

from ray_omni import Audio
from ray_omni.app import build
from ray_omni.cli.announce import FETCHING, STOPPING, say_ready, warn_of_refusals
from ray_omni.cli.options import say
from ray_omni.cluster.attach import advertised
from ray_omni.cluster.launcher import APP_NAME, start_cluster
from ray_omni.cluster.survey import this_machine
from ray_omni.config import Config
from ray_omni.models.registry import open_family
from ray_omni.parts.family import Family
from ray_omni.placement.plan_table import plan_table
from ray_omni.placement.planner import plan_on

#: How long the last bytes of a reply get to leave the ingress, before Ray is stopped.
_FLUSH_S = 0.5


def serve_until_stopped(
    args: Mapping[str, Any], config: Config, host: str, port: int, metrics_port: int | None
) -> None:
    """`config` is what `args` were parsed into, with its revisions pinned."""
    warn_of_refusals(host, config)
    family = _plan_for_this_machine(config)
    handle: Any = None
    try:
        _start_ray(family, metrics_port)
        say(FETCHING)
        family.download()
        say(f"Loading the stages: {', '.join(family.pools)}...")
        handle = serve.run(build({**args, "revisions": config.revisions}), name=APP_NAME)
        _warm_up(handle, family)
        with advertised(port):
            say_ready(family, host, port)
            threading.Event().wait()
    except KeyboardInterrupt:
        if handle:
            _drain(handle)
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        ray.shutdown()


def _plan_for_this_machine(config: Config) -> Family:
    """Refuse whatever would fail later, while that is still quick. Shows the plan if it uses any GPU."""
    family = open_family(config)
    plan = plan_on(family, config.ingress, [this_machine()])
    family = family.with_gpus(plan.gpus(family))
    family.check()
    family.check_files()
    if any(assignment.cards for assignment in plan.assignments):
        Console(stderr=True, width=120, markup=False).print(plan_table(plan, list(family.pools)))
    return family


def _start_ray(family: Family, metrics_port: int | None) -> None:
    say("Starting Ray...")
    if metrics_port:
        # Prometheus does not have this private cluster's token.
        os.environ.setdefault("RAY_AUTH_SKIP_METRICS", "1")
    # Starting Ray is mostly waiting for its processes, so the tokenizer is loaded and checked meanwhile.
    with ThreadPoolExecutor(1) as thread:
        frontend = thread.submit(family.frontend)
        start_cluster(metrics_port)
    frontend.result()
    # A shell starts a background job with SIGINT ignored.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.default_int_handler)


def _warm_up(handle: Any, family: Family) -> None:
    """The first request through each stage is slow, so it should not be a user's."""
    for request in family.warm_ups():
        method = handle.transcribe if isinstance(request, Audio) else handle.generate
        method.remote(request).result()


def _drain(handle: Any) -> None:
    """The application is not deleted, since new requests would then wait for an ingress, and get no 503."""
    with contextlib.suppress(KeyboardInterrupt):
        say(STOPPING)
        handle.broadcast("_drain").results(return_exceptions=True)
        time.sleep(_FLUSH_S)
