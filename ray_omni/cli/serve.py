"""Run the service on this machine."""

import argparse

from ray_omni.cli.options import add_model, local_args


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--metrics-port", type=int, help="where Prometheus can scrape")


def run(options: argparse.Namespace) -> None:
    args = local_args(options)
    from ray_omni.launcher import serve_until_stopped  # Ray reads the environment as it is imported.

    serve_until_stopped(args, options.host, options.port, options.metrics_port)
