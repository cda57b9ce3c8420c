"""Pinned packages that stay out of the project's environment. Each set is installed once, into the user's cache."""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

PINS = Path(__file__).parents[1] / "clients"


def installed(name):
    """The folder, for PYTHONPATH, that has just the packages in tests/clients/NAME.txt."""
    pins = PINS / f"{name}.txt"
    digest = hashlib.sha256(pins.read_bytes() + sys.implementation.cache_tag.encode()).hexdigest()[:12]
    folder = Path(os.environ["XDG_CACHE_HOME"]) / "ray-omni" / "packages" / f"{name}-{digest}"
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            shutil.rmtree(partial := folder.with_suffix(".partial"), ignore_errors=True)
            uv = shutil.which("uv", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
            assert uv, "These tests install packages with uv."
            options = ["--quiet", "--no-deps", "--python", sys.executable, "--target", partial]
            subprocess.run([uv, "pip", "install", *options, "--requirement", pins], check=True)
            partial.rename(folder)
    return folder
