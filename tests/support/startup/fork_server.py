"""Forks new processes from one that has done their imports, which are most of what it costs to start them.

The process that was really started stays as a stand-in, and it and its fork end together. The tests of
`ray-omni serve`, of `make gpu-check` and of how vLLM's processes end start theirs afresh.
"""

import fcntl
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

#: Each of these environment variables holds the path of a server's socket.
RAY = "RAY_OMNI_TEST_RAY_FORKS"
VLLM = "RAY_OMNI_TEST_VLLM_FORKS"
_PRELOADED = {
    # Ray itself is imported after the fork, under the node's own environment.
    RAY: (
        "ray_omni.cluster",  # First, as in a replica, since it sets what torch and transformers read.
        "ray_omni.kernels.cpu",
        "ray_omni.models.qwen3_omni.family",
        "ray_omni.models.qwen2_5_omni.family",
        "ray_omni.api",
    ),
    VLLM: (
        "ray_omni.engines.vllm.startup",
        "ray_omni.kernels.cpu",
        "tests.support.vllm_cpu",
        "vllm.model_executor.layers.quantization.online.base",
        "vllm.model_executor.models.qwen3_omni_moe_thinker",
    ),
}
_MOST_BYTES = 1 << 20
_MOST_FILES = 64


def stand_in_if_served():
    """If a server can fork this kind of process, have it do so, and end with the fork."""
    if "".join(sys.orig_argv[1:2]).endswith("default_worker.py"):
        path = os.environ.get(RAY)
    elif "VLLM_TARGET_DEVICE" in os.environ and _is_vllm(sys.orig_argv):
        path = os.environ.get(VLLM)
    else:
        path = None
    if path:
        _stand_in(path)


def _is_vllm(command):
    return "ray_omni.engines.vllm.process" in command or "--multiprocessing-fork" in command


def _open_files():
    # The listing names its own descriptor too, which is closed by now.
    return [int(name) for name in os.listdir("/proc/self/fd") if os.path.lexists(f"/proc/self/fd/{name}")]


def _stand_in(path):
    numbers = _open_files()
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        server.connect(path)
        socket.send_fds(server, [marshal.dumps((sys.orig_argv[1:], dict(os.environ), os.getcwd(), numbers))], numbers)
        for number in numbers:
            os.close(number)
        server.recv(1)
    os._exit(0)


def _preload(kind):
    files = _open_files()
    for module in _PRELOADED[kind]:
        import_module(module)
    assert len(os.listdir("/proc/self/task")) == 1 and _open_files() == files, "A fork would not be as good as new."
    assert kind != RAY or "ray" not in sys.modules, "Ray has read the wrong environment."
    gc.freeze()


def _serve(listener, kind):
    """Until its input is closed. It returns only in a fork, with the connection to that fork's stand-in."""
    is_loaded = False
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        if not is_loaded:  # A server that is never asked costs nothing.
            _preload(kind)
            is_loaded = True
            signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        connection, _ = listener.accept()
        if not os.fork():
            listener.close()
            return connection.detach()
        connection.close()
    os._exit(0)


def _moved_above(descriptor, highest):
    moved = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, highest + 1)
    os.close(descriptor)
    return moved


def _take_over(descriptor):
    """Take the stand-in's files, environment and folder, and return its interpreter's arguments."""
    connection = socket.socket(fileno=descriptor)
    message, files, *_ = socket.recv_fds(connection, _MOST_BYTES, _MOST_FILES)
    arguments, environment, folder, numbers = marshal.loads(message)
    link, *files = [_moved_above(file, max(numbers)) for file in (connection.detach(), *files)]
    for number, file in zip(numbers, files, strict=True):
        os.dup2(file, number)
        os.close(file)
    os.setsid()  # Ray may kill a worker's whole process group.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    threading.Thread(target=lambda: os.read(link, 1) or os._exit(1), daemon=True).start()
    return arguments


def _run(arguments):
    match [argument for argument in arguments if argument != "-P"]:
        case ["-m", module, *rest]:
            sys.argv = [module, *rest]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case ["-c", code, *rest]:
            sys.argv = ["-c", *rest]
            exec(code, {})
        case script_and_arguments:
            sys.argv = script_and_arguments
            runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    _run(_take_over(_serve(socket.socket(fileno=int(sys.argv[1])), sys.argv[2])))
