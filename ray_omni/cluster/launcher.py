"""Starts a private Ray cluster on this machine, with Serve on it."""

import logging

import ray
from ray import serve

from ray_omni.cluster import ray_internals

APP_NAME = "omni"


def start_cluster(metrics_port: int | None = None, address: str = "local", proxy_port: int | None = None) -> None:
    """Call `environment.stay_local` first. With an `address`, it joins that cluster and starts only Serve.

    Serve's proxy is started only with a `proxy_port`, and listens on loopback.
    """
    options = ray_internals.launch_options(metrics_port)
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.WARNING)
    ray.init(address=address, logging_level=logging.ERROR, **options)
    serve.start(
        proxy_location="HeadOnly" if proxy_port else "Disabled",
        http_options={"host": "127.0.0.1", "port": proxy_port} if proxy_port else None,
        logging_config={"log_level": "WARNING", "enable_access_log": False},
    )
