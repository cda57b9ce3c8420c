"""From `ray-omni serve` to its "Ready" line, with the weights fetched and the kernels compiled."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from bench.comparison import Comparison, Setup, Side
from bench.servers import running

#: `python -c` imports the package from the checkout that it runs in, and the workers follow PYTHONPATH.
_SERVE = [sys.executable, "-c", "from ray_omni.cli import main; main()", "serve", "deployments/cpu.yaml"]


def launch(setup: Setup) -> Iterator[Comparison]:
    """The baseline is another checkout, if one is given. The two take turns, after a first start that is not timed."""
    checkouts = [Path(__file__).parents[1], *filter(None, [setup.checkout])]
    rounds = [list(map(_start, checkouts)) for _ in range(1 + setup.rounds)][1:]
    sides = [Side(name, list(own)) for name, own in zip(["this", "baseline"], zip(*rounds, strict=True), strict=False)]
    yield Comparison("Launch to ready, the CPU default", sides[0], sides[1] if setup.checkout else None)


def _start(checkout: Path) -> dict[str, float]:
    began = time.perf_counter()
    environment = os.environ | {"PYTHONPATH": str(checkout.resolve())}
    with running(_SERVE, lambda url, log: "Ready at" in log, cwd=checkout, env=environment) as server:
        measures = {"ready_s": time.perf_counter() - began, "cpu_s": 0.0}
        for process in [server.process, *server.process.children(recursive=True)]:
            with suppress(psutil.Error):
                measures["cpu_s"] += sum(process.cpu_times()[:4])
    return measures
