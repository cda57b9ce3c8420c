"""Works through a command's inputs under a progress bar, and goes on past any that fails."""

import asyncio
import signal
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, TypeVar

import httpx
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from ray_omni.cli.options import CommandError, say
from ray_omni.common.errors import OmniError

T = TypeVar("T")
#: It is told the share of one input that is done, from 0 to 1.
OnProgress = Callable[[float], None]


def run_to_end(work: Coroutine[Any, Any, None]) -> None:
    """SIGTERM stops the work as Ctrl-C does, so that an unfinished output is deleted."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        asyncio.run(work)
    finally:
        signal.signal(signal.SIGTERM, previous)


class InputBatch:
    def __init__(self, total: int) -> None:
        self._total = total
        self._failed = 0

    def prepare(self, names: Sequence[str], check: Callable[[str], T]) -> list[tuple[str, T]]:
        """Check each input before any model is loaded, and return those that are fit with what `check` made of them."""
        fit = []
        for name in names:
            try:
                fit.append((name, check(name)))
            except (OmniError, CommandError, OSError) as error:
                self._report(name, error)
        return fit

    async def work(self, name: str, job: Callable[[OnProgress], Awaitable[Callable[[], None]]]) -> None:
        """`job` returns a function that announces its result, which is called once the bar is gone."""
        console = Console(stderr=True)
        label = TextColumn("{task.description}", markup=False)
        columns = (label, BarColumn(), TaskProgressColumn(), TimeRemainingColumn())
        try:
            with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
                task = bar.add_task(printable(name), total=1)
                announce = await job(lambda share: bar.update(task, completed=share))
            announce()
        except (OmniError, CommandError, OSError, httpx.TransportError) as error:
            self._report(name, error)

    def finish(self) -> None:
        if self._failed and self._total > 1:
            raise CommandError(f"{self._failed} of the {self._total} inputs failed")
        if self._failed:
            raise SystemExit(1)

    def _report(self, name: str, error: Exception) -> None:
        self._failed += 1
        cause = str(error)
        if isinstance(error, httpx.TransportError):
            cause = f"the connection to the service was lost ({error})"
        elif isinstance(error, OSError) and error.strerror:
            cause = error.strerror if error.filename == name else f"cannot write its output: {error.strerror}"
        say(printable(f"ray-omni: {name}: {cause}"))


def printable(text: str) -> str:
    """A file's name can hold characters that a terminal would obey."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
