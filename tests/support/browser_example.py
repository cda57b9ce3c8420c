"""examples/browser_call, running on Node."""

import asyncio
import hashlib
import os
import shutil
import subprocess
from contextlib import asynccontextmanager
from pathlib import Path

from filelock import FileLock

EXAMPLE = Path(__file__).parents[2] / "examples/browser_call"


def _installed():
    """A copy of the example in the user's cache, where its packages are installed once."""
    digest = hashlib.sha256((EXAMPLE / "package.json").read_bytes()).hexdigest()[:12]
    folder = Path(os.environ["XDG_CACHE_HOME"]) / "ray-omni" / "packages" / f"browser-call-{digest}"
    with FileLock(folder.with_suffix(".lock")):
        shutil.copytree(EXAMPLE, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("node_modules"))
        if not (folder / "package-lock.json").exists():
            quiet = ["--no-audit", "--no-fund", "--no-update-notifier", "--ignore-scripts"]
            subprocess.run(["npm", "install", *quiet], cwd=folder, check=True, capture_output=True)
    return folder


@asynccontextmanager
async def example_site(service_url, key):
    """Gives the site's address."""
    environment = os.environ | {"RAY_OMNI_URL": service_url, "RAY_OMNI_API_KEY": key, "PORT": "0"}
    node = await asyncio.create_subprocess_exec(
        "node", "server.js", cwd=_installed(), env=environment, stdout=subprocess.PIPE
    )
    try:
        yield (await node.stdout.readline()).decode().split()[-1]
    finally:
        node.terminate()
        await node.wait()
