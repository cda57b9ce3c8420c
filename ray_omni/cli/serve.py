"""Run the service on this machine."""

import argparse
import gc
import os

from ray_omni.cli.options import add_model, local_args
from ray_omni.proxy import PROXY_ENVIRONMENT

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
    # It also warns of a proxy that takes over 5 s to start, as one does on a busy machine.
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",
    # Serve's controller calls a deprecated function of Ray's.
    "PYTHONWARNINGS": "ignore:This API is deprecated",
    **PROXY_ENVIRONMENT,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument(
        "--host", default="127.0.0.1", help="other machines also need RAY_OMNI_API_KEY or allow_anonymous=true"
    )
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--metrics-port", type=int, help="where Prometheus can scrape")


def run(options: argparse.Namespace) -> None:
    args = local_args(options)
    for name, value in _RAY_VARIABLES.items():
        os.environ.setdefault(name, value)
    gc.set_threshold(100_000)  # This process does little but import, which makes many objects and no garbage.
    from ray_omni.launcher import serve_until_stopped  # Ray reads the environment as it is imported.

    serve_until_stopped(args, options.host, options.port, options.metrics_port)
