"""The engine as the stage sees it: a handle on a child process that runs vLLM.

vLLM keeps its process groups and its KV connector in globals, and changes torch and the environment as it
loads. In a process of its own, it can do so beside other engines and stages.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from ray_omni.engines.base import EngineSpec, Generation, Output
from ray_omni.engines.vllm.pipe import Pipe
from ray_omni.engines.vllm.support import check_cpu_worker, check_supported

_ENVIRONMENT = {
    "VLLM_COMPUTE_NANS_IN_LOGITS": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    # A replica's workers share one node. Without an address, vLLM looks for a route to the internet.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    # It needs a compiler at run time, and we draw with our own sampler.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}
_CPU_ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",
}


class VllmEngine:
    def __init__(self, spec: EngineSpec) -> None:
        check_supported(spec.thinker)
        environment = {**os.environ, **_ENVIRONMENT, "PYTHONPATH": os.pathsep.join(sys.path)}
        # vLLM refuses a KV connector with expandable segments.
        if allocator := environment.get("PYTORCH_CUDA_ALLOC_CONF"):
            environment["PYTORCH_CUDA_ALLOC_CONF"] = allocator.replace("segments:True", "segments:False")
        if spec.device.type == "cpu":
            check_cpu_worker(spec.thinker, "stages.thinker")
            environment |= _CPU_ENVIRONMENT
        if spec.pool.threads:
            environment["OMP_NUM_THREADS"] = str(spec.pool.threads)
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "ray_omni.engines.vllm.process", str(theirs.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=environment,
            )
        self.pid = self._process.pid
        self._pipe = Pipe(ours)
        self._stats: dict[str, int] = {}
        try:
            self.context: int = self._call(spec)
        except BaseException:
            self.close()
            raise

    def add(self, generation: Generation) -> None:
        with contextlib.suppress(ConnectionError):  # The next step reports it.
            self._call(("add", generation))

    def remove(self, key: str) -> None:
        with contextlib.suppress(ConnectionError):
            self._call(("remove", key))

    def step(self, runnable: Sequence[str], masks: Mapping[str, bytes] | None = None) -> list[Output]:
        return self._call(("step", list(runnable), masks))

    def stats(self) -> dict[str, int]:
        return dict(self._stats)

    def close(self) -> None:
        self._pipe.close()
        assert self._process.stdin
        self._process.stdin.close()  # This tells the process to end, even in the middle of a step.
        try:
            self._process.wait(timeout=30)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def _call(self, message: Any) -> Any:
        try:
            self._pipe.send(message)
            result, self._stats = self._pipe.receive()
        except OSError as error:
            self.close()
            status = self._process.returncode
            # A process that the kernel killed for memory has logged nothing.
            how = f"was killed by {signal.Signals(-status).name}" if status < 0 else "has ended: see its log"
            raise ConnectionError(f"vLLM's process {self.pid} {how}.") from error
        if isinstance(result, Exception):
            raise result
        return result
