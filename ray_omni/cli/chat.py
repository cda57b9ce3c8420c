"""Ask a question, print the answer and save its speech."""

import argparse
import base64
import json
import wave
from pathlib import Path
from typing import Any

import httpx

from ray_omni.cli.options import CommandError
from ray_omni.cli.remote import add_url, checked, headers

_PCM_RATE = 24_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_url(parser)
    parser.add_argument("question", nargs="?", default="")
    for kind in ("audio", "image", "video"):
        parser.add_argument(f"--{kind}", type=Path, action="append", default=[], metavar="FILE")
    parser.add_argument("--out", type=Path, metavar="FILE.wav", help="ask for speech too, and write it here")
    parser.add_argument("--voice")
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--seed", type=int)


def run(options: argparse.Namespace) -> None:
    if options.out and options.out.suffix.lower() != ".wav":
        raise CommandError("--out: the speech is written as WAV, so name a .wav file")
    body = {
        "messages": [{"role": "user", "content": _parts(options)}],
        "stream": True,
        "modalities": ["text"],
        "max_tokens": options.max_tokens,
        "seed": options.seed,
    }
    if options.out:
        body |= {"modalities": ["text", "audio"], "audio": {"format": "pcm16", "voice": options.voice}}
    sound = _print_answer(options.url, body)
    if options.out:
        with options.out.open("wb") as file, wave.open(file, "wb") as out:
            out.setnchannels(1)
            out.setsampwidth(2)
            out.setframerate(_PCM_RATE)
            out.writeframes(sound)


def _parts(options: argparse.Namespace) -> list[dict[str, Any]]:
    parts: list[dict[str, Any]] = []
    for kind in ("audio", "image", "video"):
        for path in getattr(options, kind):
            url = "data:application/octet-stream;base64," + base64.b64encode(path.read_bytes()).decode()
            parts.append({"type": f"{kind}_url", f"{kind}_url": {"url": url}})
    if options.question:
        parts.append({"type": "text", "text": options.question})
    if not parts:
        raise CommandError("give a question, or a file with --audio, --image or --video")
    return parts


def _print_answer(url: str, body: dict[str, Any]) -> bytes:
    """Print the text as it comes, and return the speech as 16-bit PCM."""
    sound = bytearray()
    has_finished = False
    timeout = httpx.Timeout(None, connect=10)
    with httpx.stream("POST", f"{url}/v1/chat/completions", json=body, headers=headers(), timeout=timeout) as response:
        for line in checked(response).iter_lines():
            if not line.startswith("data: {"):
                continue
            event = json.loads(line.removeprefix("data:"))
            if "error" in event:
                raise CommandError(event["error"]["message"])
            for choice in event.get("choices", ()):
                delta = choice["delta"]
                print(delta.get("content") or "", end="", flush=True)
                sound += base64.b64decode((delta.get("audio") or {}).get("data") or "")
                if choice.get("finish_reason"):
                    has_finished = True
    print()
    if not has_finished:
        raise CommandError("the connection closed before the answer ended")
    return bytes(sound)
