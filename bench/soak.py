"""python -m bench.soak: many requests with random kills, freezes, disconnects and slow readers.

It exits with 1 on any fault.
"""

import argparse
import os
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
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
#: Where replicas start too slowly for this, more requests are sent.
REQUESTS_PER_KILL = 200
#: A process's memory counts as flat if the second half of the soak adds less than this share of it.
FLAT = 0.03


class Left(Exception):
    pass


def client(service: Service, model: Path, expected: list[Reply], seed: int) -> str:
    dice = random.Random(seed)
    number = dice.randrange(len(REQUESTS))
    manner = dice.choices(["plain", "whole", "slow", "leaves"], [6, 1, 1, 2])[0]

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


def strike_at_random(service: Service, spared: set[int], done: threading.Event, strikes: Counter[str]) -> None:
    dice = random.Random(0)
    while not done.wait(dice.uniform(5, 15)):
        manner = dice.choices(["kill", "pair of kills", "freeze"], [2, 2, 1])[0]
        whole = [pids for pool in POOLS if len(pids := [replica["pid"] for replica in service.replicas(pool)]) == 2]
        if len(whole) < (count := 2 if manner == "pair of kills" else 1):
            continue
        victims = [pid for pids in dice.sample(whole, count) for pid in pids]
        for pid in set(victims) - spared:
            if manner == "freeze":
                os.kill(pid, signal.SIGSTOP)
                time.sleep(dice.uniform(2, 8))
                os.kill(pid, signal.SIGCONT)
            else:
                service.kill(pid)
                strikes["processes killed"] += 1
                time.sleep(dice.uniform(0, 0.5))
        strikes[manner] += 1


def memory_mb() -> dict[psutil.Process, float]:
    """The private memory of each of the cluster's processes."""
    found = {}
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            found[child] = child.memory_full_info().uss / 1e6
    return found


def is_flat(samples: list[dict[psutil.Process, float]]) -> bool:
    """Print the memory of the processes that lived through the soak, warm and after each quarter."""
    flat = True
    for process in sorted(set(samples[0]).intersection(*samples), key=lambda process: process.pid):
        sizes = [sample[process] for sample in samples]
        name = " ".join(Path(word).name for word in process.cmdline()[:3])
        grew = sizes[-1] - sizes[len(sizes) // 2] > max(FLAT * sizes[-1], 10)
        print(f"{name:<50.50}" + "".join(f"{size:7.0f}" for size in sizes) + " MB" + "  STILL RISING" * grew)
        flat &= not grew
    return flat


def soak(service: Service, model: Path, count: int) -> bool:
    expected = [ask(service.url, request) for request in REQUESTS]

    def run(seeds: range) -> Counter[str]:
        with ThreadPoolExecutor(CLIENTS) as threads:
            return Counter(threads.map(lambda seed: client(service, model, expected, seed), seeds))

    objects = stored_objects()
    run(range(-100, 0))
    # One replica of each stage lives through it all, so that a leak can show.
    spared = {service.replicas(pool)[0]["pid"] for pool in POOLS}
    samples = [memory_mb()]
    outcomes = Counter[str]()
    strikes = Counter[str]()
    done = threading.Event()
    with ThreadPoolExecutor(1) as threads:
        striker = threads.submit(strike_at_random, service, spared, done, strikes)
        try:
            for quarter in range(4):
                outcomes += run(range(quarter * count // 4, (quarter + 1) * count // 4))
                while strikes["processes killed"] < (quarter + 1) * count // 4 // REQUESTS_PER_KILL:
                    assert not striker.done(), striker.exception()
                    outcomes += run(range(outcomes.total() + count, outcomes.total() + count + 100))
                samples.append(memory_mb())
                print(f"{dict(outcomes)}, {dict(strikes)}", flush=True)
        finally:
            done.set()
        striker.result()
    print(f"near-ties: {len(near_ties)}, failovers: {service.failovers()}")
    flat = is_flat(samples) and spared <= {process.pid for process in samples[-1]}
    wait_until(service.is_healthy)
    try:
        wait_until(lambda: service.is_idle() and stored_objects() <= objects, 30)
    except AssertionError:
        print(f"Something is left.\n{service.status()}\n{memory_summary(line_wrap=False)}", file=sys.stderr)
        return False
    print("leases, requests in flight, KV blocks and stored objects are back at their start")
    return not outcomes["wrong or missing"] and service.failovers() > 0 and flat


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.soak", description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    count = parser.parse_args().requests
    with tempfile.TemporaryDirectory() as folder:
        model = write_qwen3(Path(folder))
        cluster = SharedCluster()
        try:
            passed = soak(cluster.deploy(model, stages={pool: {"replicas": 2} for pool in POOLS}), model, count)
        finally:
            cluster.close()
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
