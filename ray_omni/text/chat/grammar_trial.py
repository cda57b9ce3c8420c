"""Compiles a new grammar in a process of its own, before any stage sees it.

A few bytes of schema, such as a `minItems` of a billion, can take all of a machine's memory. The process runs this
file.
"""

import asyncio
import resource
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache

MAX_CHARACTERS = 250_000
_LIMITS = {resource.RLIMIT_AS: 2**30, resource.RLIMIT_CPU: 2, resource.RLIMIT_CORE: 0}
_TRIALS = ThreadPoolExecutor(4, thread_name_prefix="ray_omni-trial")


async def find_fault(grammar: str) -> str:
    """Why the grammar cannot be used. Empty if it can."""
    if len(grammar) > MAX_CHARACTERS:
        return f"it is over {MAX_CHARACTERS:,} characters"
    return await asyncio.shield(asyncio.wrap_future(_trial(grammar)))


@lru_cache(256)
def _trial(grammar: str) -> Future[str]:
    return _TRIALS.submit(_run, grammar)


def _run(grammar: str) -> str:
    child = subprocess.run([sys.executable, "-P", __file__], input=grammar.encode(), capture_output=True)
    if child.returncode > 0:
        raise RuntimeError(child.stderr.decode())
    if child.returncode < 0:  # A signal ended it, as one does when it reaches a limit.
        return "it takes too much time or memory to compile"
    return child.stdout.decode()


def _main() -> None:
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
