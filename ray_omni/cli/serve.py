"""Run the service on this machine."""

import argparse
import gc
import os

from ray_omni.cli.options import add_model, local_args, say
from ray_omni.cluster.listening import bind, handing_out

#: Defaults for the private cluster.
_RAY_VARIABLES = {
    # At Ray's 15, any other process would starve the stages.
    "RAY_worker_niceness": "0",
    # Only the dashboard reads these events.
    "RAY_task_events_report_interval_ms": "0",
    # The replicas' own lines say who they are and when they are ready.
    "RAY_DISABLE_WORKER_LOG_PREFIX": "1",
    "RAY_DEDUP_LOGS_ALLOW_REGEX": r"^\d{4}-",
    # Serve warns of any replica that is slow to load.
    "RAY_DEDUP_LOGS_SKIP_REGEX": "Failed to get queue length",
    "RAY_SERVE_SLOW_STARTUP_WARNING_PERIOD_S": "3600",
    # Serve's controller calls a deprecated function of Ray's.
    "PYTHONWARNINGS": "ignore:This API is deprecated",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument(
        "--host", default="127.0.0.1", help="other machines also need RAY_OMNI_API_KEY or allow_anonymous=true"
    )
    parser.add_argument("--port", type=int, default=8000)
    ways = parser.add_mutually_exclusive_group()
    ways.add_argument("--metrics-port", type=int, help="where Prometheus can scrape")
    ways.add_argument(
        "--in-process", action="store_true", help="use no Ray: it starts sooner in less memory, but survives no crash"
    )


def run(options: argparse.Namespace) -> None:
    args = local_args(options)
    for name, value in _RAY_VARIABLES.items():
        os.environ.setdefault(name, value)
    gc.set_threshold(100_000)  # This process does little but import, which makes many objects and no garbage.
    bound = bind(options.host, options.port, "--port")
    args = {**args, "ingress.host": options.host, "ingress.port": options.port}

    # The imports are late because they take seconds, and Ray reads the environment as it is imported.
    # A model that is not served is refused first, so that the user need not wait for Ray's.
    from ray_omni.config import parse_config
    from ray_omni.models.registry import pin_revisions

    config = parse_config(args)
    say(f"Reading {config.model}...")
    config = pin_revisions(config)
    if options.in_process:
        from ray_omni.cli.in_process import serve_in_process

        serve_in_process(config, bound)
        return
    from ray_omni.cli.launch import serve_until_stopped

    with handing_out(bound):
        serve_until_stopped(args, config, options.host, options.port, options.metrics_port)
