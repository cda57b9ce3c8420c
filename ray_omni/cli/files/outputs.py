"""Names the files that a command writes, and keeps it from destroying any other."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from ray_omni.cli.options import CommandError
from ray_omni.common.atomic import writing_whole


def is_folder(out: str | None) -> bool:
    """Whether `--out` names a folder, which need not exist yet if its name ends with a slash."""
    return out is not None and (out.endswith(("/", os.sep)) or Path(out).is_dir())


class OutputFiles:
    def __init__(self, inputs: Iterable[Path], out: str | None, force: bool, count: int) -> None:
        """`out` is the option as it was given, and `count` is how many results there are to be."""
        if out and count > 1 and not is_folder(out):
            raise CommandError(f"--out: there are {count} inputs, so name a folder, with a slash at its end")
        self._inputs = list(inputs)
        self._out = out
        self._force = force
        self._written: list[Path] = []

    def path_for(self, source: Path, suffix: str) -> Path:
        """The file that `--out` names, or one with the source's name, in that folder or beside the source."""
        if self._out and not is_folder(self._out):
            return self.checked(Path(self._out), was_named=True)
        path = source.with_suffix(suffix)
        return self.checked(Path(self._out, path.name) if self._out else path, was_named=False)

    def checked(self, path: Path, was_named: bool) -> Path:
        """An old file is replaced only if the user gave its name, or `--force`. An input never is."""
        if not path.exists():
            if not (path.parent.is_dir() or is_folder(self._out)):
                raise CommandError(f"there is no folder {path.parent}")
            return path
        if any(other.exists() and path.samefile(other) for other in self._inputs):
            raise CommandError(f"{path} is an input, so it is not overwritten. Choose another name with --out")
        if any(map(path.samefile, self._written)):
            raise CommandError(f"{path} has just been written for another input")
        if not path.is_file():
            raise CommandError(f"{path} is not a plain file")
        if not (was_named or self._force):
            raise CommandError(f"{path} exists. Pass --force to replace it")
        return path

    @contextmanager
    def writing(self, path: Path) -> Iterator[BinaryIO]:
        """Open it before the work starts, so that a folder that cannot be written to is found at once."""
        path.parent.mkdir(parents=True, exist_ok=True)
        with writing_whole(path.resolve()) as file:
            yield file
        self._written.append(path)
