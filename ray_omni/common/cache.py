"""Where this project keeps the files that it can make again, such as compiled kernels."""

import os
from pathlib import Path


def user_cache() -> Path:
    """The folder for every program's cache, as the XDG rules name it."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))


def cache_path(*names: str, root: str | None = None) -> Path:
    """A path in this project's folder under `root`, or else under the user's cache. Nothing is created."""
    return Path(root or user_cache(), "ray-omni", *names)
