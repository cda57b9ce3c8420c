"""`ray-omni serve`: a private Ray cluster on this machine, with the application on it, until Ctrl-C."""

import contextlib
import json
import logging
import os
import shutil
import signal
import socket
import sys
import threading
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import ray
from ray import serve
from rich.console import Console

from ray_omni import Audio, Message, Request, Sampling
from ray_omni.api.access import HOW_TO_SERVE_OTHERS, configured_key, is_loopback
from ray_omni.app import build
from ray_omni.cluster.plan_table import plan_table
from ray_omni.cluster.planner import plan_on
from ray_omni.cluster.private import advertised
from ray_omni.cluster.survey import this_machine
from ray_omni.config import Config, parse_config
from ray_omni.models import open_family, pin_revisions
from ray_omni.pipeline.control.service import ModelInfo
from ray_omni.pipeline.errors import ConfigError

APP_NAME = "omni"
#: For the last bytes to pass through Serve's proxy.
_FLUSH_S = 0.5
_VOICE_EXAMPLES = {
    "VoiceDesign": {"instructions": "A calm, low voice."},
    "Base": {"ref_audio": "URL OR BASE64 OF A CLIP", "ref_text": "WHAT IS SAID IN IT"},
}


def start_cluster(host: str, port: int, **ray_options: Any) -> None:
    """Call `environment.stay_local` first."""
    # Even with the dashboard off, Ray starts its process, which asks cloud metadata addresses where it runs. Given a
    # port that cannot exist, Ray logs the error and goes on without that process.
    options: dict[str, Any] = {"address": "local", "include_dashboard": False, "dashboard_port": -1}
    options |= {"logging_level": "ERROR"} | ray_options
    logging.getLogger("ray._private.services").addFilter(lambda record: not isinstance(record.msg, OverflowError))
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.WARNING)
    ray.init(**options)
    serve.start(
        proxy_location="HeadOnly",
        http_options={"host": host, "port": port},
        logging_config={"log_level": "WARNING", "enable_access_log": False},
    )


def serve_until_stopped(args: Mapping[str, Any], host: str, port: int, metrics_port: int | None) -> None:
    config = parse_config(args)
    warn_of_refusals(host, config)
    _check_port(host, port)
    _say(f"Reading {config.model}...")
    config = pin_revisions(config)
    family = open_family(config)
    plan = plan_on(family, config.ingress, [this_machine()])
    family = type(family)(config.with_pool_key("gpus", plan.gpus(family)))
    family.check()
    family.check_files()
    if any(seat.cards for seat in plan.seats):
        Console(stderr=True, width=120, markup=False).print(plan_table(plan, list(family.pools)))
    _say("Starting Ray...")
    if metrics_port:
        # Prometheus does not have this private cluster's token.
        os.environ.setdefault("RAY_AUTH_SKIP_METRICS", "1")
    handle: Any = None
    try:
        # Starting Ray is mostly waiting for its processes, so the tokenizer loads meanwhile.
        with ThreadPoolExecutor(1) as thread:
            frontend = thread.submit(family.frontend)
            start_cluster(host, port, _metrics_export_port=metrics_port)
        info = frontend.result().info
        # A shell starts a background job with SIGINT ignored.
        for stop in signal.SIGINT, signal.SIGTERM:
            signal.signal(stop, signal.default_int_handler)
        _say("Fetching the weights, unless they are here already...")
        family.download()
        _say(f"Loading the stages: {', '.join(family.pools)}...")
        handle = serve.run(build({**args, "revisions": config.revisions}), name=APP_NAME)
        _warm_up(handle, info)
        url = own_url(host, port)
        with advertised(port):
            _say(
                f"\nReady at {url}. Open it in a browser, point an OpenAI client at {url}/v1, or try:\n\n"
                f"  {_example(info, url, port)}\n\nCtrl-C stops it."
            )
            threading.Event().wait()
    except KeyboardInterrupt:
        with contextlib.suppress(KeyboardInterrupt):
            # Not by deleting the application, since Serve would answer new requests with a 404 meanwhile.
            if handle:
                _say("\nStopping once the running requests have ended. Ctrl-C again stops at once.")
                handle.broadcast("_drain").results(return_exceptions=True)
                time.sleep(_FLUSH_S)
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        ray.shutdown()


def warn_of_refusals(host: str, config: Config) -> None:
    """Whoever listens beyond loopback expects other machines to be served, and should learn at once if they are not."""
    if not (is_loopback(host) or configured_key() or config.allow_anonymous):
        _say(f"This server has no API key, so it answers only on localhost, despite --host. {HOW_TO_SERVE_OTHERS}")


def own_url(host: str, port: int) -> str:
    """Where this machine reaches a server that listens on `host`. A server with no key refuses the name 0.0.0.0."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _warm_up(handle: Any, info: ModelInfo) -> None:
    """The first request through each stage is slow, so it should not be a user's."""
    brief: dict[str, Any] = {"thinker": Sampling(max_tokens=4), "talker": Sampling(max_tokens=8)}
    if "chat" in info.abilities:
        handle.generate.remote(Request([Message("user", "Hello")], speak=bool(info.voices), **brief)).result()
    elif "speech" in info.abilities:
        voice: dict[str, Any] = {"instructions": "A calm voice."}
        if info.task_type == "Base":
            voice |= {"ref_audio": Audio(np.sin(np.arange(24_000) / 8), 24_000), "ref_text": "Ah."}
        handle.generate.remote(Request(say="Hello", speak=True, **brief, **voice)).result()
    if info.reads_transcripts or not info.abilities & {"chat", "speech"}:
        handle.transcribe.remote(Audio(np.sin(np.arange(8000) / 8), 16_000)).result()


def _example(info: ModelInfo, url: str, port: int) -> str:
    if "chat" in info.abilities:
        command = "ray-omni" if shutil.which("ray-omni") == sys.argv[0] else sys.argv[0]
        options = (" --out answer.wav" if info.voices else "") + ("" if port == 8000 else f" --url {url}")
        return f'{command} chat "Why is the sky blue?"{options}'
    if "speech" in info.abilities:
        body = {"input": "Hello there."} | _VOICE_EXAMPLES.get(info.task_type, {})
        return f"curl {url}/v1/audio/speech -d '{json.dumps(body)}' -o hello.mp3"
    return f"curl {url}/v1/audio/transcriptions -F file=@recording.wav"


def _check_port(host: str, port: int) -> None:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        raise ConfigError(f"--port: cannot listen on {host}:{port} ({error.strerror})") from None


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
