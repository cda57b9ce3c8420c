"""From `ray-omni serve` to its "Ready" line, with the weights fetched and the kernels compiled."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial

from bench.comparison import Comparison, Setup, Side
from bench.servers import Server, cpu_default


def launch(setup: Setup) -> Iterator[Comparison]:
    """The ways take turns, after a first start that is not timed. Another checkout joins them, if one is given."""
    ways = {"with Ray": cpu_default, "--in-process": partial(cpu_default, "--in-process")}
    if setup.checkout:
        ways["baseline"] = partial(cpu_default, checkout=setup.checkout)
    rounds = [{name: _start(way) for name, way in ways.items()} for _ in range(1 + setup.rounds)][1:]
    sides = {name: Side(name, [own[name] for own in rounds]) for name in ways}
    yield Comparison("Launch to ready, the CPU default", sides["--in-process"], sides["with Ray"])
    if setup.checkout:
        yield Comparison("The same, beside another checkout", sides["with Ray"], sides["baseline"])


def _start(way: Callable[[], AbstractContextManager[Server]]) -> dict[str, float]:
    began = time.perf_counter()
    with way() as server:
        return {"ready_s": time.perf_counter() - began, "cpu_s": server.cpu_seconds(), "memory_mb": server.memory_mb()}
