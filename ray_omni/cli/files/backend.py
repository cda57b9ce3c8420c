"""Where the work is done. Both commands take the same options for that."""

import argparse
import os
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from typing import Protocol

from ray_omni.cli.options import CommandError, local_args, say
from ray_omni.cli.remote import root_url
from ray_omni.pipeline.control.model_info import Ability
from ray_omni.pipeline.protocol.events import Event
from ray_omni.pipeline.protocol.request import Request
from ray_omni.pipeline.protocol.transcription import Transcription


class Backend(Protocol):
    """The two methods of a `Service` that the commands use."""

    def listen(self, request: Transcription) -> AsyncGenerator[Event, None]: ...

    def stream(self, request: Request) -> AsyncGenerator[Event, None]: ...


def add_backend(parser: argparse.ArgumentParser, default_model: str) -> None:
    group = parser.add_argument_group("where it runs")
    group.add_argument("--model", help=f"a hub id or a folder, to load in this process (default: {default_model})")
    group.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a config key for that model")
    group.add_argument("--device", help="such as cpu or cuda:1 (default: the accelerator, if there is one)")
    group.add_argument("--url", type=root_url, help="a running service to use instead")
    parser.set_defaults(default_model=default_model)


@asynccontextmanager
async def open_backend(options: argparse.Namespace, ability: Ability) -> AsyncIterator[Backend]:
    """`ability` is what the model must be able to do. The imports are late, since each way needs only its own."""
    if options.url:
        if options.model or options.set or options.device:
            raise CommandError("--url uses the service's own model, so leave out --model, --set and --device")
        from ray_omni.cli.files.over_http import HttpBackend

        async with HttpBackend(options.url) as backend:
            yield backend
        return

    args = local_args(argparse.Namespace(words=[options.model or options.default_model, *options.set]))
    say(f"Loading {args['model']}...")
    from ray_omni.engines.torch import heap
    from ray_omni.local import find_device, open_pipeline

    async with open_pipeline(args, str(find_device(options.device)), os.cpu_count() or 1) as pipeline:
        if ability not in pipeline.info.abilities:
            raise pipeline.info.refusal(ability)
        heap.after_loading()
        yield pipeline
