"""make gpu-check: plans, verifies, benchmarks and kills a stage on this machine, and writes one report.

It runs every step even if some fail, and then exits with 1. Nothing is sent anywhere.
"""

import argparse
import asyncio
import json
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from importlib import metadata
from itertools import pairwise
from pathlib import Path
from typing import Any

import httpx

from bench import servers
from bench.rehearsal.step_times import STEP_COSTS
from ray_omni import load
from ray_omni.engines.footprint import GIB

_DEFAULT_MODEL = "Qwen/Qwen2.5-Omni-3B"
#: Between them, these have every part that has trained weights on the hub: Parakeet and Kokoro, then Whisper
#: and Piper, each pair with a chat model.
_TRAINED_CONFIGS = [
    [str(Path(__file__).parents[1] / "deployments/parakeet_kokoro.yaml")],
    ["HuggingFaceTB/SmolVLM-256M-Instruct"],
]
_SENTENCE = "The quick brown fox jumps over the lazy dog."
_PACKAGES = {"ray-omni", "ray", "torch", "triton", "transformers", "vllm"}
_COMMAND = Path(sys.executable).with_name("ray-omni")
#: A first start may download 70 GB.
_START_TIMEOUT_S = 3 * 3600


def output_of(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        raise RuntimeError(f"It exited with {done.returncode}:\n{done.stdout[-20_000:]}")
    return done.stdout[-20_000:]


def cards(*fields: str) -> str:
    if not shutil.which("nvidia-smi"):
        return "There is no nvidia-smi here.\n"
    return output_of("nvidia-smi", f"--query-gpu=index,{','.join(fields)}", "--format=csv")


def machine() -> str:
    found = {own.name.lower().replace("_", "-"): own.version for own in metadata.distributions()}
    versions = ", ".join(f"{name} {found[name]}" for name in sorted(_PACKAGES & found.keys()))
    described = f"{platform.platform()}, Python {platform.python_version()}, {os.cpu_count()} cores\n{versions}\n"
    return described + cards("name", "driver_version", "compute_cap", "memory.total", "memory.used")


def trained_parts(words: list[str]) -> str:
    """Compare the parts with their references. Then have the voice read a sentence, which the listener must hear."""
    report = output_of(_COMMAND, "verify", *words)
    with servers.running([_COMMAND, "serve", *words], lambda url, log: "Ready at" in log, _START_TIMEOUT_S) as server:
        with httpx.Client(base_url=f"{server.url}/v1/audio", timeout=300) as client:
            sound = client.post("speech", json={"input": _SENTENCE, "response_format": "wav"}).raise_for_status()
            heard = client.post("transcriptions", files={"file": ("speech.wav", sound.content)}).raise_for_status()
        replicas = {pool: stage["replicas"][0] for pool, stage in server.status()["stages"].items()}
    text = heard.json()["text"]
    report += f"Heard: {text}\n" + "".join(
        f"The {pool} ran on {own['device']}, with fallbacks: {own.get('fallbacks') or 'none'}\n"
        for pool, own in replicas.items()
    )
    if _words_of(text) != _words_of(_SENTENCE) or any(own.get("fallbacks") for own in replicas.values()):
        raise RuntimeError(report)
    return report


def _words_of(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


def step_times(before: dict[str, Any], after: dict[str, Any]) -> Iterator[str]:
    """Each stage's mean step between two readings of `/v1/status`, beside what the rehearsal takes for Qwen3-Omni."""
    costs = STEP_COSTS["omni"]
    for pool, stage in after["stages"].items():
        earlier = before["stages"][pool]["replicas"]
        busy_s, steps, requests = (
            sum(own.get(name, 0) for own in stage["replicas"]) - sum(own.get(name, 0) for own in earlier)
            for name in ("busy_s", "steps", "stepped_requests")
        )
        if not steps:
            continue
        batch = round(requests / steps)
        line = f"  {pool}: {1000 * busy_s / steps:.1f} ms a step, for {batch} requests"
        if pool in costs:
            names = (pool, "predictor") if pool == "talker" else (pool,)
            estimate = sum(costs[name].seconds(batch) for name in names)
            line += f" (the rehearsal's Qwen3-Omni on an H100, for one token or frame each: {1000 * estimate:.1f} ms)"
        yield line


class Check:
    def __init__(self, words: list[str], concurrencies: list[int], stack: ExitStack, checks_parts: bool) -> None:
        self._checks_parts = checks_parts
        self._plan = ""
        self._words = words
        self._concurrencies = concurrencies
        self._stack = stack
        self._server: servers.Server | None = None

    def steps(self) -> dict[str, Callable[[], str]]:
        steps = {
            "Machine": machine,
            "Plan": self.plan,
            "Kernels": lambda: output_of(sys.executable, "-m", "bench.gpu", "--tests-only"),
            "Verify": lambda: output_of(_COMMAND, "verify", *self._words),
            "Start": self.start,
            "Benchmark": self.benchmark,
            "Memory after the benchmark": self.memory,
            "Crash": self.crash,
            "Status": lambda: json.dumps(self.server.status()["stages"], indent=1),
        }
        if self._checks_parts:
            steps |= {f"Trained parts of {Path(own[0]).name}": partial(self.parts, own) for own in _TRAINED_CONFIGS}
        return {name: step for name, step in steps.items() if name != "Kernels" or shutil.which("nvidia-smi")}

    @property
    def server(self) -> servers.Server:
        if not self._server:
            raise RuntimeError("The server did not start.")
        return self._server

    def plan(self) -> str:
        self._plan = output_of(_COMMAND, "plan", *self._words)
        return self._plan

    def memory(self) -> str:
        """The plan again, and what was really taken. A thinker on vLLM shows only in its card's total."""
        lines = [self._plan]
        for pool, stage in self.server.status()["stages"].items():
            peaks = [own["gpu_peak_bytes"] for own in stage["replicas"] if own.get("gpu_peak_bytes")]
            lines += [f"The {pool} has reserved at most {peak / GIB:.2f} GiB, besides its context." for peak in peaks]
        return "\n".join([*lines, cards("memory.used", "memory.total")])

    def parts(self, words: list[str]) -> str:
        self._stack.close()  # The first server's memory is needed.
        return trained_parts(words)

    def start(self) -> str:
        started = time.monotonic()
        logs = [""]

        def is_ready(url: str, log: str) -> bool:
            logs[0] = log
            return "Ready at" in log

        self._server = self._stack.enter_context(
            servers.running([_COMMAND, "serve", *self._words], is_ready, _START_TIMEOUT_S)
        )
        return f"{logs[0][-20_000:]}\nIt took {time.monotonic() - started:.0f} s.\n{cards('memory.used')}"

    def benchmark(self) -> str:
        lines = []
        for count in self._concurrencies:
            bodies = [self._body(100 * count + n, tokens=32, frames=50) for n in range(max(2 * count, 4))]
            before = self.server.status()
            found = load.run(self.server.url, bodies, count).summary()
            medians = {name: own["median"] if isinstance(own, dict) else own for name, own in found.items()}
            lines.append(f"{count} at once: " + ", ".join(f"{name} {own:.3f}" for name, own in medians.items()))
            lines += step_times(before, self.server.status())
        return "\n".join(lines)

    def crash(self) -> str:
        body = self._body(0, tokens=128, frames=1000)
        before = self._failovers()
        (whole,) = load.run(self.server.url, [body], 1).traces
        pool = "talker" if "talker" in self.server.status()["stages"] else "thinker"

        async def ask_and_kill() -> load.Trace:
            async with load.open_session() as session:
                call = asyncio.create_task(load.trace_reply(session, self.server.url, body, trace := load.Trace()))
                while not (call.done() or (trace.audio if pool == "talker" else trace.text)):
                    await asyncio.wait([call], timeout=0.002)
                for pid in pids:
                    os.kill(pid, signal.SIGKILL)
                return await call

        pids = [replica["pid"] for replica in self.server.replicas(pool)]
        resumed = asyncio.run(ask_and_kill())
        sizes = [(own.tokens, round(sum(seconds for _, seconds in own.audio), 3)) for own in (whole, resumed)]
        if self._failovers() == before:
            raise RuntimeError(f"The {pool} had finished before it was killed, so nothing was tested.")
        if sizes[0] != sizes[1]:
            raise RuntimeError(f"Tokens and seconds of sound were {sizes[0]} with no crash, and {sizes[1]} with one.")
        arrivals = [arrival for arrival, _ in resumed.audio] or resumed.text
        pause = max(later - earlier for earlier, later in pairwise(arrivals))
        return f"The {pool} was killed. The stream paused for {pause:.1f} s, and came whole: {sizes[0][1]} s of sound."

    def _body(self, number: int, tokens: int, frames: int) -> dict:
        stages = self.server.status()["stages"]
        # Piper has no frames to count.
        has_frames = "talker" in stages and "kv_blocks_total" in stages["talker"]["replicas"][0]
        return load.chat_body(load.question(number), tokens, "talker" in stages, frames if has_frames else None)

    def _failovers(self) -> int:
        return sum(self.server.status()["ingress"]["failovers"].values())


def main() -> None:
    parser = argparse.ArgumentParser(prog="make gpu-check ARGS=...", description=__doc__)
    parser.add_argument(
        "words", nargs="*", metavar="MODEL|KEY=VALUE", help=f"one that chats (default: {_DEFAULT_MODEL})"
    )
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--concurrency", type=int, nargs="+", default=[1, 16, 64])
    parser.add_argument("--skip-parts", action="store_true", help="leave out the trained listeners and voices")
    options = parser.parse_intermixed_args()
    failed = []
    words = options.words if any("=" not in word for word in options.words) else [_DEFAULT_MODEL, *options.words]
    with ExitStack() as stack, options.report.open("w") as report:
        print(f"# ray-omni on {' '.join(words)}", file=report)
        for name, step in Check(words, options.concurrency, stack, not options.skip_parts).steps().items():
            print(f"{name}...", flush=True)
            try:
                text = step()
            except Exception as error:
                failed.append(name)
                text = str(error) if type(error) is RuntimeError else traceback.format_exc()
            text = text.replace(str(Path.home()), "~").rstrip()
            print(f"\n## {name}: {'FAILED' if name in failed else 'ok'}\n\n````\n{text}\n````", file=report, flush=True)
    print(f"{'Failed: ' + ', '.join(failed) if failed else 'All passed'}. The report is in {options.report}.")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
