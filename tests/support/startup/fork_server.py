"""Forks Ray's workers from one process that has imported torch and transformers, which is most of a replica's start.

The process that Ray starts stays as a stand-in, and it and its fork end together. Ray is imported after the fork, under
the node's own environment. The tests of `ray-omni serve` and of `make gpu-check` start their workers afresh.
"""

import gc
import marshal
import os
import runpy
import select
import signal
import socket
import sys
import threading
from importlib import import_module

#: The path of the server's socket.
VARIABLE = "RAY_OMNI_TEST_FORK_SERVER"
_PRELOADED = (
    "ray_omni.cluster",  # First, as in a replica, since it sets what torch and transformers read.
    "ray_omni.kernels.cpu",
    "ray_omni.models.qwen3_omni.family",
    "ray_omni.models.qwen2_5_omni.family",
    "ray_omni.api",
)
_MOST_BYTES = 1 << 20


def stand_in(path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        server.connect(path)
        socket.send_fds(server, [marshal.dumps((sys.orig_argv[1:], dict(os.environ), os.getcwd()))], [0, 1, 2])
        server.recv(1)
    os._exit(0)


def _serve(listener):
    """Until its input is closed. It returns only in a fork, with the connection to that fork's stand-in."""
    for module in _PRELOADED:
        import_module(module)
    assert "ray" not in sys.modules and len(os.listdir("/proc/self/task")) == 1, "a fork would not be as good as new"
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        connection, _ = listener.accept()
        if not os.fork():
            listener.close()
            return connection
        connection.close()
    os._exit(0)


def _become_worker(connection):
    message, streams, *_ = socket.recv_fds(connection, _MOST_BYTES, 3)
    sys.argv, environment, folder = marshal.loads(message)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.setsid()  # Ray may kill a worker's whole process group.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    threading.Thread(target=lambda: connection.recv(1) or os._exit(1), daemon=True).start()
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    _become_worker(_serve(socket.socket(fileno=int(sys.argv[1]))))
