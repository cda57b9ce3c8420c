"""python -m bench.soak: many requests with random kills, disconnects and slow readers. Exits 1 on any fault."""

import argparse
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from ray._private.internal_api import memory_summary

from ray_omni import Reply
from tests.support.checkpoints import write_qwen3
from tests.support.cluster import Service, SharedCluster, stored_objects, wait_until
from tests.support.equality import assert_equal, near_ties
from tests.support.samples import varied
from tests.support.wire import ask

POOLS = ("thinker", "talker", "vocoder")
REQUESTS = varied(40)
CLIENTS = 8


class Left(Exception):
    pass


def client(service: Service, model: Path, expected: list[Reply], seed: int) -> str:
    dice = random.Random(seed)
    number, manner = dice.randrange(len(REQUESTS)), dice.choices(["plain", "whole", "slow", "leaves"], [6, 1, 1, 2])[0]

    def on_chunk(chunk: object) -> None:
        if manner == "slow":
            time.sleep(0.1)
        elif manner == "leaves" and dice.random() < 0.4:
            raise Left

    try:
        assert_equal(
            model,
            REQUESTS[number],
            ask(service.url, REQUESTS[number], stream=manner != "whole", on_chunk=on_chunk),
            expected[number],
        )
    except Left:
        return "left"
    except Exception as error:
        print(f"request {seed}: {error!r}", file=sys.stderr)
        return "wrong or missing"
    return "right"


def kill_at_random(service: Service, done: threading.Event, kills: Counter[str]) -> None:
    dice = random.Random(0)
    while not done.wait(dice.uniform(1, 4)):
        pool = dice.choice(POOLS)
        if len(replicas := service.replicas(pool)) == 2:
            service.kill(dice.choice(replicas)["pid"])
            kills[pool] += 1
            wait_until(lambda: time.sleep(1) or service.is_healthy(), 300)


def memory_mb() -> float:
    """The private memory of all the cluster's processes."""
    children = [child for child in psutil.Process().children(recursive=True) if child.status() != psutil.STATUS_ZOMBIE]
    return sum(child.memory_full_info().uss for child in children) / 1e6


def soak(service: Service, model: Path, count: int) -> bool:
    expected = [ask(service.url, request) for request in REQUESTS]

    def run(seeds: range) -> Counter[str]:
        with ThreadPoolExecutor(CLIENTS) as threads:
            return Counter(threads.map(lambda seed: client(service, model, expected, seed), seeds))

    objects = stored_objects()
    run(range(-100, 0))
    warm, kills, done = memory_mb(), Counter[str](), threading.Event()
    with ThreadPoolExecutor(1) as threads:
        killer = threads.submit(kill_at_random, service, done, kills)
        try:
            outcomes = run(range(count))
        finally:
            done.set()
        killer.result()
    print(f"outcomes: {dict(outcomes)}, of which near-ties: {len(near_ties)}")
    print(f"kills: {dict(kills)}, failovers: {service.failovers()}")
    try:
        wait_until(lambda: service.is_idle() and stored_objects() <= objects, 30)
    except AssertionError:
        print(f"Something is left.\n{service.status()}\n{memory_summary(line_wrap=False)}", file=sys.stderr)
        return False
    after = memory_mb()
    print("leases, requests in flight, KV blocks and stored objects are back at their start")
    print(f"memory: {warm:.0f} MB warm, {after:.0f} MB after ({after / warm - 1:+.1%})")
    return not outcomes["wrong or missing"] and service.failovers() > 0 and after <= 1.1 * warm


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.soak", description=__doc__)
    parser.add_argument("--requests", type=int, default=1000)
    count = parser.parse_args().requests
    with tempfile.TemporaryDirectory() as folder:
        model, cluster = write_qwen3(Path(folder)), SharedCluster()
        try:
            passed = soak(cluster.deploy(model, stages={pool: {"replicas": 2} for pool in POOLS}), model, count)
        finally:
            cluster.close()
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
