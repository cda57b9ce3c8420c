"""What is shared by the commands that talk to a running service."""

import argparse
import os

import httpx

from ray_omni.cli.options import CommandError

DEFAULT_URL = "http://127.0.0.1:8000"


def add_url(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", default=DEFAULT_URL, type=root_url, help="the service (default: %(default)s)")


def headers() -> dict[str, str]:
    key = os.environ.get("RAY_OMNI_API_KEY", "").strip()
    return {"Authorization": f"Bearer {key}"} if key else {}


def checked(response: httpx.Response) -> httpx.Response:
    if not response.is_success:
        response.read()
        try:
            message = response.json()["error"]["message"]
        except (ValueError, KeyError, TypeError):
            message = response.reason_phrase
        raise CommandError(f"{response.status_code}: {message}")
    return response


def root_url(url: str) -> str:
    return url.rstrip("/").removesuffix("/v1")
