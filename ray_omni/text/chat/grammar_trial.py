"""Compiles a new grammar in a process of its own, before any stage sees it.

A few bytes of schema, such as a `minItems` of a billion, can take all of a machine's memory. The process runs this
file.
"""

import asyncio
import os
import resource
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from cachetools import LRUCache

MAX_CHARACTERS = 250_000
_LIMITS = {resource.RLIMIT_AS: 2**30, resource.RLIMIT_CPU: 2, resource.RLIMIT_CORE: 0}
_TRIALS = ThreadPoolExecutor(4, thread_name_prefix="ray_omni-trial")


class _Trial:
    """One grammar's compilation, which all the requests that have that grammar share."""

    def __init__(self, grammar: str) -> None:
        #: How many requests are waiting for the verdict.
        self.waiting = 0
        self._is_abandoned = False
        self._child: subprocess.Popen[bytes] | None = None
        self._starting = threading.Lock()
        self.verdict = _TRIALS.submit(self._run, grammar)

    def abandon(self) -> None:
        with self._starting:
            self._is_abandoned = True
            if self._child:
                self._child.kill()

    def _run(self, grammar: str) -> str:
        with self._starting:
            if self._is_abandoned:
                return ""
            pipe = subprocess.PIPE
            child = subprocess.Popen([sys.executable, "-P", __file__], stdin=pipe, stdout=pipe, stderr=pipe)
            self._child = child
        fault, errors = child.communicate(grammar.encode())
        if child.returncode > 0:
            raise RuntimeError(errors.decode())
        if child.returncode < 0:  # A signal ended it, as one does when it reaches a limit.
            return "it takes too much time or memory to compile"
        return fault.decode()


_trials: LRUCache[str, _Trial] = LRUCache(256)


async def find_fault(grammar: str) -> str:
    """Why the grammar cannot be used. Empty if it can. The work ends once nobody waits for it."""
    if len(grammar) > MAX_CHARACTERS:
        return f"it is over {MAX_CHARACTERS:,} characters"
    trial = _trials.get(grammar) or _Trial(grammar)
    _trials[grammar] = trial
    trial.waiting += 1
    try:
        return await asyncio.shield(asyncio.wrap_future(trial.verdict))
    finally:
        trial.waiting -= 1
        if not trial.waiting and not trial.verdict.done():
            trial.abandon()
            _trials.pop(grammar, None)


def _main() -> None:
    os.nice(5)  # Live audio comes first.
    for limit, most in _LIMITS.items():
        with suppress(ValueError):  # The system's own limit is lower, or it has no such thing.
            resource.setrlimit(limit, (most, most))
    from llguidance import LLMatcher, LLTokenizer

    matcher = LLMatcher(LLTokenizer("byte"), sys.stdin.buffer.read().decode(), log_level=0)
    matcher.compute_bitmask()
    # The rest of the message is about the grammar, which the client has never seen.
    fault = matcher.get_error().partition("\n")[0].rpartition("failed to compile JSON schema: ")[2]
    sys.stdout.buffer.write(fault.replace("NoExtensionBias", "no value satisfies it").rstrip(":.")[:300].encode())


if __name__ == "__main__":
    _main()
