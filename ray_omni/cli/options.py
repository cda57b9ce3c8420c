"""The arguments of the commands that run a model on this machine."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from ray_omni.common.errors import ConfigError
from ray_omni.environment import stay_local

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class CommandError(Exception):
    """Its message is all that the user needs to see."""


def say(text: str) -> None:
    """Tell the user of progress. It goes to stderr, so that stdout holds only results."""
    print(text, file=sys.stderr, flush=True)


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "words",
        nargs="*",
        metavar="MODEL|KEY=VALUE",
        help=f"a hub id, a folder, a Piper voice or a Serve config file (default: {DEFAULT_MODEL}), "
        "and config keys such as dtype=bfloat16",
    )


def serve_args(words: Sequence[str]) -> dict[str, Any]:
    """The application's `args`, from a model and any `KEY=VALUE`, in any order."""
    models = [word for word in words if "=" not in word or os.path.exists(word)]
    if len(models) > 1:
        raise ConfigError(f"{models[1]}: expected KEY=VALUE, since the model is {models[0]}")
    model = next(iter(models), "") or DEFAULT_MODEL
    try:
        args = _args_in_file(model) if model.lower().endswith((".yaml", ".yml")) else {"model": model}
        for word in words:
            if word not in models:
                key, _, value = word.partition("=")
                args[key] = yaml.safe_load(value)
    except yaml.YAMLError as error:
        raise ConfigError(f"not valid YAML: {error}") from None
    return args


def _args_in_file(path: str) -> dict[str, Any]:
    match yaml.safe_load(Path(path).read_bytes()):
        case {"applications": [{"args": dict(args)}]}:
            return args
    raise ConfigError(f"{path}: expected a Serve config file with one application and its args")


def local_args(options: argparse.Namespace) -> dict[str, Any]:
    """The config for a run on this machine, which from here on contacts nothing but the model hub."""
    args = serve_args(options.words)
    if isinstance(args.get("model"), str):
        args["model"] = os.path.expanduser(args["model"])
    # transformers warns of the published configs, which is nothing that a user can act on.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    stay_local(keep_home=True)
    return args
