"""The servers under test, each a child process on loopback that ends with its `with` block."""

import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import psutil

from tests.support.ports import free_port

THIS_CHECKOUT = Path(__file__).parents[1]


@dataclass
class Server:
    url: str
    process: psutil.Process
    log: Path

    def status(self) -> dict[str, Any]:
        return httpx.get(f"{self.url}/v1/status", timeout=60).json()

    def replicas(self, pool: str) -> list[dict[str, Any]]:
        return self.status()["stages"][pool]["replicas"]

    def cpu_seconds(self) -> float:
        """Of all its processes so far."""
        total = 0.0
        for process in [self.process, *self.process.children(recursive=True)]:
            with suppress(psutil.Error):
                total += sum(process.cpu_times()[:4])
        return total

    def memory_mb(self) -> float:
        """Over all its processes, with shared pages counted once."""
        total = 0
        for process in [self.process, *self.process.children(recursive=True)]:
            with suppress(psutil.Error):
                memory = process.memory_full_info()
                total += getattr(memory, "pss", memory.uss)
        return total / 1e6

    def peak_memory_mb(self, work: Callable[[], object]) -> float:
        """Sampling costs CPU, so `work` should not be timed."""
        thread = threading.Thread(target=work)
        thread.start()
        peak = self.memory_mb()
        while thread.is_alive():
            thread.join(0.3)
            peak = max(peak, self.memory_mb())
        return peak


@contextmanager
def running(
    command: Sequence[object], is_ready: Callable[[str, str], bool], timeout_s: float = 600, **options: Any
) -> Iterator[Server]:
    """`is_ready` is given the URL and the log so far. `options` are for `Popen`."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    deadline = time.monotonic() + timeout_s
    arguments = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(arguments, stdout=log, stderr=log, **options) as process,
    ):
        try:
            while not is_ready(url, text := Path(log.name).read_text(errors="replace")):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{command[0]} did not start:\n{text}")
                time.sleep(0.3)
            yield Server(url, psutil.Process(process.pid), Path(log.name))
        finally:
            process.terminate()


def ray_omni(model: object, *settings: str) -> Any:
    command = [Path(sys.executable).with_name("ray-omni"), "serve", model, *settings]
    return running(command, lambda url, log: "Ready at" in log)


def from_checkout(*words: object, checkout: Path | None = None) -> Any:
    """`ray-omni serve`, from this checkout or another. `python -c` imports the package from the folder it runs in."""
    folder = (checkout or THIS_CHECKOUT).resolve()
    command = [sys.executable, "-c", "from ray_omni.cli import main; main()", "serve", *words]
    environment = os.environ | {"PYTHONPATH": str(folder)}
    return running(command, lambda url, log: "Ready at" in log, cwd=folder, env=environment)


def cpu_default(*settings: str, checkout: Path | None = None) -> Any:
    return from_checkout("deployments/cpu.yaml", *settings, checkout=checkout)
