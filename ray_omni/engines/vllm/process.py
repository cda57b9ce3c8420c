"""The child process: it answers the engine's calls one at a time, and ends with its parent."""

import contextlib
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
import traceback

#: How long vLLM gets to shut down by itself. It never does if it is loading, or stuck in a kernel.
_GRACE_S = 5


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # This returns when the parent closes the pipe, or dies.
    time.sleep(_GRACE_S)
    _exit(1)


def _exit(status: int) -> None:
    for worker in multiprocessing.active_children():
        worker.kill()
    sys.stdout.flush()
    os._exit(status)


def _serve(connection: socket.socket) -> None:
    # These take seconds to import, and the parent may die meanwhile.
    from ray_omni.common.errors import ConfigError
    from ray_omni.engines.vllm.pipe import Outputs, Pipe
    from ray_omni.engines.vllm.startup import start

    pipe = Pipe(connection)
    spec = pipe.receive()
    try:
        driver = start(spec)
    except Exception as error:
        # The parent could not unpickle one of vLLM's own errors without importing vLLM.
        failure = RuntimeError(f"vLLM did not start: {type(error).__name__}: {error}")
        traceback.print_exc()
        pipe.send((error if isinstance(error, ConfigError) else failure, {}))
        return
    result: object = driver.context
    with contextlib.closing(driver):
        while True:
            try:
                pipe.send((result, driver.stats()))
                name, *arguments = pipe.receive()
            except ConnectionError:
                return
            result = getattr(driver, name)(*arguments)
            result = Outputs(result) if isinstance(result, list) else result


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which may want to drain.
    threading.Thread(target=_end_with_parent, daemon=True).start()
    connection = socket.socket(fileno=int(sys.argv[1]))
    connection.set_inheritable(False)  # A worker would hold it open after this process has died.
    try:
        _serve(connection)
    except BaseException:
        traceback.print_exc()
        _exit(1)
    _exit(0)


if __name__ == "__main__":
    main()
