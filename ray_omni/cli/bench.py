"""Measure any server that has the chat route."""

import argparse
import json

from ray_omni.cli.options import CommandError
from ray_omni.cli.remote import add_url, headers


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_url(parser)
    parser.add_argument("--requests", type=_positive, default=16)
    parser.add_argument("--concurrency", type=_positive, default=4)
    parser.add_argument("--tokens", type=_positive, default=64, help="the length of each answer")
    parser.add_argument("--frames", type=_positive, help="the length of its speech, for Qwen talkers")
    parser.add_argument("--text-only", action="store_true")
    parser.add_argument("--model", help="for servers that need it named")


def run(options: argparse.Namespace) -> None:
    from ray_omni import load

    bodies = [
        load.chat_body(load.question(n), options.tokens, not options.text_only, options.frames, options.model)
        for n in range(options.requests)
    ]
    try:
        run = load.run(options.url, bodies, options.concurrency, headers())
    except load.LoadError as error:
        raise CommandError(str(error)) from None
    print(json.dumps(run.summary(), indent=2))


def _positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise ValueError(text)
    return number
