"""What `ray-omni serve` tells its user, with Ray or without."""

import shutil
import sys

from ray_omni.api.access import HOW_TO_SERVE_OTHERS, configured_key, is_loopback
from ray_omni.cli.options import say
from ray_omni.cli.remote import DEFAULT_URL
from ray_omni.config import Config
from ray_omni.parts.family import Family

FETCHING = "Fetching the weights, unless they are here already..."
STOPPING = "\nStopping once the running requests have ended. Ctrl-C again stops at once."


def say_ready(family: Family, host: str, port: int) -> None:
    url = own_url(host, port)
    say(
        f"\nReady at {url}. Open it in a browser, point an OpenAI client at {url}/v1, or try:\n\n"
        f"  {_example(family, url)}\n\nCtrl-C stops it."
    )


def warn_of_refusals(host: str, config: Config) -> None:
    """Whoever listens beyond loopback expects other machines to be served, and should learn at once if they are not."""
    if not (is_loopback(host) or configured_key() or config.allow_anonymous):
        say(f"This server has no API key, so it answers only on localhost, despite --host. {HOW_TO_SERVE_OTHERS}")


def own_url(host: str, port: int) -> str:
    """Where this machine reaches a server that listens on `host`. A server with no key refuses the name 0.0.0.0."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _example(family: Family, url: str) -> str:
    """The family's example, as this user must type it."""
    command = family.example(url).removesuffix(f" --url {DEFAULT_URL}")
    is_on_path = shutil.which("ray-omni") == sys.argv[0]
    if command.startswith("ray-omni ") and not is_on_path:
        return sys.argv[0] + command.removeprefix("ray-omni")
    return command
