"""The `ray-omni` command. Each module here is one of its commands, or what several share."""

import argparse
import sys
from collections.abc import Sequence

import httpx

from ray_omni.cli import bench, chat, plan, serve, speak, status, transcribe, verify
from ray_omni.cli.options import CommandError
from ray_omni.common.errors import ConfigError, OmniError

_COMMANDS = {
    "serve": serve,
    "plan": plan,
    "verify": verify,
    "transcribe": transcribe,
    "speak": speak,
    "chat": chat,
    "status": status,
    "bench": bench,
}


def main(argv: Sequence[str] | None = None) -> None:
    options = parse(sys.argv[1:] if argv is None else argv)
    try:
        options.run(options)
    except httpx.TransportError as error:
        sys.exit(f"ray-omni: no answer from {options.url} ({error}). Is the service running?")
    except (ConfigError, OmniError, CommandError, OSError, httpx.InvalidURL) as error:
        sys.exit(f"ray-omni: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="ray-omni", description="Serve omni models on Ray, and talk to them.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        own = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        own.set_defaults(run=module.run)
        module.add_arguments(own)
    # Only a parser with no commands of its own can take options between its other arguments.
    if argv and argv[0] in commands.choices:
        return commands.choices[argv[0]].parse_intermixed_args(argv[1:])
    return parser.parse_args(argv)
