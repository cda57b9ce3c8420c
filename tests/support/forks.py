"""Starts the servers of `startup/fork_server.py`."""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import torch

from ray_omni.engines.vllm.engine import _CPU_ENVIRONMENT, _ENVIRONMENT
from tests.support.startup import fork_server

#: What each kind of process has in its environment, and its libraries read as they are imported.
_READ_AT_IMPORT = {
    fork_server.RAY: {"RAY_RAYLET_PID": "", "OMP_NUM_THREADS": "1"},
    fork_server.VLLM: _ENVIRONMENT | _CPU_ENVIRONMENT | {"OMP_NUM_THREADS": "1"},
}


@contextmanager
def forking(kind):
    """It gives the environment variables under which a process of this kind starts as a fork."""
    # A fork is not safe elsewhere, nor once CUDA has been looked for and found.
    if sys.platform != "linux" or torch.cuda.is_available():
        yield {}
        return
    path = os.pathsep.join([str(Path(__file__).parents[2]), os.environ["PYTHONPATH"]])
    environment = os.environ | _READ_AT_IMPORT[kind] | {"PYTHONPATH": path}
    with tempfile.TemporaryDirectory() as folder:
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(f"{folder}/socket")
            listener.listen()
            command = [sys.executable, fork_server.__file__, str(listener.fileno()), kind]
            server = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()], env=environment)
        with server:
            yield {kind: f"{folder}/socket"}
