"""What a scenario reports, and how a server under load is measured."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bench.servers import Server
from ray_omni import load


@dataclass
class Side:
    name: str
    #: For each round, its measures.
    rounds: list[dict[str, float]]
    details: dict[str, Any] = field(default_factory=dict)


@dataclass
class Comparison:
    title: str
    ours: Side
    baseline: Side | None


@dataclass
class Setup:
    folder: Path
    rounds: int
    #: Another checkout of this project, for a scenario that compares with one.
    checkout: Path | None = None

    def questions(self, round_: int, count: int, group: int = 0) -> list[str]:
        """Each load level has its own questions, or the prefix cache would know them from the level before."""
        return [load.question(1000 * (group + 1) + count * round_ + n) for n in range(count)]


def medians(run: load.Run) -> dict[str, float]:
    return {name: value["median"] if isinstance(value, dict) else value for name, value in run.summary().items()}


def _totals(server: Server) -> Counter[str]:
    status = server.status()
    totals = Counter[str]()
    reports = [(pool, report) for pool, stage in status["stages"].items() for report in stage["replicas"]]
    for pool, report in [*reports, ("ingress", status["ingress"])]:
        wanted = ("busy_s", "steps", "preemptions", "messages", "inline_bytes", "stored_bytes", "send_s", "receive_s")
        totals.update({f"{pool}.{key}": value for key, value in (report | report["link"]).items() if key in wanted})
    return totals


def under_load(
    name: str, server: Server, setup: Setup, count: int, body: Callable[[str], dict], ours: bool = True
) -> Side:
    def run(round_: int) -> load.Run:
        bodies = list(map(body, setup.questions(round_, count, count)))
        made = load.run(server.url, bodies, count)
        assert all(trace.tokens == bodies[0]["max_tokens"] for trace in made.traces), "an answer has another length"
        return made

    details: dict[str, Any] = {"peak_memory_mb": server.peak_memory_mb(lambda: run(setup.rounds))}
    before = _totals(server) if ours else Counter()
    rounds = [medians(run(round_)) for round_ in range(setup.rounds)]
    if ours:
        details["per_round"] = {key: value / setup.rounds for key, value in sorted((_totals(server) - before).items())}
    return Side(name, rounds, details)
