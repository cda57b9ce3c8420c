"""From `ray-omni serve` to its "Ready" line, with the weights fetched and the kernels compiled."""

import time
from collections.abc import Iterator
from pathlib import Path

from bench.comparison import Comparison, Setup, Side
from bench.servers import cpu_default


def launch(setup: Setup) -> Iterator[Comparison]:
    """The baseline is another checkout, if one is given. The two take turns, after a first start that is not timed."""
    checkouts = [Path(__file__).parents[1], *filter(None, [setup.checkout])]
    rounds = [list(map(_start, checkouts)) for _ in range(1 + setup.rounds)][1:]
    sides = [Side(name, list(own)) for name, own in zip(["this", "baseline"], zip(*rounds, strict=True), strict=False)]
    yield Comparison("Launch to ready, the CPU default", sides[0], sides[1] if setup.checkout else None)


def _start(checkout: Path) -> dict[str, float]:
    began = time.perf_counter()
    with cpu_default(checkout=checkout) as server:
        return {"ready_s": time.perf_counter() - began, "cpu_s": server.cpu_seconds()}
