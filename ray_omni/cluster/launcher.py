"""Starts a private Ray cluster on this machine, with Serve on it."""

import logging

import ray
from ray import serve

from ray_omni.cluster import ray_internals

APP_NAME = "omni"


def start_cluster(host: str, port: int, metrics_port: int | None = None, address: str = "local") -> None:
    """Call `environment.stay_local` first. With an `address`, it joins that cluster and starts only Serve."""
    options = ray_internals.launch_options(metrics_port)
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.WARNING)
    ray.init(address=address, logging_level=logging.ERROR, **options)
    serve.start(
        proxy_location="HeadOnly",
        http_options={"host": host, "port": port},
        logging_config={"log_level": "WARNING", "enable_access_log": False},
    )
